"""Philox, against the known answers that Random123 publishes."""

import numpy as np
import pytest
from conformance.harness import check, offers, random

import coopmat as cm
from coopmat.lang.random import philox

# Four words of a counter, two of a key, and four of the result.
KNOWN = np.uint32(
    [
        [0, 0, 0, 0, 0, 0, 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [*[0xFFFFFFFF] * 6, 0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0,
         0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]
)  # fmt: skip


def in_python(a, b, c, d, key_0, key_1):
    for _ in range(10):
        (high_0, low_0), (high_1, low_1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_1 ^ b ^ key_0, low_1, high_0 ^ d ^ key_1, low_0
        key_0, key_1 = (key_0 + 0x9E3779B9) % 2**32, (key_1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def expected(seed, counters):
    def words(number):
        return divmod(number % 2**64, 2**32)[::-1]

    return np.uint32([in_python(*words(each), 0, 0, *words(seed))[0] for each in counters.ravel().tolist()])


def test_the_known_answers(device):
    @cm.kernel
    def answer(given, out):
        words = [given[cm.global_id(0), each] for each in cm.unroll(6)]
        for number, word in enumerate(philox(words[:4], words[4:])):
            out[cm.global_id(0), number] = word

    answer.launch(KNOWN, out := np.zeros((3, 4), "u4"), grid=1, workgroup=3, device=device)
    check(out, KNOWN[:, 6:])
    assert [in_python(*each[:6]) for each in KNOWN.tolist()] == KNOWN[:, 6:].tolist()


@cm.kernel
def draw(seed, constant_seed: cm.Const[int], counters, out):
    start = cm.global_id(0) * 4
    out.store((0, start), cm.random_bits(seed, counters.load(start, 4)))
    out[1, start] = cm.random_bits(constant_seed, counters[start])


@pytest.mark.parametrize(
    ("dtype", "seed"), [(cm.int32, -5), (cm.uint32, np.uint32(2**31 + 3)), (cm.int64, 7 << 40)], ids=str
)
def test_only_the_values_of_the_seed_and_the_counter_count(device, dtype, seed):
    if not offers(device, dtype):
        dtype, seed = cm.int8, 1
    counters, out = random(dtype, 32), np.zeros((2, 32), "u4")
    draw.launch(seed, 2**64 - 9, counters, out, grid=1, workgroup=8, device=device)
    check(out[0], expected(int(seed), counters))
    check(out[1, ::4], expected(-9, counters[::4]))


def test_a_fragment_of_counters():
    @cm.kernel
    def fill(out, mma):
        cm.random_bits(3, mma.acc.fill(0).map(lambda _, row, column: row * 16 + column)).store(out)

    device = cm.device("sim:vulkan")
    fill.launch(out := np.zeros((16, 16), "u4"), device.target.find_mma("f16"), grid=1, device=device)
    check(out.ravel(), expected(3, np.arange(256)))


@pytest.mark.parametrize("seed", [0.5, 2**64])
def test_a_seed_is_an_integer(seed):
    with pytest.raises(cm.CompileError, match="seed must be an integer of up to 64 bits"):
        draw.compile(1, seed, cm.Spec(4, "i32"), cm.Spec((2, 4), "u32"), target="cpu")
