"""Sizes the strategies that run on a core with caches and vector registers."""

from __future__ import annotations

from dataclasses import replace

from coopmat.dtypes import float32
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.lang import cdiv
from coopmat.lang.conversions import working_type
from coopmat.library.gemm.algorithm import Algorithm
from coopmat.library.gemm.packed import packed
from coopmat.library.gemm.planning.costs import splits_with_room
from coopmat.library.gemm.planning.request import Design, Request
from coopmat.library.gemm.streamed import streamed, streamed_integers
from coopmat.tiles.cores import codes
from coopmat.tiles.cores.microkernel import MicroKernel, micro_kernel
from coopmat.tiles.slabs import DEPTH, OUTER

# Of a tile of integer dot products, against one of multiply-adds.
_INTEGER_COST = 0.125


def _code_products(request: Request) -> codes.CodeProducts | None:
    a, b = request.a, request.b
    if request.precision.sum is not float32 or not a.axis == b.axis == DEPTH:
        return None
    return codes.code_products(request.target, a.dtype, a.encoding, b.encoding)


def _integer_kernel(request: Request) -> MicroKernel | None:
    """For a product of codes that need not be decoded."""
    sources = request.a, request.b
    by_rows = all(
        codes.are_signed_bytes(each.dtype, each.encoding) and each.axis is not None and not each.depth_extent
        for each in sources
    )
    if by_rows and any(each.quantized for each in sources) and request.precision.sum is float32:
        return codes.row_scaled_kernel(request.target)
    products = _code_products(request)
    return codes.block_scaled_kernel(request.target, products) if products else None


def design(request: Request) -> Design:
    strategy, target, dtype, (batch, m, n, k) = request.strategy, request.target, request.precision.sum, request.sizes
    if not target.serial:
        raise UnavailableError(f"{target.name} is not a CPU")
    if dtype is not working_type(dtype):
        raise InvalidConfigError(f"it sums in 32 bits or more, not in {dtype}")
    algorithm: Algorithm
    # K is split only when the result is too small to share among the threads.
    if strategy.loop == "packed":
        integers = _integer_kernel(request)
        algorithm = packed(target, integers or micro_kernel(target, request.a.dtype, request.b.dtype, dtype))
        shares, least_depth = batch * cdiv(m * n, 128 * 128), 2048
        cost = (
            cdiv(m, algorithm.kernel.tile_rows)
            * cdiv(n, algorithm.kernel.tile_columns)
            * (_INTEGER_COST if integers else 1)
            * (1 if request.out.axis != OUTER else 1.5)
        )
    else:
        products, least_depth, cost = _code_products(request), 256, m
        algorithm = streamed_integers(target, m, products) if products else streamed(target, dtype, m, n, request.b)
        shares = batch * cdiv(n, 4096 if request.b.axis == OUTER else 32)
    most = min(target.processors // max(1, shares), k // least_depth, splits_with_room(request))
    splits = strategy.splits or max(1, most)
    return Design(algorithm, replace(strategy, splits=splits), request.a, request.b, cost)
