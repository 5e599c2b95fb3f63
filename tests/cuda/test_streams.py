"""Other libraries' arrays, streams and graphs, on a real GPU."""

import gc

import numpy as np
import pytest
from products import assert_product, random
from support import open_device

import coopmat as cm


@pytest.fixture
def gpu():
    return open_device("cuda")


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


def test_tensors_are_used_in_place_in_the_callers_stream_order(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        a = torch.zeros(256, 256, device="cuda", dtype=torch.bfloat16)
        for value in (1, 2):
            torch.cuda._sleep(20_000_000)
            result = cm.matmul(a.fill_(value), a.mT)
            assert (result.dtype, result.device) == (a.dtype, a.device)
            assert (result == 256 * value**2).all()


@pytest.mark.parametrize("strategy", ["auto", "tuned", cm.Strategy("multistage", splits=4)], ids=str)
def test_a_captured_call_replays_on_new_inputs(torch, strategy):
    """The odd sizes need scratch, which must outlive the capture."""
    a, b = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((700, 523), (523, 611)))
    cm.matmul(a, b, strategy=strategy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = cm.matmul(a, b, strategy=strategy)
    for _ in range(2):
        a.normal_()
        graph.replay()
        assert torch.equal(captured, cm.matmul(a, b, strategy=strategy))


def test_a_gradient_is_never_lost_silently(torch):
    a = torch.ones(2, 2, device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match="gradient"):
        cm.matmul(a, a)


def test_autograd_sees_that_a_saved_tensor_was_overwritten(torch):
    weight, a = torch.ones(2, 2, device="cuda", requires_grad=True), torch.ones(2, 2, device="cuda")
    for _ in range(2):  # the second time is a repeated call
        loss = (weight * (saved := a.clone())).sum()
        cm.matmul(a, a, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_whose_storage_was_freed_is_refused(torch):
    a = torch.ones(4, 4, device="cuda")
    view = a[1:, :3]
    a.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        cm.matmul(view, view)


def test_an_epilogue_follows_a_tensor_that_it_captures(torch):
    a, scale = torch.ones(2, 2, device="cuda"), torch.tensor(0.0)
    for value in (2, 5):
        scale.fill_(value)
        assert (cm.matmul(a, a, epilogue=lambda y: y * scale.item()) == 2 * value).all()


def test_our_arrays_pass_through_dlpack(gpu, torch):
    data = random((5, 8), "bf16")
    shared = torch.from_dlpack(cm.asarray(data, device=gpu)[1:, ::2].mT)
    assert (shared.dtype, shared.is_cuda) == (torch.bfloat16, True)
    np.testing.assert_array_equal(shared.float().cpu(), data[1:, ::2].T.astype("f4"))


@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_other_frameworks_get_their_own_arrays_back(gpu, name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(name)
    a, b = random((33, 40), "f16"), random((40, 24), "f16")
    result = cm.matmul(left := module.asarray(a), module.asarray(b))
    assert type(result) is type(left)
    assert_product(result.get() if name == "cupy" else np.asarray(result), a, b)


def test_our_array_outlives_a_stream_that_used_it(gpu):
    cupy = pytest.importorskip("cupy")
    ours = cm.asarray(np.ones((8, 8), "f4"), device=gpu)
    with cupy.cuda.Stream():
        assert (cm.matmul(cupy.ones((8, 8), "f4"), ours) == 8).all()
    gc.collect()
    assert ((ours @ ours).numpy() == 8).all()


def test_an_operand_on_another_device_is_named(gpu):
    a = cm.zeros((2, 2), device=gpu)
    with pytest.raises(ValueError, match=r"on cuda:0, but the work is on cpu"):
        cm.matmul(a, a, device="cpu")


def test_running_out_of_memory_leaves_the_device_usable(gpu):
    with pytest.raises(cm.DeviceError, match="cannot allocate"):
        cm.empty(gpu.target.max_buffer_bytes // 16 * 16, "u8", device=gpu)
    assert (cm.matmul(np.ones((2, 2)), np.ones((2, 2)), device=gpu) == 2).all()


@pytest.mark.parametrize("dtype", ["f16", "f64"])
def test_a_long_race_between_loads_and_refills_stays_right(gpu, torch, dtype):
    """Only at this size does an arrival overtake a load, if nothing stops it."""
    a = torch.randn(4096, 4096, device="cuda", dtype=getattr(torch, cm.dtypes.as_dtype(dtype).name))
    strategy = cm.Strategy("specialized/tma/mma", cluster=2) if gpu.target.has(cm.Feature.TMA) else "auto"
    exact = a.double() @ a.double().mT
    allowed = 2 * torch.finfo(a.dtype).eps * exact.abs() + (0.05 if dtype == "f16" else 1e-9)
    assert ((cm.matmul(a, a.mT, strategy=strategy) - exact).abs() <= allowed).all()
