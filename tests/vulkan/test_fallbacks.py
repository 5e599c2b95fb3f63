"""The ways round a missing feature, run on a device that pretends to lack it."""

import numpy as np
import pytest
from conformance.harness import Case, check, check_cases, given, output, random, raw, rounded, wide

import coopmat as cm

SMALL_TYPES = ("Int8", "Int16", "8Bit", "16Bit", "Float16")


@cm.kernel
def regroup(source, out):
    """Each shared element is written alone, in a pair or in a whole vector, and read back another way."""
    thread, lanes = cm.local_id(0), 16 // source.dtype.itemsize
    first, second = cm.shared(32 * lanes, source.dtype), cm.shared(32 * lanes, source.dtype)
    for step in range(lanes):
        first[step * 32 + thread] = source[step * 32 + thread]
    cm.barrier()
    second.store((31 - thread) * lanes, first.load(thread * lanes, lanes))
    cm.barrier()
    for step in range(lanes // 2):
        start = (step * 32 + thread) * 2
        out.store(start, second.load(start, 2))


@pytest.mark.parametrize("dtype", [cm.uint8, cm.bfloat16, cm.float32], ids=str)
@pytest.mark.parametrize(
    "missing",
    [(), ("Explicit",), SMALL_TYPES, ("Explicit", *SMALL_TYPES)],
    ids=["all", "plain", "words", "plain-words"],
)
def test_neighbouring_threads_store_parts_of_a_word(lacking, missing, dtype):
    device, data = lacking(*missing), random(dtype, 512 // dtype.itemsize)
    out = output(device, data.shape, dtype)
    regroup.launch(given(device, data), out.array, grid=1, workgroup=32)
    check(raw(out.result()), raw(data.reshape(32, -1)[::-1].ravel()))


@cm.kernel
def histogram(keys, totals, before):
    local, thread = cm.shared(4, cm.float32), cm.local_id(0)
    if thread < 4:
        local[thread] = 0
    cm.barrier()
    before[cm.global_id(0)] = cm.atomic_add(local, keys[cm.global_id(0)], 0.5)
    cm.barrier()
    if thread < 4:
        cm.atomic_add(totals, thread, local[thread])


def test_floats_are_added_atomically_by_exchange(lacking):
    keys = np.random.default_rng(0).integers(0, 4, 640, np.int32)
    totals, before = np.float32([1, 2, 3, 4]), np.empty(640, np.float32)
    histogram.launch(keys, totals, before, grid=10, workgroup=64, device=lacking("AtomicAdd"))
    check(totals, np.bincount(keys) / 2 + [1, 2, 3, 4])
    seen = np.sort(before[:64][keys[:64] == 1])
    check(seen, np.arange(len(seen)) / 2)


def test_bytes_are_multiplied_and_halves_converted_without_the_instructions(lacking):
    x, y = random(cm.uint32, 64, 1), random(cm.uint32, 64, 2)

    def dot(left, right):
        total = (x.view(left.numpy).astype(int) * y.view(right.numpy)).reshape(-1, 4).sum(1)
        expected = total.astype(np.int32 if left.is_signed or right.is_signed else np.uint32)
        return Case(lambda x, y: cm.packed_dot(cm.bitcast(x, left), cm.bitcast(y, right)), expected)

    kinds = (cm.int8, cm.uint8)
    cases = {f"{left} by {right}": dot(left, right) for left in kinds for right in kinds}
    cases["f16"] = Case(lambda x, y: (x >> 16).astype(cm.float16), rounded(wide(x >> 16), cm.float16))
    check_cases(lacking("DotProduct", *SMALL_TYPES), cases, x, y)


@cm.kernel
def weigh(out, *weights):
    for number in cm.unroll(len(weights)):
        out[number] = weights[number] * (number + 1)


@pytest.mark.parametrize("count", [8, 40, 100])
def test_scalars_that_outgrow_push_constants_travel_in_a_buffer(lacking, count):
    device, weights = lacking("PushConstants"), np.arange(count) - 7
    outs = [cm.empty(count, cm.int32, device=device) for _ in range(3)]
    for scale, out in enumerate(outs):
        weigh.launch(out, *(weights * scale).tolist(), grid=1, workgroup=1, device=device)
    for scale, out in enumerate(outs):
        check(out.numpy(), weights * scale * np.arange(1, count + 1))
