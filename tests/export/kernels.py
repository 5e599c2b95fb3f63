"""What the export tests share."""

import numpy as np
from conformance.harness import check, given, output, product, product_tolerance, random

import coopmat as cm

AMD = ("gfx90a", "gfx942", "gfx1100", "gfx1201")


@cm.kernel
def gemm(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig):
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    acc = mma.acc.fill(3)
    for k in range(0, a.shape[1], mma.k):
        acc = cm.mul_add(mma.a.load(a, row, k), mma.b.load(b, k, column), acc)
    acc.store(out, row, column)


def check_gemm(device, mma, layouts=("rows", "columns", "rows")):
    """A product with whole tiles and ragged ones on every axis. Returns the arguments that it was launched with."""
    m, n, k = mma.m + 3, 2 * mma.n + 5, mma.k + 7
    a, b = random(mma.a_dtype, (m, k), 1), random(mma.b_dtype, (k, n), 2)
    c = np.full((m, n), 3, mma.acc_dtype.numpy)
    out = output(device, (m, n), mma.acc_dtype, layouts[2])
    arguments = given(device, a, layouts[0]), given(device, b, layouts[1]), out.array, mma
    gemm.launch(*arguments, grid=(2, 3), device=device)
    check(out.result(), product(a, b, c), mma, product_tolerance(mma, a, b, c))
    return arguments
