"""Decides where a call runs, and brings its arrays there and back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from coopmat import runtime
from coopmat.api.array import BaseArray
from coopmat.api.frameworks import NUMPY, Framework, framework_of
from coopmat.errors import OperandValueError
from coopmat.quant.tensor import planes_of, with_planes
from coopmat.runtime import Device, Tensor, transfer
from coopmat.runtime.registry import chosen_by_environment


def stream_for(frameworks: Iterable[Framework], tensors: Iterable[Tensor], device: Device) -> int:
    """The stream of the first framework that has one, among those whose arrays are on the device."""
    for framework, tensor in zip(frameworks, tensors, strict=True):
        if tensor.memory.device is not None and (stream := framework.stream(device)):
            return stream
    return device._stream


class Placement:
    """Work happens where the data lives. Only host arrays travel, and only when told to."""

    def __init__(self, arrays: Sequence[Any], device: str | Device | None) -> None:
        frameworks = [framework_of(array) or NUMPY for array in arrays]
        self.tensors = [framework.adopt(array) for framework, array in zip(frameworks, arrays, strict=True)]
        homes = dict.fromkeys(tensor.memory.device for tensor in self.tensors if tensor.memory.device)
        if device is None:
            ours = (array.device for array in arrays if isinstance(array, BaseArray))
            device = next(iter(homes), None) or next(ours, None) or chosen_by_environment() or "cpu"
        self.device = runtime.device(device)
        if strangers := [home for home in homes if home is not self.device]:
            raise OperandValueError(
                f"an operand is on {strangers[0]}, but the work is on {self.device}; move it with `coopmat.asarray`"
            )
        self.stream = stream_for(frameworks, self.tensors, self.device)
        self._owners = list(zip(frameworks, arrays, strict=True))
        self._originals: dict[int, Any] = {}

    def bring(self, count: int | None = None) -> list[Any]:
        """The first `count` tensors, or all, on the device."""
        self.tensors = self.tensors[:count]
        if self.device._home is not None:
            self._originals = {number: each for number, each in enumerate(self.tensors) if each.memory.device is None}
            planes = [plane for each in self._originals.values() for plane in planes_of(each)]
            copies = iter(transfer.upload(planes, self.device, self.stream))
            for number, original in self._originals.items():
                self.tensors[number] = with_planes(original, lambda _: next(copies))
        return self.tensors

    def send_back(self, written: Iterable[int]) -> None:
        for number in written:
            framework, array = self._owners[number]
            framework.note_write(array)
            if number in self._originals:
                transfer.download(self.tensors[number], self._originals[number], self.stream)
