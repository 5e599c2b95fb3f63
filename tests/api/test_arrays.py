import copy
import gc
import pickle

import numpy as np
import pytest
from products import random

import coopmat as cm
from coopmat import cache

KEYS = [
    (1,), (..., -1), (slice(None, None, -1), 2), (None, slice(1, None), ..., slice(5, 0, -2)), (slice(9, 9),),
    (0, 1, 2),
]  # fmt: skip


def test_slices_are_numpys_and_share_memory(device):
    data = random((3, 5, 7), "f32")
    array = cm.asarray(data.copy(), device=device)
    assert (array.shape, array.dtype, array.device, len(array)) == ((3, 5, 7), cm.float32, device, 3)
    for key in KEYS:
        np.testing.assert_array_equal(array[key].numpy(), data[key], strict=True)
    array.swapaxes(0, 2)[1::2, :, 0] = data.swapaxes(0, 2)[1::2, :, 0] = np.arange(5)
    array[2, 0] = data[2, 0] = 0.5
    np.testing.assert_array_equal(array.numpy(), data)


def test_an_assignment_reads_everything_before_it_writes(device):
    data = random((40, 40), "i32")
    array = cm.asarray(data.copy(), device=device)
    array[...] = array.mT
    np.testing.assert_array_equal(array.numpy(), data.T)


def test_contiguous_copies_only_when_it_must(device):
    data = random((2, 37, 70), "bf16")
    array = cm.asarray(data, device=device)
    assert cm.contiguous(array)._tensor.memory is array._tensor.memory
    turned = cm.contiguous(array.swapaxes(0, 2))
    assert turned._tensor.strides == (74, 2, 1)
    np.testing.assert_array_equal(turned.numpy(), data.swapaxes(0, 2))


def test_zeros_and_conversions(device):
    np.testing.assert_array_equal(cm.zeros((3, 5), "i8", device=device).numpy(), np.zeros((3, 5), "i1"), strict=True)
    data = random((4, 9), "f64")
    np.testing.assert_array_equal(cm.asarray(data, "f16", device=device).numpy(), data.astype("f2"), strict=True)
    assert cm.empty((0, 3), device=device).numpy().shape == (0, 3)


@pytest.mark.parametrize(("dtype", "expected"), [("u8", [255, 0, 2]), ("e4m3", [448, -1, 2.5])])
def test_python_floats_saturate_on_every_device_even_one_with_no_f64(device, dtype, expected):
    assigned = cm.empty(3, dtype, device=device)
    assigned[...] = [1000.0, -1.0, 2.5]
    for array in (assigned, cm.asarray([1000.0, -1.0, 2.5], dtype, device=device)):
        assert array.numpy().astype(float).tolist() == expected


def test_a_shape_may_be_any_sequence_of_integers():
    assert cm.empty(np.array([2, 3]), device="cpu").shape == cm.empty([2, np.int8(3)], device="cpu").shape == (2, 3)


def test_a_copy_or_pickle_of_a_device_is_that_device(device):
    for each in (device, cm.simulator(cm.target("vulkan").replace(subgroup_size=8), seed=3)):
        assert copy.copy(each) is copy.deepcopy(each) is pickle.loads(pickle.dumps(each)) is each


def test_copies_and_pickles_own_their_elements(device):
    array = cm.asarray(np.ones((2, 2), "f4"), device=device)
    copies = [copy.deepcopy(array), pickle.loads(pickle.dumps(array))]
    view = array[:1]
    array @= array
    assert (view.numpy() == 2).all()
    assert [(each.device, each.numpy().sum()) for each in copies] == [(device, 4)] * 2


def test_dlpack_copies_when_asked(device):
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = cm.asarray(data.copy(), device=device)
    for options in [{"device": "cpu"}, *([] if device.name.startswith("cuda") else [{}])]:
        copied = np.from_dlpack(array[::-1, 1:], copy=True, **options)
        assert (copied == data[::-1, 1:]).all()
        array[...] = 0
        assert (copied == data[::-1, 1:]).all()
        array[...] = data
    if device._home:
        with pytest.raises(BufferError):
            np.from_dlpack(array, device="cpu", copy=False)


def test_dlpack_shares_a_cpu_array_and_keeps_it_alive():
    array = cm.asarray(np.arange(6, dtype="i4").reshape(2, 3), device="cpu")
    shared = np.from_dlpack(array.mT)
    array[0, 1] = 9
    del array
    gc.collect()
    np.testing.assert_array_equal(shared, [[0, 3], [9, 4], [2, 5]])


@pytest.mark.parametrize(
    ("kind", "message", "action"),
    [
        (IndexError, "outside an axis of size 2", lambda array: array[2]),
        (IndexError, "too many indices", lambda array: array[0, 0, 0]),
        (TypeError, "an index must be .* not list$", lambda array: array[[0, 1]]),
        (ValueError, "does not broadcast", lambda array: array.__setitem__(0, [1, 2])),
        (ValueError, "cannot exchange", lambda array: array[0].mT),
        (ValueError, "negative size", lambda array: cm.empty(-1, device="cpu")),
        (TypeError, "f17 is not supported", lambda array: cm.zeros(1, "f17", device="cpu")),
        (cm.InvalidConfigError, "no target named", lambda array: cm.device("sim:sm_1")),
        (cm.UnavailableError, "there is no cpu:3", lambda array: cm.device("cpu:3")),
    ],
)
def test_mistakes_are_named(kind, message, action):
    with pytest.raises(kind, match=message) as caught:
        action(cm.zeros((2, 3), device="cpu"))
    assert isinstance(caught.value, cm.CoopmatError)


def test_a_software_driver_never_outranks_the_cpu():
    found = cm.devices()
    assert not any(each.target.software for each in found[: found.index(cm.device("cpu"))])
    assert cm.device() is found[0]


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))
    assert cache.remembered(lambda: b"first", "key") == cache.remembered(lambda: b"second", "key") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.remembered(lambda: b"third", "key") == b"third"
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(entry / "inside a file"))
    assert cache.remembered(lambda: b"fourth", "key") == b"fourth"


def test_a_cache_in_memory_forgets_the_least_recent():
    recent = cache.Recent(2)
    for key in "abac":
        recent.get(key, key.upper)
    assert [recent.find(key) for key in "abc"] == ["A", None, "C"]


@pytest.mark.parametrize("key", [(), np.s_[:, 1:3], np.s_[::-1, :, ::2], np.s_[1, :, 3], np.s_[:0]], ids=str)
def test_reshape_shares_memory_just_where_numpy_does(device, key):
    data = np.arange(48, dtype=np.int32).reshape(2, 4, 6)
    whole = cm.asarray(data.copy(), device=device)
    for shape in [(-1,), (2, -1), (1, -1, 2)] if data[key].size else [(0, 5)]:
        ours, theirs = whole[key].reshape(*shape), data[key].reshape(shape)
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
        ours[...], theirs[...] = -theirs, -theirs
        np.testing.assert_array_equal(whole.numpy(), data)


def test_astype_copies_and_converts_as_a_kernel_does(device):
    array = cm.asarray(np.float32([[1.9, -300], [np.nan, 7]]), device=device).mT
    same = array.astype("f32")
    np.testing.assert_array_equal(array.astype(cm.int8).numpy(), np.int8([[1, 0], [-128, 7]]), strict=True)
    array[...] = 0
    assert same.numpy()[1, 0] == -300 and same.reshape((4,)).shape == (4,)
    for shape, error in (((3,), ValueError), ((-1, -1), ValueError), ((2.0, 2), TypeError)):
        with pytest.raises(error, match=r"shape \(2, 2\) cannot take"):
            array.reshape(*shape)
