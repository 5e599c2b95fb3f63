"""What a launch may say besides its arguments."""

import pickle

import numpy as np
import pytest
from conformance.harness import is_simulated

import coopmat as cm
from coopmat.lang.context import current


@cm.kernel
def count_visits(visits: cm.View, grid_size: cm.View):
    if cm.global_id(0) == 0:
        grid_size[0] = cm.grid_size(0)
    for i in range(cm.global_id(0), visits.shape[0], cm.grid_size(0) * cm.workgroup_size()):
        visits[i] += 1


def test_a_resident_grid_fills_the_device_once(device):
    for _ in range(2):  # the second is a repeated call
        visits, size = cm.zeros(1001, "i32", device=device), cm.zeros(1, "i32", device=device)
        count_visits.launch(visits, size, grid="resident")
        assert (visits.numpy() == 1).all()
        each, rest = divmod(size.numpy()[0], device.target.processors)
        assert size.numpy()[0] == 3 if is_simulated(device) else each >= 1 and not rest


def test_a_resident_grid_holds_whole_clusters():
    visits, size = np.zeros(500, "i4"), np.zeros(1, "i4")
    count_visits.launch(visits, size, grid="resident", cluster=2, device="sim:sm_90a")
    assert (visits == 1).all() and size == 6


def test_occupancy_reaches_the_compiler():
    arrays = [cm.Spec(1, "i32")] * 2
    assert "__launch_bounds__(64, 5)" in count_visits.compile(*arrays, target="sm_80", workgroup=64, occupancy=5).source


def test_a_kernels_own_occupancy_wins():
    @cm.kernel
    def named(out, occupancy):
        out[0] = occupancy

    @cm.kernel
    def any_keyword(out, **keywords):
        out[0] = keywords["occupancy"]

    for kernel in (named, any_keyword):
        kernel.launch(out := np.zeros(1, "f4"), occupancy=-0.5, grid=1)
        assert out == -0.5


@pytest.mark.parametrize("options", [{"grid": "all"}, {"occupancy": 0}, {"occupancy": 1.5}], ids=str)
def test_a_wrong_option_is_named(options):
    with pytest.raises(cm.InvalidConfigError, match=next(iter(options))):
        count_visits.launch(np.zeros(1, "i4"), np.zeros(1, "i4"), **{"grid": 1} | options)


def test_a_note_is_kept_once():
    @cm.kernel
    def noted():
        for text in ("first", "second", "first"):
            current().note(text)

    assert noted.compile(target="vulkan")._code.kernel.notes == ("first", "second")


@pytest.mark.parametrize("name", ["kernel.Kernel", "spec.Spec", "export.CompiledKernel", "repeats.Repeat"])
def test_old_pickles_find_the_classes_that_moved(name):
    module, kind = name.split(".")
    assert pickle.loads(f"ccoopmat.api.{module}\n{kind}\n.".encode()).__name__ == kind
