"""Targets that users derive, and the completeness of the interpreter."""

import numpy as np
import pytest
from simulator.planted import numbers

import coopmat as cm
from coopmat.ir import ops
from coopmat.simulation import steps


@pytest.mark.parametrize("subgroup_size", [1, 4, 8, 16, 64, 128])
def test_a_derived_target_multiplies_within_its_limits(subgroup_size):
    device = cm.simulator(cm.target("vulkan").replace(subgroup_size=subgroup_size, max_shared_bytes=16384))
    a, b = numbers((37, 50), np.float16), numbers((50, 29), np.float16)
    np.testing.assert_array_equal(cm.matmul(a, b, strategy="prefetching/strided/cmma", device=device), a @ b)

    @cm.kernel
    def too_large():
        cm.shared(16385, cm.uint8)

    with pytest.raises(cm.UnavailableError, match="allows 16,384"):
        too_large.launch(grid=1, device=device)


def test_every_kind_of_operation_has_a_step():
    kinds = {each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, ops.Operation)}
    concrete = {each for each in kinds if not issubclass(each, ops.Leaf)} - {ops.Operation, ops.Value, ops.Pure}
    assert concrete == set(steps._MAKERS)
