import re

import numpy as np
import pytest
from export import hosted
from export.kernels import check_gemm, gemm

import coopmat as cm

APPLE = cm.target("apple7")
TYPES = [("f32", "f32"), ("f16", "f16"), ("f16", "f32"), ("bf16", "f32"), ("bf16", "bf16")]


@pytest.mark.parametrize(("dtype", "acc"), TYPES)
@pytest.mark.parametrize("layouts", [("rows", "columns", "rows"), ("columns", "rows", "columns")], ids="-".join)
def test_simdgroup_matrices_multiply(dtype, acc, layouts):
    mma = APPLE.find_mma(dtype, acc=acc)
    source = gemm.compile(*check_gemm(hosted.device("apple7"), mma, layouts), target=APPLE).source
    assert "simdgroup_multiply_accumulate(" in source
    check_gemm(cm.device("sim:apple7"), mma, layouts)


def test_the_transpose_flag_marks_column_major_tiles():
    """As the specification has it, and as naga translates WGSL's `coopLoad` and `coopLoadT`."""
    rows = cm.Spec((8, 8), cm.float32)
    source = gemm.compile(rows, rows.mT, rows.mT, APPLE.find_mma(cm.float32), target=APPLE).source
    flags = re.findall(r"simdgroup_(?:load|store)\(\w+, \([\w ]*device float\*\)\(([a-z]+)_.*, (\w+)\);", source)
    assert flags == [("a", "false"), ("b", "true"), ("out", "true")]


@cm.kernel
def total(out: cm.View, *terms: cm.View):
    out[0] = sum(term[0] for term in terms)


def test_fast_math_is_turned_off_or_refused():
    source = total.compile(*[cm.Spec(1, cm.float32)] * 2, target=APPLE).source.replace("#include <metal_stdlib>", "")

    def preprocessed(*options):
        return hosted.run(hosted.clang(), "-E", "-xc++", *options, "-", source=source)

    assert "#pragma METAL fp math_mode(safe)" in preprocessed("-D__METAL_VERSION__=320")
    assert "#pragma METAL" not in preprocessed("-D__METAL_VERSION__=310", "-DFAST_MATH_IS_OFF")
    with pytest.raises(AssertionError, match="-fno-fast-math"):
        preprocessed("-D__METAL_VERSION__=310")


def test_what_metal_lacks_is_refused():
    one = cm.Spec(1, cm.float32)
    assert "[[buffer(30)]]" in total.compile(*[one] * 30, target=APPLE).source
    with pytest.raises(cm.UnavailableError, match="at most 30 arrays"):
        total.compile(*[one] * 31, target=APPLE)
    with pytest.raises(cm.UnavailableError, match="64-bit"):
        total.compile(one, cm.Spec(1, cm.float64), target=APPLE)


@cm.kernel
def greet():
    print("hello")


def test_a_target_that_claims_too_much_is_refused():
    with pytest.raises(cm.UnavailableError, match="metal code cannot express Print"):
        greet.compile(target=APPLE.replace(features=frozenset({cm.Feature.PRINT})))


@cm.kernel
def reverse(data: cm.View, waits: cm.Const[bool]):
    tile, thread = cm.shared(64, data.dtype), cm.local_id()
    tile[thread] = data[thread]
    if waits:
        cm.barrier()
    data[thread] = tile[63 - thread]


@pytest.mark.parametrize("waits", [True, False])
def test_the_host_shows_a_missing_barrier(waits):
    data = np.arange(1, 65, dtype=np.int32)
    reverse.launch(data, waits, grid=1, workgroup=64, device=hosted.device("apple7"))
    assert np.array_equal(data, np.arange(64, 0, -1)) == waits
