"""A mistake in a kernel is reported at compile time, at the user's line."""

import math
import subprocess
import sys

import numpy as np
import pytest
from language.kit import refused

import coopmat as cm
from coopmat.lang.context import builder

TARGET = cm.target("sm_90a")
MMA = TARGET.find_mma(cm.float16, acc=cm.float32)
TALL = TARGET.find_mma(cm.float16, acc=cm.float32, shape=(32, 8, 16))
WGMMA = TARGET.find_mma(cm.float16, acc=cm.float32, kind="wgmma")
FOREIGN = cm.target("vulkan").find_mma(cm.float16)

MISTAKES = []


def mistake(message, kind=cm.CompileError):
    return lambda function: MISTAKES.append(pytest.param(function, message, kind, id=function.__name__)) or function


# ---- Roles, shapes and types


@mistake("first operand must be a 16×16 f16 A fragment.*not 16×16 f16 B fragment")
def wrong_role(a, n):
    cm.mul_add(MMA.b.load(a), MMA.b.load(a), MMA.acc.fill(0))  # here


@mistake("`factors` must be a pair of i8 or u8, of i16, or of bf16")
def unknown_factors(a, n):
    cm.packed_dot(n.astype(cm.uint32), n.astype(cm.uint32), factors=("i8", "i16"))  # here


@mistake("packed_dot needs words of u32, not i32 and i32")
def factors_outside_words(a, n):
    cm.packed_dot(n, n, factors=("i8", "i8"))  # here


@mistake("sums in i32, which cannot hold an addend of f16")
def fraction_in_an_integer_sum(a, n):
    cm.packed_dot(n.astype(cm.uint32), 1, a[0, 0], factors=("i8", "i8"))  # here


@mistake("sums in i32, which cannot hold an addend of i64")
def wide_addend(a, n):
    cm.packed_dot(cm.bitcast(n, cm.int8), cm.bitcast(n, cm.int8), n.astype(cm.int64))  # here


@mistake("cannot be compared with a number")
def missing_index_in_a_condition(a, n):
    if a[n] != 0:  # here
        a[n, 0] = 1


@mistake("expected a view, followed by an index into it, not run-time f16")
def atomic_on_an_element(a, n):
    cm.atomic_add(a[0, 0], 0, 1)  # here


@mistake(r"written with `fragment.store")
def fragment_stored_as_a_vector(a, n):
    a.store((0, 0), MMA.acc.fill(0))  # here


@mistake("f16x4 has no lane 4")
def lane_out_of_range(a, n):
    a.load((0, 0), 4)[4]  # here


@mistake("first operand must be a 16×16.*not 32×16")
def wrong_shape(a, n):
    cm.mul_add(TALL.a.load(a), MMA.b.load(a), MMA.acc.fill(0))  # here


@mistake("second operand must be a 16×16 f16.*not 16×16 f32")
def wrong_type(a, n):
    cm.mul_add(MMA.a.load(a), MMA.b.load(a).astype(cm.float32), MMA.acc.fill(0))  # here


@mistake("accumulator must be a fragment made by `mma.acc`")
def number_as_accumulator(a, n):
    cm.mul_add(MMA.a.load(a), MMA.b.load(a), 0)  # here


@mistake("roles differ")
def adding_roles(a, n):
    MMA.a.load(a) + MMA.b.load(a)  # here


@mistake("cannot combine a 32×8")
def adding_shapes(a, n):
    MMA.acc.fill(0) + TALL.acc.fill(0)  # here


@mistake("not a configuration of sm_90a")
def another_targets_configuration(a, n):
    FOREIGN.acc.fill(0)  # here


@mistake("layout is opaque")
def layout_of_a_portable_fragment(a, n):
    return MMA.acc.fill(0).elements  # here


@mistake("view with two axes")
def fragment_from_a_row(a, n):
    MMA.a.load(a[0])  # here


@mistake("multiple of 128 threads")
def too_few_threads(a, n):
    WGMMA.acc.fill(0)  # here


@mistake("differ in sign")
def mixed_signs(a, n):
    n + n.astype(cm.uint32)  # here


@mistake("300 does not fit in u8")
def literal_too_large(a, n):
    n.astype(cm.uint8) + 300  # here


@mistake("bitwise operators need integers")
def bits_of_a_float(a, n):
    a[0, 0] & 1  # here


@mistake("vectors of 2 and 4 lanes")
def mixed_lanes(a, n):
    a.load((0, 0), 2) + a.load((0, 0), 4)  # here


@mistake("expected an integer, not f32")
def float_index(a, n):
    a[n / 2, 0]  # here


@mistake("takes 2 indices, not 3")
def too_many_indices(a, n):
    a[0, 0, 0]  # here


@mistake("index 4 is outside axis 0")
def constant_index_out_of_range(a, n):
    cm.shared(4, cm.int32)[4] = 1  # here


@mistake("condition must be a scalar")
def vector_condition(a, n):
    if a.load((0, 0), 2) > 0:  # here
        pass


@mistake("`x` has no value.*different kinds or shapes")
def name_of_two_kinds(a, n):
    x = 1
    if n > 0:
        x = a
    a[0, 0] = x  # here


@mistake("`x` has no value.*not assigned on every run-time path")
def name_on_one_path(a, n):
    for x in range(n):
        a[x, 0] = 0
    a[0, 0] = x  # here


@mistake("the result has no one type")
def result_of_two_kinds(a, n):
    return (1, 2) if n > 0 else 3  # here


# ---- Clusters, of two workgroups


@mistake("rank in this cluster must be from 0 to 1")
def store_outside_the_cluster(a, n):
    cm.cluster_store(cm.shared(4, cm.int32), 0, n, rank=cm.cluster_rank() + 2, barrier=cm.mbarriers(1, 1)[0])  # here


@mistake("rank in this cluster must be from 0 to 1")
def arrival_outside_the_cluster(a, n):
    cm.mbarriers(1, 1)[0].arrive(rank=-1)  # here


@mistake("`expect_bytes` must be from 0 to 1,048,575")
def too_many_bytes(a, n):
    cm.mbarriers(1, 1)[0].arrive(expect_bytes=1 << 20)  # here


@mistake("must be one barrier.*not array of 2 mbarriers")
def all_the_barriers(a, n):
    cm.cluster_store(cm.shared(4, cm.int32), 0, n, rank=1, barrier=cm.mbarriers(2, 1))  # here


@mistake("mbarrier 2 is outside an array of 2")
def barrier_out_of_range(a, n):
    cm.mbarriers(2, 1)[2]  # here


@mistake("cannot write these 2 elements at once")
def misaligned_cluster_store(a, n):
    cm.cluster_store(cm.shared(4, cm.int32), 1, cm.vector([n, n]), rank=1, barrier=cm.mbarriers(1, 1)[0])  # here


@mistake("cannot write these 8 elements at once")
def long_cluster_store(a, n):
    cm.cluster_store(cm.shared(8, cm.int32), 0, cm.vector([n] * 8), rank=1, barrier=cm.mbarriers(1, 1)[0])  # here


@mistake("shared view of 32-bit elements, not global view")
def cluster_store_to_an_argument(a, n):
    cm.cluster_store(a, (0, 0), n, rank=1, barrier=cm.mbarriers(1, 1)[0])  # here


# ---- Unsupported constructs


@mistake("`try` is not supported")
def exceptions(a, n):
    try:  # here
        a[0, 0] = 1
    finally:
        pass


@mistake("cannot `raise` under a run-time condition")
def raising(a, n):
    if n < 0:
        raise ValueError  # here


@mistake("`global` is not supported")
def assigning_a_global(a, n):
    global MMA  # here


@mistake("`else` on a loop is not supported")
def loop_with_else(a, n):
    for i in range(n):  # here
        if i > 3:
            break
    else:
        pass


@mistake("leaving a `with` block early")
def return_inside_with(a, n):
    with cm.when(n > 0):  # here
        return


@mistake("cannot be iterated")
def iterating_a_view(a, n):
    for _ in a:  # here
        pass


@mistake("cannot be formatted")
def formatting(a, n):
    print(f"{n}")  # here


@mistake("known only at run time")
def library_call_in_a_kernel(a, n):
    cm.matmul(a, a)  # here


@mistake("ZeroDivisionError")
def failing_helper(a, n):
    def helper(count):
        return 1 // count  # here

    helper(0)


# ---- Run-time values where Python needs a constant


@mistake(r"needs a constant.*annotate it as `n: coopmat.Const\[int\]`")
def run_time_size(a, n):
    cm.shared((n * 2, 4), cm.float32)  # here


@mistake(r"comes from `a.shape\[1\]`.*coopmat.Const")
def size_of_an_argument(a, n):
    cm.shared(a.shape[1], cm.float32)  # here


@mistake("`math.exp` needs a constant.*Use `coopmat.exp`")
def pythons_math(a, n):
    math.exp(a[0, 0])  # here


@mistake(r"`math.sqrt` needs a constant.*Use `coopmat.sqrt`.*`n: coopmat.Const\[int\]`")
def pythons_math_on_an_argument(a, n):
    math.sqrt(n)  # here


@mistake("`numpy.maximum` needs a constant.*Use `coopmat.maximum`")
def numpys_math(a, n):
    np.maximum(0, a[0, 0])  # here


@mistake(r"`numpy.clip` needs a constant.*min\(max")
def numpys_clip(a, n):
    np.clip(a[0, 0], 0, 1)  # here


@mistake("`sorted`")
def sorting(a, n):
    sorted([n, 2])  # here


@mistake("`size` cannot branch on it, since Python calls it for you")
def branching_property(a, n):
    class Box:
        @property
        def size(self):
            return n if n > 0 else 0  # here

    return Box().size


@mistake("A generator cannot branch")
def branching_generator(a, n):
    def positives():
        if n > 0:  # here
            yield n

    list(positives())


@mistake("only a `for` statement can take it.*`enumerate`")
def enumerating_a_run_time_range(a, n):
    for _ in enumerate(range(n)):  # here
        pass


@mistake("needs a constant")
def run_time_unroll(a, n):
    for _ in cm.unroll(n):  # here
        pass


@mistake("needs a constant.*variable of a `range` loop.*coopmat.unroll")
def run_time_list_index(a, n):
    for i in range(2):
        a[i, 0] = [1, 2][i]  # here


@mistake("needs a constant")
def run_time_key(a, n):
    return {1: 2}[n]  # here


@mistake("needs a constant")
def python_cast(a, n):
    float(n)  # here


@mistake("`round` needs a constant.*Use `coopmat.rint`")
def python_rounding(a, n):
    round(a[0, 0])  # here


@mistake("NumPy and other host code cannot take")
def numpy_table(a, n):
    np.arange(4)[n]  # here


@mistake("a comprehension's `if` needs a constant")
def run_time_filter(a, n):
    return [each for each in (1, 2) if each < n]  # here


@mistake("only a `for` statement can take it")
def run_time_comprehension(a, n):
    return [a[i, 0] for i in range(n)]  # here


# ---- Limits. Each would take hours or all memory if it were attempted.


@mistake("shared memory to 262,144 bytes, and sm_90a allows 232,448", cm.UnavailableError)
def too_much_shared_memory(a, n):
    cm.shared((256, 256), cm.float16)
    cm.shared((256, 256), cm.float16)  # here


@mistake("private array holds at most", cm.UnavailableError)
def too_much_private_memory(a, n):
    cm.private(10**12, cm.float32)  # here


@mistake("unrolls at most 4,096")
def long_unroll(a, n):
    for _ in cm.unroll(10**30):  # here
        pass


@mistake("unrolls at most 4,096")
def endless_iterator(a, n):
    for _ in iter(int, 1):  # here
        pass


@mistake("calls itself under run-time control")
def run_time_recursion(a, n):
    def count_down(x):
        return count_down(x - 1) if x > 0 else 0  # here

    count_down(n)


@pytest.mark.parametrize(("function", "message", "kind"), MISTAKES)
def test_a_mistake_is_named_at_its_line(function, message, kind):
    with refused(message, function, kind):
        cm.kernel(function).launch(np.zeros((16, 16), np.float16), 3, grid=2, cluster=2, device="sim:sm_90a")


def long_loops(a, note):
    for i in cm.unroll(4000):  # here
        for _ in cm.unroll(1000):
            a[0] = note(a[i])


def long_comprehension(a, note):
    a[0] = sum([note(a[i]) for i in cm.unroll(4000) for _ in cm.unroll(1000)])  # here


def long_generator(a, note):
    a[0] = sum(note(a[i]) for i in cm.unroll(4000) for _ in cm.unroll(1000))  # here


def long_first_pass(a, note):
    for i in cm.unroll(4000):  # here
        for j in cm.unroll(4000):
            if a[j] > 0:
                a[i] = note(1)


def three_short_loops(a, note):
    for i in cm.unroll(100):  # here
        for j in cm.unroll(100):
            for k in cm.unroll(100):
                a[i] += note(a[j] * a[k])


def long_loop_with_continue(a, note):
    for i in cm.unroll(4000):  # here
        if i == 7:
            continue
        for _ in cm.unroll(100):
            a[i] += note(1)


def long_loop_with_run_time_break(a, note):
    for i in cm.unroll(4000):  # here
        if a[i] > 0:
            break
        for _ in cm.unroll(100):
            a[i] += note(1)


@pytest.mark.parametrize(
    "function",
    [
        long_loops, long_comprehension, long_generator, long_first_pass, three_short_loops, long_loop_with_continue,
        long_loop_with_run_time_break,
    ],
)  # fmt: skip
def test_a_kernel_that_unrolls_too_far_is_refused_long_before_it_gets_there(function):
    """Tracing takes about 50 µs for each operation, so their count stands for the time."""

    def note(value):
        note.operations = builder().count
        return value

    with refused("unrolls to more than 200,000 operations", function):
        cm.kernel(function).launch(np.zeros(1), note, grid=1, device="cpu")
    assert 0 < note.operations < 10_000


def test_a_loop_that_may_stop_at_compile_time_is_refused_only_at_the_limit(monkeypatch):
    def function(a, stop: cm.Const[int]):
        for i in cm.unroll(4000):
            if i == stop:
                break
            a[0] = i  # here

    monkeypatch.setattr("coopmat.ir.builder.MAX_OPERATIONS", 1000)
    monkeypatch.setattr("coopmat.lang.trace.limits._PACE_OPERATIONS", 10)
    cm.kernel(function).launch(last := np.zeros(1), 100, grid=1, device="cpu")
    assert last[0] == 99
    with refused("unrolls to more than 1,000 operations", function):
        cm.kernel(function).launch(np.zeros(1), -1, grid=1, device="cpu")


def test_a_costly_first_pass_is_not_taken_for_the_pace(monkeypatch):
    def function(a):
        for i in cm.unroll(40):
            for _ in cm.unroll(1 if i else 100):
                a[0] += 1

    monkeypatch.setattr("coopmat.ir.builder.MAX_OPERATIONS", 2000)
    monkeypatch.setattr("coopmat.lang.trace.limits._PACE_OPERATIONS", 10)
    cm.kernel(function).launch(total := np.zeros(1), grid=1, workgroup=1, device="sim:sm_90a")
    assert total[0] == 139


def test_nested_loops_that_emit_nothing_are_refused_too(monkeypatch):
    def function():
        for _ in cm.unroll(4000):
            for _ in cm.unroll(4000):  # here
                pass

    monkeypatch.setattr("coopmat.lang.trace.limits.MAX_PASSES_IN_ALL", 10000)
    with refused("unroll more than 10,000 times in all", function):
        cm.kernel(function).launch(grid=1, device="cpu")


def test_recursion_is_limited_for_each_outermost_call(monkeypatch):
    def function(a, depth: cm.Const[int]):
        def leaves(depth):  # here
            return leaves(depth - 1) + leaves(depth - 1) if depth else 1

        a[0] = leaves(depth) + leaves(depth)

    monkeypatch.setattr("coopmat.lang.trace.limits.MAX_RECURSIVE_CALLS", 14)
    cm.kernel(function).launch(total := np.zeros(1), 3, grid=1, device="cpu")
    assert total[0] == 16
    with refused("leads to more than 14 others", function):
        cm.kernel(function).launch(total, 40, grid=1, device="cpu")


def test_a_negative_run_time_bound_does_not_count_from_the_end():
    def function(a, stop):
        a[0] = a[:stop].shape[0]  # here

    with refused("outside|bounds", function, cm.SimulationError):
        cm.kernel(function).launch(np.zeros(4), -1, grid=1, workgroup=1, device="sim:sm_90a")


def test_the_language_is_refused_outside_a_kernel():
    with pytest.raises(cm.CompileError, match="only be used inside"):
        cm.local_id(0)


def test_a_kernel_returns_nothing():
    with pytest.raises(cm.CompileError, match="returns nothing"):
        cm.kernel(lambda: 1).launch(grid=1, device="cpu")


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (np.tanh, "Use `coopmat.tanh`"),
        (math.erf, "Use `coopmat.erf`"),
        (lambda: 0, "takes 0"),
        (lambda y: (y, y), "one number"),
    ],
)
def test_a_mistaken_epilogue_is_named_at_the_call(epilogue, message):
    def call():
        cm.matmul(np.ones((1, 1)), np.ones((1, 1)), epilogue=epilogue, strategy="naive", device="sim:sm_80")  # here

    with refused(message, call):
        call()


CELL = """
import numpy as np, coopmat as cm
def helper(x):
    return x + [1][2]
@cm.kernel
def fill(out):
    if out[0] > 0:
        out[0] = helper(out[1])
fill.launch(np.zeros(2), grid=1, device="sim:sm_80")
"""


def test_ipython_shows_only_the_users_frames(tmp_path):
    pytest.importorskip("IPython")
    program = f"from IPython import InteractiveShell; InteractiveShell.instance(ipython_dir={str(tmp_path)!r})"
    shown = subprocess.run(
        [sys.executable, "-c", f"{program}.run_cell({CELL!r})"], capture_output=True, text=True
    ).stdout
    frames = [line.rpartition(" ")[2] for line in shown.splitlines() if line.startswith("  File")]
    assert frames == ["<module>", "fill", "helper"] and "IndexError" in shown and len(shown.splitlines()) < 12
