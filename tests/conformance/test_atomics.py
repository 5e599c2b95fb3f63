"""Atomics on 16-bit floats, and those that pass data between workgroups."""

import numpy as np
import pytest
from conformance.harness import Surrounded, check, given, output, small, wide

import coopmat as cm


@cm.kernel
def histogram(values: cm.View, bins: cm.View, tickets: cm.View, in_shared: cm.Const[bool]):
    """Bins 0 to 4 get the values and bin 5 a count. Bin 6 may share its word, and is only stored to."""
    thread, row = cm.local_id(0), bins[cm.workgroup_id(0)] if in_shared else bins[0]
    cells = cm.shared(7, bins.dtype) if in_shared else row
    if in_shared:
        cells.store(thread, row.load(thread))
        cm.barrier()
    if thread == 1 and (in_shared or cm.workgroup_id(0) == 0):
        cells[6] = -7
    cm.atomic_add(cells, thread % 5, values[cm.global_id(0)])
    tickets[cm.global_id(0)] = cm.atomic_add(cells, 5, 1)
    if in_shared:
        cm.barrier()
        row.store(thread, cells.load(thread))


@pytest.mark.parametrize(("in_shared", "layout"), [(False, "rows"), (False, "misaligned"), (True, "rows")])
@pytest.mark.parametrize("dtype", [cm.float16, cm.bfloat16], ids=str)
def test_16_bit_adds_lose_no_update_and_leave_their_neighbours(device, dtype, in_shared, layout):
    values, initial = small(dtype, (2, 8, 5)), np.array([[3, -0.0, np.nan, -2, np.inf, 0, 1]] * 2).astype(dtype.numpy)
    bins, tickets = Surrounded(device, initial, layout), output(device, (80,), dtype)
    histogram.launch(given(device, values.ravel()), bins.array, tickets.array, in_shared, grid=2, workgroup=40)
    for row, own in enumerate(wide(values) if in_shared else [wide(values).reshape(-1, 5)]):
        check(wide(bins.result()[row]), np.array([*wide(initial)[row, :5] + own.sum(0), own.size, -7]))
        check(np.sort(wide(tickets.result()).reshape(-1, own.size)[row]), np.arange(own.size, dtype=float))


@cm.kernel
def last_one_adds_up(x: cm.View, partial: cm.View, finished: cm.View, out: cm.View):
    thread, is_last = cm.local_id(0), cm.shared(1, cm.int32)
    partial[cm.workgroup_id(0), thread] = x[cm.workgroup_id(0), thread] * 3
    cm.barrier()
    if thread == 0:
        is_last[0] = cm.atomic_add(finished, 0, 1, order="acq_rel") == cm.grid_size(0) - 1
    cm.barrier()
    if is_last[0]:
        total = 0
        for row in range(cm.grid_size(0)):
            total += partial[row, 63 - thread]
        out[thread] = total
        if thread == 5:
            finished[0] = 0


def test_the_last_workgroup_sees_what_the_others_released(device):
    rows = 5 if device.name.startswith(("sim", "hosted")) else 2000
    partial, finished = cm.zeros((rows, 64), "i32", device=device), cm.zeros(1, "i32", device=device)
    if device.target.language == "wgsl":
        with pytest.raises(cm.UnavailableError, match="only relaxed atomics"):
            last_one_adds_up.launch(partial, partial, finished, finished, grid=1, workgroup=64)
        return
    for seed in range(3):  # what an earlier round left would show
        x, out = small(cm.int32, (rows, 64), seed), np.zeros(64, "i4")
        last_one_adds_up.launch(x, partial, finished, out, grid=rows, workgroup=64, device=device)
        check(out, 3 * x.sum(0, dtype="i4")[::-1])


@cm.kernel
def every_atomic(cells: cm.View, order):
    for array in (cells, cm.shared(8, cells.dtype)):
        cm.atomic_add(array, 0, 1, order=order)
        if cells.dtype.is_integer:
            cm.atomic_compare_exchange(array, 1, 2, 3, order=order)
            for function in (cm.atomic_min, cm.atomic_max, cm.atomic_and, cm.atomic_or, cm.atomic_xor):
                function(array, 2, 5, order=order)
            cm.atomic_exchange(array, 3, 1, order=order)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_nvidias_compiler_takes_every_type_and_order(target):
    @cm.kernel
    def all_of_them(*arrays):
        for number, array in enumerate(arrays):
            every_atomic(array, ("relaxed", "acquire", "release", "acq_rel")[number % 4])

    types = ("i32", "u32", "i64", "u64", "f16", "bf16", "f32")
    source = all_of_them.compile(*(cm.Spec(8, each) for each in types), target=target).source
    assert "atom.acq_rel.gpu.global.min.u64" in source and "atom.relaxed.cta.shared.add.noftz.f16" in source
    assert ("cas.b16" in source) == (target == "sm_75")


def test_an_unknown_order_is_refused():
    with pytest.raises(cm.CompileError, match="'acq_rel', not 'seq_cst'"):
        every_atomic.compile(cm.Spec(8, "i32"), "seq_cst", target="cpu")
