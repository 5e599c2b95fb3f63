"""The kernel language. Everything in `__all__` is also `coopmat.<name>`."""

from coopmat.lang.atomics import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
)
from coopmat.lang.dots import packed_dot, tile_product
from coopmat.lang.fragments import Fragment, FragmentType
from coopmat.lang.functions import (
    bitcast,
    cdiv,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    gelu,
    leading_zeros,
    log,
    log2,
    maximum,
    minimum,
    popcount,
    relu,
    rint,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    trunc,
    where,
)
from coopmat.lang.pipelines import (
    Mbarrier,
    await_previous_launch,
    cluster_store,
    copy_async,
    copy_commit,
    copy_wait,
    mbarriers,
    prefetch,
    reallocate_registers,
    release_next_launch,
)
from coopmat.lang.products import Accumulator, mul_add, wgmma_commit, wgmma_fence, wgmma_wait
from coopmat.lang.random import random_bits
from coopmat.lang.subgroups import (
    subgroup_ballot,
    subgroup_broadcast,
    subgroup_max,
    subgroup_min,
    subgroup_shuffle,
    subgroup_shuffle_xor,
    subgroup_sum,
)
from coopmat.lang.tma import proxy_fence, tma_commit, tma_load, tma_store, tma_wait
from coopmat.lang.trace.control import loop, unroll, when
from coopmat.lang.transfers import ldmatrix, stmatrix
from coopmat.lang.values import Value, vector
from coopmat.lang.values import cast_to as cast
from coopmat.lang.views import View
from coopmat.lang.workgroup import (
    barrier,
    cluster_rank,
    current_target,
    global_id,
    grid_size,
    lane_id,
    local_id,
    named_barrier,
    private,
    shared,
    subgroup_id,
    subgroup_size,
    workgroup_id,
    workgroup_size,
)

__all__ = [
    "Accumulator", "Fragment", "FragmentType", "Mbarrier", "Value", "View", "atomic_add", "atomic_and",
    "atomic_compare_exchange", "atomic_exchange", "atomic_max", "atomic_min", "atomic_or", "atomic_xor",
    "await_previous_launch", "barrier", "bitcast", "cast", "cdiv", "ceil", "cluster_rank", "cluster_store",
    "copy_async", "copy_commit", "copy_wait", "cos", "current_target", "erf", "exp", "exp2", "floor", "fma", "gelu",
    "global_id", "grid_size", "lane_id", "ldmatrix", "leading_zeros", "local_id", "log", "log2", "loop", "maximum",
    "mbarriers", "minimum", "mul_add", "named_barrier", "packed_dot", "popcount", "prefetch", "private",
    "proxy_fence", "random_bits", "reallocate_registers", "release_next_launch", "relu", "rint", "rsqrt", "shared",
    "sigmoid", "silu", "sin", "sqrt", "stmatrix", "subgroup_ballot", "subgroup_broadcast", "subgroup_id",
    "subgroup_max", "subgroup_min", "subgroup_shuffle", "subgroup_shuffle_xor", "subgroup_size", "subgroup_sum", "tanh",
    "tile_product", "tma_commit", "tma_load", "tma_store", "tma_wait", "trunc", "unroll", "vector", "wgmma_commit",
    "wgmma_fence", "wgmma_wait", "when", "where", "workgroup_id", "workgroup_size",
]  # fmt: skip
