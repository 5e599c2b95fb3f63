"""The rules for fragments whose layout only the driver knows."""

import dataclasses

import numpy as np
import pytest
from simulator.planted import caught, line_of, numbers

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.lang.trace.tracing import RunTime, trace
from coopmat.simulation import Operand, Simulation

Bug = cm.Const[object]
VULKAN = cm.target("vulkan")
MMA = VULKAN.find_mma(cm.float16, acc=cm.float32)


@pytest.mark.parametrize("what", ["fill", "load", "scale", "choose"])
def test_operands_are_the_same_in_every_lane(what):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        index = cm.lane_id() // 16 if bug else cm.subgroup_id()
        if what == "fill":
            acc = MMA.acc.fill(index)  # fill
        elif what == "load":
            acc = MMA.acc.load(x, index * 16, 0)  # load
        elif what == "scale":
            acc = MMA.acc.load(x, 0, 0) * cm.cast(index, cm.float32)  # scale
        else:
            acc = MMA.acc.fill(1)
            if index == 0:
                acc = MMA.acc.fill(2)  # choose
        acc.store(out, cm.subgroup_id() * 16, 0)

    says = "divergent control: lanes 0-15" if what == "choose" else "non-uniform operand: lane 16"
    caught(kernel, numbers((32, 16)), numbers((32, 16)), subgroups=2, target="vulkan", at=[what], says=says)


@pytest.mark.parametrize(("bug", "lines"), [("first", ("store", "read")), ("second", ("write", "load"))])
def test_any_lane_may_have_touched_any_element(bug, lines):
    @cm.kernel
    def kernel(bug: Bug, out):
        tile = cm.shared((16, 16), cm.float32)
        MMA.acc.fill(3).store(tile)  # store
        if bug != "first":
            cm.barrier("subgroup")
        value = tile[0, 0] if cm.lane_id() == 0 else 0.0  # read
        if cm.lane_id() == 0:
            tile[0, 0] = value + 1  # write
        if bug != "second":
            cm.barrier("subgroup")
        acc = MMA.acc.load(tile)  # load
        acc.store(tile)
        acc.store(out)

    out = numbers((16, 16))
    caught(kernel, out, target="vulkan", bug=bug, at=lines, says="race")
    assert out.ravel().tolist() == [4] + [3] * 255


@pytest.mark.parametrize(("field", "value"), [("index", 2), ("pitch", 18), ("pitch", 8)])
def test_an_address_or_pitch_that_the_target_forbids_is_caught(field, value):
    """The language routes such tiles through scratch memory, so this plants the bug in the IR."""

    @cm.kernel
    def kernel(out):
        MMA.acc.fill(1).store(out, checked=False)  # bug

    view = RunTime(ir.ViewType(cm.float32, 2, 1, 4))
    traced = trace(kernel.__wrapped__, [view], VULKAN, ir.Geometry((32, 1, 1)))
    for store in (each for each in traced.operations if isinstance(each, ops.MatrixStore)):
        setattr(store, field, ops.Constant(store.index.type, value))
    planted, data = dataclasses.replace(traced), numbers((32, 32))
    scalars = [0 if each.source == "offset" else 32 for each in planted.parameters]
    with pytest.raises(cm.SimulationError, match=r"forbidden .* vulkan needs .* multiples of 4 elements") as raised:
        Simulation(planted).run({0: Operand(data.ravel(), data)}, scalars, (1, 1, 1), seed=0)
    assert str(raised.value.location) == line_of(kernel, "bug")
    np.testing.assert_array_equal(data, numbers((32, 32)))
