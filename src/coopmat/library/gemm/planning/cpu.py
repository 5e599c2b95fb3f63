"""Sizes the strategies that run on a core with caches and vector registers."""

from __future__ import annotations

from dataclasses import replace

from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.lang import cdiv
from coopmat.lang.conversions import working_type
from coopmat.library.gemm.algorithm import Algorithm
from coopmat.library.gemm.packed import packed
from coopmat.library.gemm.planning.costs import splits_with_room
from coopmat.library.gemm.planning.request import Design, Request
from coopmat.library.gemm.streamed import streamed
from coopmat.tiles.slabs import OUTER


def design(request: Request) -> Design:
    strategy, target, dtype, (batch, m, n, k) = request.strategy, request.target, request.precision.sum, request.sizes
    if not target.serial:
        raise UnavailableError(f"{target.name} is not a CPU")
    if dtype is not working_type(dtype):
        raise InvalidConfigError(f"it sums in 32 bits or more, not in {dtype}")
    algorithm: Algorithm
    # K is split only when the result is too small to share among the threads.
    if strategy.loop == "packed":
        algorithm = packed(target, request.a.dtype, request.b.dtype, dtype)
        shares, least_depth = batch * cdiv(m * n, 128 * 128), 2048
        cost = (
            cdiv(m, algorithm.kernel.tile_rows)
            * cdiv(n, algorithm.kernel.tile_columns)
            * (1 if request.out.axis != OUTER else 1.5)
        )
    else:
        algorithm, least_depth, cost = streamed(target, dtype, m, n, request.b), 256, m
        shares = batch * cdiv(n, 4096 if request.b.axis == OUTER else 32)
    most = min(target.processors // max(1, shares), k // least_depth, splits_with_room(request))
    splits = strategy.splits or max(1, most)
    return Design(algorithm, replace(strategy, splits=splits), request.a, request.b, cost)
