"""Other libraries' arrays, streams and graphs, on a real GPU."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kinds import Kind
from products import assert_product, random
from quantized import random_quantized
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
        for value in (1, 2, 3, 4):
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


@cm.kernel
def double(out: cm.View, values: cm.View):
    out[cm.workgroup_id()] = 2 * values[cm.workgroup_id()]


@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_quantized_products_and_users_kernels_are_captured_too(gpu, torch, rows, warm_calls):
    """The graph alone keeps the weights alive, and gives them up when it goes."""
    weights, exact = random_quantized((512, 4096 + 128 * warm_calls), "q4s,block=128,scale=f16", gpu)
    weights = cm.prepare(weights)
    x, doubled = torch.zeros(rows, exact.shape[1], device="cuda"), torch.zeros(512, device="cuda")
    x, watched = x.half(), weakref.ref(weights._tensor.memory.owner)

    def step(weights):
        double.launch(doubled, (y := cm.matmul(x, weights.mT))[0], grid=512)
        return y

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(warm_calls):
            step(weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        y = step(weights)
    del weights
    gc.collect()
    for _ in range(2):
        gpu.synchronize()
        x.normal_()
        graph.replay()
        assert_product(y.cpu().numpy(), x.cpu().numpy(), exact.T, factor_epsilon=cm.float16.epsilon)
        assert torch.equal(doubled, 2 * y[0].float()) and watched()
    del graph
    deadline = time.monotonic() + 5
    while watched() and time.monotonic() < deadline:
        gpu.synchronize()
    assert not watched()


def test_a_capture_takes_calls_on_our_own_arrays_and_survives_their_end(gpu, torch):
    a, out, spare = (cm.zeros((8, 8), device=gpu) for _ in range(3))
    for _ in range(2):
        cm.matmul(a, a, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cm.matmul(a, a, out=out)
        del spare
    a[...] = 2
    graph.replay()
    assert (out.numpy() == 32).all()


def test_cupy_captures_too(gpu):
    cupy = pytest.importorskip("cupy")
    a, out, spare = cupy.zeros((8, 8), "f4"), cupy.zeros((8, 8), "f4"), cm.zeros(8, device=gpu)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        cm.matmul(a, a, out=out)
        del spare
        graph = stream.end_capture()
        a.fill(3)
        graph.launch()
        assert (out == 72).all()


def test_two_frameworks_must_agree_on_the_stream(torch):
    cupy = pytest.importorskip("cupy")
    a, b = torch.ones(2, 2, device="cuda"), cupy.ones((2, 2), "f4")
    for _ in range(3):
        assert (cm.matmul(a, b) == 2).all()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(ValueError, match="PyTorch and CuPy"):
        cm.matmul(a, b)


def test_a_repeated_call_is_right_under_a_strangers_context(torch):
    from coopmat.runtime.cuda.driver import api, check

    a, out = torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
    stranger = check(api.cuCtxCreate(None, 0, 0))
    check(api.cuCtxPopCurrent())
    for value in (1, 2, 3):
        torch.cuda._sleep(20_000_000)
        a.fill_(value)
        check(api.cuCtxPushCurrent(stranger))
        cm.matmul(a, a, out=out)
        assert int(check(api.cuCtxPopCurrent())) == int(stranger)
        assert (out == 64 * value**2).all()
    check(api.cuCtxDestroy(stranger))


def test_each_thread_keeps_to_its_own_stream(torch):
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros(64, 4096, device="cuda", dtype=torch.float16)
            results = []
            for step in range(30):
                torch.cuda._sleep(100_000)
                results.append(cm.matmul(a.fill_(value + step % 2), a.mT, out_dtype="f32", strategy=split))
            return all((each == 4096 * (value + step % 2) ** 2).all() for step, each in enumerate(results))

    split = cm.Strategy("multistage", splits=4)
    assert work(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_an_array_passes_between_two_threads_default_streams(torch, gpu):
    """Both are stream 2, and yet neither waits for the other."""
    ones, shared = torch.ones(64, 64, device="cuda"), cm.asarray(np.zeros((64, 64), "f4"), device=gpu)

    def write(alpha, delay):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            torch.cuda._sleep(delay)
            cm.matmul(ones, ones, alpha=alpha, out=shared)

    def read():
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            return torch.as_tensor(cm.matmul(ones, shared), device="cuda").cpu()

    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as reader:
        for alpha, delay in (2, 0), (3, 200_000_000):
            writer.submit(write, alpha, delay).result()
            assert (reader.submit(read).result() == alpha * 64**2).all()


def test_jax_arrays_may_have_any_layout(gpu):
    jax = Kind("jax:cuda").module
    from jax.experimental.layout import Format, Layout

    a, b = random((33, 40), "f32"), random((40, 24), "f32")
    left = jax.numpy.asarray(a)
    left = jax.device_put(left, Format(Layout((1, 0)), left.sharding))
    assert left.format.layout.major_to_minor == (1, 0)
    assert_product(cm.matmul(left, jax.numpy.asarray(b)), a, b)


def test_our_arrays_pass_through_dlpack(gpu, torch):
    data = random((5, 8), "bf16")
    shared = torch.from_dlpack(cm.asarray(data, device=gpu)[1:, ::2].mT)
    assert (shared.dtype, shared.is_cuda) == (torch.bfloat16, True)
    np.testing.assert_array_equal(shared.float().cpu(), data[1:, ::2].T.astype("f4"))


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
