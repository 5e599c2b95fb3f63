"""Chooses each array's element type, its *cell*.

WGSL cannot view memory as two types, so one cell must serve every access that the kernel makes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from coopmat.codegen.listing import word_type
from coopmat.dtypes import DType, float16, int32, uint32
from coopmat.errors import TargetLimitError
from coopmat.ir import ops
from coopmat.targets import Target
from coopmat.targets.webgpu import COMPONENT_STORES, F16, WGPU_MATRICES

_WORD_BYTES, _MAX_WIDTH = 4, 4


@dataclass(frozen=True)
class Cell:
    scalar: DType
    width: int = 1
    atomic: bool = False
    # Whether narrow elements share a scalar.
    packed: bool = True

    def __str__(self) -> str:
        if self.atomic:
            return f"atomic<{self.scalar}>"
        return f"vec{self.width}<{self.scalar}>" if self.width > 1 else str(self.scalar)

    def per_scalar(self, dtype: DType) -> int:
        return self.scalar.itemsize // dtype.itemsize if self.packed else 1

    def holds(self, dtype: DType) -> int:
        return self.width * self.per_scalar(dtype)


def choose_cell(accesses: Sequence[ops.Access], target: Target) -> Cell:
    """The widest cell with which no store disturbs its neighbours."""
    dtypes = {access.buffer.dtype for access in accesses}
    scalar = word_type(accesses[0].buffer.dtype) if len(dtypes) == 1 else uint32
    if accesses[0].buffer.space == "private":
        return Cell(scalar, packed=False)
    fragments = [access for access in accesses if ops.moved(access).fragment]
    narrowest_store = min(
        (each.value.type.nbytes for each in accesses if isinstance(each, ops.Store)), default=target.vector_bytes
    )
    # wgpu's matrices move only through arrays of their own scalar.
    typed = bool(fragments) and WGPU_MATRICES in target.extensions
    if dtypes == {float16} and F16 in target.extensions and (typed or narrowest_store < _WORD_BYTES):
        scalar = float16
    if narrowest_store < scalar.itemsize or any(isinstance(each, ops.Atomic) for each in accesses):
        if fragments:
            raise TargetLimitError(
                f"{target.name} cannot move fragments through an array that also has atomics or stores of "
                "less than 4 bytes; use two arrays, or store wider vectors",
                fragments[0].location,
            )
        return Cell(int32 if scalar is int32 else uint32, atomic=True)
    limits = [max(ops.moved(access).nbytes for access in accesses), *map(_alignment, fragments)]
    if COMPONENT_STORES not in target.extensions:
        limits.append(narrowest_store)
    return Cell(scalar, 1 if typed else max(1, min(min(limits) // scalar.itemsize, _MAX_WIDTH)))


def _alignment(access: ops.Access) -> int:
    """Bytes that are sure to divide a fragment's address and pitch."""
    type = ops.moved(access)
    assert type.fragment is not None
    config, role = type.fragment
    return min(config._shape_of(role)) * type.dtype.itemsize
