"""Copies of the arrays that a kernel writes, so that it can be tried without changing them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.quant.tensor import Matrix, planes_of, with_planes
from coopmat.runtime import Device, Memory, Tensor


class _Region(NamedTuple):
    """Bytes `start` to `stop` of a memory that has no address, or else of all addresses, and the tensors within."""

    memory: Memory | None
    start: int
    stop: int
    tensors: list[Tensor]


def _regions(tensors: Sequence[Tensor]) -> list[_Region]:
    """Tensors that overlap share one."""
    lone = [
        _Region(
            None if (base := each.memory.address) else each.memory, base + each.span[0], base + each.span[1], [each]
        )
        for each in tensors
        if each.size
    ]
    merged: list[_Region] = []
    for region in sorted(lone, key=lambda each: (id(each.memory), each.start)):
        if merged and merged[-1].memory is region.memory and region.start < merged[-1].stop:
            last = merged.pop()
            region = last._replace(stop=max(last.stop, region.stop), tensors=last.tensors + region.tensors)
        merged.append(region)
    return [each._replace(start=each.start // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT) for each in merged]


class Scratch:
    """Copies keep their strides and alignment, and overlap where the originals do.

    `written` and `read` number the `arrays`. What is written and never read starts as ones in every bit, so that an
    element which a kernel misses does not pass for a result.
    """

    def __init__(
        self, arrays: Sequence[Matrix], written: Collection[int], read: Collection[int], device: Device, stream: int
    ) -> None:
        self._arrays, self._device, self._stream = arrays, device, stream
        outputs, inputs = (
            {id(each) for at in numbers for each in planes_of(arrays[at])} for numbers in (written, read)
        )
        regions = _regions([plane for each in arrays for plane in planes_of(each)])
        regions = [each for each in regions if not outputs.isdisjoint(map(id, each.tensors))]
        self._contents = [(each, self._save(each, not inputs.isdisjoint(map(id, each.tensors)))) for each in regions]
        self.nbytes = sum(each.stop - each.start for each in regions)
        # Whether a second launch on the same copies does just what the first did.
        self.is_reusable = all(inputs.isdisjoint(map(id, each.tensors)) for each in regions)

    def _save(self, region: _Region, is_read: bool) -> Any:
        memory, start, stop, _ = region
        if not is_read:
            return np.full(stop - start, 0xFF, np.uint8)
        self._device.synchronize()
        if memory is None:
            memory, start, stop = Memory(self._device._home, start, stop - start), 0, stop - start
        return self._device._download(memory, start, stop, self._stream)

    def fresh(self) -> list[Matrix]:
        """The arrays, with new copies in place of those that need one."""
        moved: dict[int, Tensor] = {}
        for region, data in self._contents:
            memory = self._device._reserve(data.size, self._stream)
            self._device._upload(memory, data, self._stream)
            for each in region.tensors:
                moved[id(each)] = each._replace(
                    memory=memory, offset=(each.address - region.start) // each.dtype.itemsize
                )
        return [with_planes(each, lambda plane: moved.get(id(plane), plane)) for each in self._arrays]
