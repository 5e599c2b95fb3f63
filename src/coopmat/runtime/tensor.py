"""Strided arrays in some device's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coopmat.dtypes import DType, int32, int64
from coopmat.errors import OperandValueError
from coopmat.ir import ViewType
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.lang.trace.tracing import HEADROOM_BITS
from coopmat.targets import Feature, Target

if TYPE_CHECKING:
    from coopmat.runtime.device import Device

# Elements that 32-bit sizes and offsets can count.
NARROW_LIMIT = 1 << 32 - HEADROOM_BITS


class Memory:
    """An allocation, kept alive by `owner`.

    `address` is a multiple of `BUFFER_ALIGNMENT`. It is 0 on devices that have handles and no addresses.
    """

    def __init__(self, device: Device | None, address: int, nbytes: int, owner: Any = None) -> None:
        # None for the host's memory, which the CPU and every simulator use in place.
        self.device = device
        self.address = address
        self.nbytes = nbytes
        self.owner = owner


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


class Tensor(NamedTuple):
    """`offset` and `strides` count elements. An axis of size 1 may have any stride."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    writable: bool = True

    @staticmethod
    def at(
        device: Device | None,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        owner: Any,
        writable: bool = True,
    ) -> Tensor:
        """Someone else's array, given the address of its first element."""
        if address % (itemsize := dtype.itemsize):
            raise OperandValueError(f"an array of {dtype} must start at a multiple of {itemsize} bytes")
        low, high = _reach(shape, strides)
        base = (address + low * itemsize) // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT
        memory = Memory(device, base, address + high * itemsize - base, owner)
        return Tensor(memory, (address - base) // itemsize, shape, strides, dtype, writable)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return self.memory.address + self.offset * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The bytes of `memory` from its lowest element to the end of its highest."""
        low, high = _reach(self.shape, self.strides)
        return (self.offset + low) * self.dtype.itemsize, (self.offset + high) * self.dtype.itemsize

    def view_type(self, target: Target) -> ViewType:
        """The most that a kernel may assume of it."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1]
        units = [axis for axis in moving if self.strides[axis] == 1]
        units = units or [axis for axis in range(len(self.shape)) if axis not in moving]
        unit = units[-1] if units else None
        others = [self.strides[axis] for axis in moving if axis != unit]
        alignment = math.gcd(BUFFER_ALIGNMENT // self.dtype.itemsize, self.offset, *others)
        wide, long = self._is_wide, self._is_long
        return ViewType(
            self.dtype,
            len(self.shape),
            unit,
            1 if min(others, default=0) < 0 or target.has(Feature.UNALIGNED_VECTORS) else alignment,
            int64 if wide or long else target.index_dtype,
            int64 if long else int32,
        )

    def mismatch(self, type: ViewType) -> str | None:
        """Why a kernel that assumes `type` cannot take it, if it cannot. The element type is not compared."""
        if len(self.shape) != type.rank:
            return f"needs {len(self.shape) - 2} batch axes, not {type.rank - 2}"
        strides = {axis: stride for axis, stride in enumerate(self.strides) if self.shape[axis] > 1 and self.size}
        if type.unit_axis is not None and strides.pop(type.unit_axis, 1) != 1:
            return f"is not contiguous along axis {type.unit_axis - type.rank}"
        if type.alignment > 1 and any(each < 0 or each % type.alignment for each in (self.offset, *strides.values())):
            return f"has an address or stride that is not a multiple of {type.alignment * self.dtype.itemsize} bytes"
        if (self._is_wide and type.index_dtype is int32) or (self._is_long and type.size_dtype is int32):
            return "is too large for 32-bit offsets"
        return None

    @property
    def _is_wide(self) -> bool:
        return self.span[1] // self.dtype.itemsize >= NARROW_LIMIT

    @property
    def _is_long(self) -> bool:
        return max(self.shape, default=0) >= NARROW_LIMIT

    def swapaxes(self, first: int, second: int) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        for items in (shape, strides):
            items[first], items[second] = items[second], items[first]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def with_axes(self, axes: Sequence[int | None]) -> Tensor:
        """With these of its axes, in this order. None is a new one; one that is left out stays at its start."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return self._replace(shape=shape, strides=tuple(0 if axis is None else self.strides[axis] for axis in axes))

    def with_axis(self, position: int) -> Tensor:
        """With a new axis of size 1, inserted as into a list."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(position, 1)
        strides.insert(position, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def broadcast_to(self, shape: tuple[int, ...], name: str = "the array") -> Tensor:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0 or any(own not in (1, size) for own, size in zip(self.shape, shape[added:], strict=True)):
            raise OperandValueError(f"{name} has shape {self.shape}, which does not broadcast to {shape}")
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * added, *kept))

    def stored(self) -> Tensor:
        """With each broadcast axis cut to size 1."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(min(size, 1) if stride == 0 else size for size, stride in pairs))

    def may_overlap(self, other: Tensor) -> bool:
        if self.memory.device is not other.memory.device or not (self.size and other.size):
            return False
        if not self.memory.address and self.memory is not other.memory:
            return False
        (low, high), (other_low, other_high) = self.span, other.span
        distance = other.memory.address - self.memory.address
        return low < other_high + distance and other_low + distance < high

    def is_same_view(self, other: Tensor) -> bool:
        axes = zip(self.shape, self.strides, other.strides, strict=False)
        return (
            self.may_overlap(other)
            and (self.address, self.shape, self.dtype.bits) == (other.address, other.shape, other.dtype.bits)
            and all(size == 1 or own == theirs for size, own, theirs in axes)
        )

    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, size in sorted((abs(stride), size) for stride, size in zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.size > 0
            reach += (size - 1) * stride
        return False


def _reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The offsets of the lowest element and of the one after the highest, from the first."""
    low, high = 0, 1
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high
