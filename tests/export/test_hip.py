import itertools
import re

import numpy as np
import pytest
from conformance.harness import check, small
from export import hosted
from export.kernels import AMD, check_gemm, gemm
from support import require_program

import coopmat as cm
from coopmat.dtypes import as_dtype

TYPES = ("f16", "bf16", "i8")
OPCODES = {
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_i32_16x16x16i8"),
    "gfx942": ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16", "v_mfma_i32_16x16x32_i8"),
    "gfx1100": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"),
    "gfx1201": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"),
}


def disassembly(source, name):
    return hosted.run(require_program("llvm-objdump-19"), "-d", hosted.code_object(source, name))


def matrix_opcodes(listing):
    return set(re.findall(r"v_(?:mfma|wmma)\w+", listing))


def operand_place(name, bits, i, k):
    """The lanes, register and first bit of A[i][k] and of B[k][i], by AMD's matrix instruction calculator."""
    packed = 32 // bits
    if name == "gfx1100":
        lanes, register = [i, i + 16], k // packed
    elif name == "gfx1201" and bits == 16:
        lanes, register = [16 * (k // 4 % 2) + i], 2 * (k // 8) + k // 2 % 2
    elif bits == 8 and name != "gfx90a":
        lanes, register = [16 * (k // 8) + i], k // 4 % 2
    else:
        lanes, register = [16 * (k // 4) + i], k % 4 // packed
    return lanes, register, bits * (k % packed)


def result_place(name, i, j):
    """Likewise the lane and register of C[i][j] and D[i][j]."""
    if name == "gfx1100":
        return 16 * i % 32 + j, i // 2
    return (16 * (i // 8) + j, i % 8) if name == "gfx1201" else (16 * (i // 4) + j, i % 4)


@pytest.mark.parametrize(("name", "dtype", "kind"), list(itertools.product(AMD, TYPES, ("cmma", "mma"))))
def test_layouts_are_the_calculators(name, dtype, kind):
    mma = cm.target(name).find_mma(dtype, kind=kind)
    assert mma.shape == (16, 16, 32 if (name, dtype) == ("gfx942", "i8") else 16)
    expected, bits = {"a": {}, "b": {}, "acc": {}}, mma.a_dtype.bits
    for i, k in np.ndindex(16, mma.k):
        lanes, register, bit = operand_place(name, bits, i, k)
        for place in itertools.product(lanes, [(32 * register + bit) // bits]):
            expected["a"][place], expected["b"][place] = (i, k), (k, i)
    expected["acc"] = {result_place(name, i, j): (i, j) for i, j in np.ndindex(16, 16)}
    for role, layout in mma._layouts._asdict().items():
        places = np.ndindex(layout.lane_count, layout.length)
        assert {place: layout.coordinates(*place) for place in places} == expected[role]


@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(AMD, TYPES)))
def test_each_instruction_builds_and_multiplies(name, dtype):
    target = cm.target(name)
    portable, manual = (target.find_mma(dtype, kind=kind) for kind in ("cmma", "mma"))
    for mma in (portable, manual):
        check_gemm(cm.device(f"sim:{name}"), mma)
    *arrays, _ = check_gemm(hosted.device(name), portable)
    source = gemm.compile(*arrays, portable, target=target).source
    assert gemm.compile(*arrays, manual, target=target).source == source
    assert "#include" not in source
    listing = disassembly(source, name)
    assert matrix_opcodes(listing) == {OPCODES[name][TYPES.index(dtype)]}
    if dtype == "i8" and target.subgroup_size == 32:
        assert "neg_lo:[1,1,0]" in listing  # both operands are signed


@pytest.mark.parametrize(("name", "dtype"), list(zip(AMD, ("i8", "f16", "bf16", "i8"), strict=True)))
def test_an_exported_matmul_uses_the_matrix_unit(tmp_path, name, dtype):
    a, b = (small(as_dtype(dtype), shape, seed) for seed, shape in enumerate([(40, 72), (72, 56)]))
    plan = cm.plan(a, b, out_dtype=cm.float32, device=f"sim:{name}")
    check(plan(a, b), a.astype(np.float64) @ b.astype(np.float64))
    source = (plan.export(tmp_path).parent / "matmul_kernel.hip").read_text()
    assert matrix_opcodes(disassembly(source, name)) == {OPCODES[name][TYPES.index(dtype)]}


@cm.kernel
def turn(data: cm.View):
    data[cm.lane_id()] = cm.subgroup_shuffle(data[cm.lane_id()], cm.lane_id() + 1)


@pytest.mark.parametrize(
    ("written_for", "built_for", "complaint"),
    [("gfx942", ["gfx1100"], "written for gfx942"), ("gfx1100", ["gfx1100", "-mwavefrontsize64"], "wavefrontsize32")],
)
def test_source_does_not_build_for_other_lanes(written_for, built_for, complaint):
    source = turn.compile(cm.Spec(64, cm.int32), target=written_for).source
    with pytest.raises(AssertionError, match=complaint):
        hosted.code_object(source, *built_for)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(cm.UnavailableError, match="gfx1201, not for gfx803"):
        turn.compile(cm.Spec(64, cm.int32), target=cm.target("gfx90a").replace(name="gfx803"))


@cm.kernel
def functions(x: cm.View, y: cm.View, out: cm.View):
    for at in range(x.shape[0]):
        for row, value in enumerate((cm.sin(x[at]), cm.cos(x[at]), cm.tanh(x[at]), x[at] ** y[at])):
            out[row, at] = value


@np.errstate(all="ignore")
def test_our_own_functions_are_accurate_over_all_floats():
    generator, count = np.random.default_rng(0), 20000
    special = [0, 0.5, 1, 1 + 2**-23, 1 - 2**-24, 2, 3, 2**24 - 1, 2**24, 1e-45, 3e38, np.inf, np.nan]
    special = np.array([*special, *np.negative(np.array(special))], np.float32)
    anything = generator.integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    ordinary = generator.standard_normal(count).astype(np.float32)
    # The last is the f32 that lies nearest to a multiple of π/2.
    near_zeros = np.array([*np.arange(1, 200) * np.pi / 2, 16367173 * 2.0**72], np.float32)
    x = np.concatenate([special.repeat(special.size), anything, ordinary, near_zeros])
    y = (generator.uniform(-150, 130, x.size) / np.log2(np.abs(x))).astype(np.float32)  # spans every result
    y[::2] = np.rint(y[::2])
    y[: special.size**2] = np.tile(special, special.size)
    out = np.zeros((4, x.size), np.float32)
    functions.launch(x, y, out, grid=1, workgroup=1, device=hosted.device("gfx1201"))
    wide = x.astype(np.float64)
    for found, exact in zip(out, (np.sin(wide), np.cos(wide), np.tanh(wide), wide**y), strict=True):
        rounded = exact.astype(np.float32)
        close = np.abs(found - exact) <= 2 * np.spacing(np.abs(rounded))
        right = (close | (found == rounded)) & (np.signbit(found) == np.signbit(rounded))
        wrong = ~np.where(np.isnan(exact), np.isnan(found), right)
        assert not wrong.any(), list(zip(x[wrong], y[wrong], found[wrong], exact[wrong], strict=True))[:5]
