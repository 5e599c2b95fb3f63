"""What is compiled for each instruction set, whether or not this processor has it."""

import re

import numpy as np
import pytest

import coopmat as cm
from coopmat import dtypes
from coopmat.codegen.llvm import toolchain
from coopmat.runtime.cpu import pool
from coopmat.targets.cpu import INSTRUCTION_SETS, describe, runnable

# A product of whole registers of f32.
VECTOR_PRODUCTS = {
    "avx512": r"vfmadd\d+ps.*%zmm",
    "avx2": r"vfmadd\d+ps.*%ymm",
    "sse2": r"mulps.*%xmm",
    "neon": r"fmla(\.4s|\s+v\d+\.4s)",
}
# What every C library has, in the names for f64.
C_LIBRARY = {
    "ceil", "cos", "erf", "exp", "exp2", "floor", "ldexp", "log", "log2", "memcpy", "memmove", "memset", "pow", "rint",
    "sin", "sincos", "sincos_stret", "tanh", "trunc",
}  # fmt: skip
STORED = [dtype for dtype in dtypes.ALL if dtype is not dtypes.tfloat32]

each_target = pytest.mark.parametrize("target", VECTOR_PRODUCTS)


def assembly(kernel, *arguments, target, **options):
    return toolchain.assembly(kernel.compile(*arguments, target=target, **options).source, INSTRUCTION_SETS[target])


def array(dtype=cm.float32):
    return cm.Spec((4096,), dtype)


@cm.kernel
def across_workgroups(x: cm.View, out: cm.View):
    out[cm.global_id()] = cm.gelu(x[cm.global_id()])


@cm.kernel
def across_a_barrier(x: cm.View, out: cm.View):
    tile, me = cm.shared(257, cm.float32), cm.global_id()
    tile[cm.local_id()] = own = x[me]
    cm.barrier()
    out[me] = cm.fma(own, tile[cm.local_id() + 1], own)


@cm.kernel
def inner_loop(x: cm.View, out: cm.View):
    for index in range(x.shape[0]):
        out[index] = cm.tanh(x[index])


@each_target
@pytest.mark.parametrize(("kernel", "threads"), [(across_workgroups, 1), (across_a_barrier, 256), (inner_loop, 1)])
def test_scalar_kernels_are_vectorized(target, kernel, threads):
    assert re.search(VECTOR_PRODUCTS[target], assembly(kernel, array(), array(), target=target, workgroup=threads))


@each_target
def test_code_calls_nothing_but_the_c_library(target):
    """A compiler's own helpers, such as those that convert f16 or do atomics, are not in every process."""

    @cm.kernel
    def everything(*views):
        by_type = dict(zip(STORED, views, strict=True))
        for dtype, view in by_type.items():
            for other in (cm.float16, cm.float64, cm.uint64):
                by_type[other][view[0].astype(cm.int32)] = view[1]
                view.store(2, by_type[other].load(2, 2, checked=False), checked=False)
            if dtype in (cm.float32, cm.float64):
                functions = [cm.floor, cm.ceil, cm.trunc, cm.rint, cm.sqrt, cm.exp, cm.exp2, cm.log, cm.log2]
                for number, function in enumerate([*functions, cm.sin, cm.cos, cm.tanh, cm.erf]):
                    view[number] = function(view[20])
                view[21] = cm.fma(view[22] ** view[23], cm.maximum(view[24], view[25]), 10.0 ** view[26])
                view[27] = 2.0 ** by_type[cm.int32][27].astype(dtype)
            elif dtype.is_integer and not dtype.is_narrow:
                view[4] = cm.atomic_min(view, 5, view[6] // view[7]) + cm.atomic_compare_exchange(view, 8, 1, 2)
        cm.atomic_add(by_type[cm.float32], 0, cm.popcount(by_type[cm.uint32][0]))

    text = assembly(everything, *map(array, STORED), target=target)
    called = set(re.findall(r"\b(?:callq?|bl)\s+_*(\w+)", text))
    assert {"erf", "powf"} <= called
    assert {name for name in called if name not in C_LIBRARY and name.removesuffix("f") not in C_LIBRARY} == set()


@pytest.mark.parametrize(
    ("target", "factors", "instruction"),
    [
        ("avx512_bf16", "bf16 bf16", r"vdpbf16ps.*%zmm"),
        ("avx512_vnni", "i8 u8", r"vpdpbusd.*%zmm"),
        ("avx512", "i16 i16", r"vpmaddwd.*%zmm"),
        ("avx2_vnni", "u8 i8", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("sse2", "i16 i16", r"\spmaddwd"),
        ("neon_dot", "i8 i8", r"\ssdot"),
        ("neon_dot", "u8 u8", r"\sudot"),
    ],
)
def test_a_packed_dot_is_one_instruction_for_each_register(target, factors, instruction):
    @cm.kernel
    def dots(x: cm.View, y: cm.View, out: cm.View):
        words = (each.load(0, 16, checked=False) for each in (x, y))
        out.store(0, cm.packed_dot(*words, factors=factors.split()), checked=False)

    text = assembly(dots, array(cm.uint32), array(cm.uint32), array(), target=target)
    assert len(re.findall(instruction, text)) == 64 // cm.target(target).vector_bytes


@pytest.mark.parametrize(("marks", "best"), [({"sse4a"}, "avx512_bf16"), (set(), "avx512_vnni")], ids=["AMD", "Intel"])
def test_the_dot_product_of_bf16_is_the_default_only_where_it_pays(monkeypatch, marks, best):
    monkeypatch.delenv("COOPMAT_CPU", raising=False)
    monkeypatch.setattr("coopmat.targets.cpu._host_marks", lambda: marks | INSTRUCTION_SETS["avx512_bf16"].marks)
    assert describe("cpu").extensions == INSTRUCTION_SETS[best].marks


@pytest.mark.parametrize(("target", "pause"), [("sse2", "pause"), ("neon", "isb")])
def test_the_pool_compiles_for_each_machine(target, pause):
    instructions = INSTRUCTION_SETS[target]
    text = toolchain.assembly(pool.source(instructions.machine), instructions)
    assert pause in text
    assert set(re.findall(r"\b(?:callq?|bl)\s+_*(\w+)", text)) <= {"acquire", "release", "work", "wake"}


@pytest.mark.parametrize(
    ("amounts", "suspect"),
    [("<i32 255, i32 24>", True), ("%mixed", True), ("<i32 31, i32 poison>", False), ("%y", False)],
)
def test_overlong_shifts_that_the_vectorizer_leaves_are_noticed(amounts, suspect):
    """Unnoticed, one spoils the sums of `matvec/workgroup_shared` on bytes, which tests/matmul checks."""
    text = f"""%mixed = insertelement <2 x i32> <i32 255, i32 poison>, i32 %count, i64 1
    %shifted = ashr exact <2 x i32> %x, {amounts}
    """
    assert toolchain._may_shift_too_far(text) == suspect


def test_a_shift_by_a_run_time_count_may_reach_the_sign(cpu):
    @cm.kernel
    def shift(x: cm.View, count):
        x[0] = (x[0].astype(cm.uint16).astype(cm.int32) << count) % 23

    shift.launch(x := np.int32([65533]), 16, grid=1, device=cpu)
    assert x[0] == (-3 << 16) % 23


def test_a_missing_symbol_is_an_error():
    source = "declare void @no_such_function()\ndefine void @entry() {\n call void @no_such_function()\n ret void\n}"
    with pytest.raises(cm.DeviceError, match="could not be loaded"):
        toolchain.Library(toolchain.object_code(source, INSTRUCTION_SETS[runnable()[0]]), ["entry"])


@pytest.mark.parametrize("body", ["nonsense", "%a = add i32 %b, 1\n%b = add i32 %a, 1\nret void"])
def test_malformed_code_is_an_error(body):
    with pytest.raises(cm.CompileError, match="LLVM"):
        toolchain.object_code(f"define void @entry() {{\n{body}\n}}", INSTRUCTION_SETS["sse2"])


def test_a_target_that_no_processor_has_is_refused():
    for changes, reason in [({"extensions": frozenset({"avx9"})}, "extensions"), ({"subgroup_size": 4}, "subgroup")]:
        with pytest.raises(cm.CoopmatError, match=reason):
            inner_loop.compile(array(), array(), target=cm.target("avx2").replace(**changes))


def test_machine_code_is_cached_for_each_instruction_set(tmp_path, monkeypatch):
    def binary(target):
        return across_a_barrier.compile(array(), array(), target=target, workgroup=256).binary

    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))
    # These two differ in nothing that the writer sees.
    first = {target: binary(target) for target in ("sse2", "neon")}
    assert first["sse2"] != first["neon"]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert {target: binary(target) for target in first} == first
    monkeypatch.setattr(toolchain, "_optimized", None)
    assert {target: binary(target) for target in first} == first


def test_a_kernel_may_have_the_name_of_anything_in_the_generated_code(cpu):
    @cm.kernel
    def workgroup(thread: cm.View, scratch, größe):
        thread[0] = scratch + größe

    out = np.zeros(1, np.int32)
    workgroup.launch(out, 3, 4, grid=1, device=cpu)
    assert out[0] == 7
