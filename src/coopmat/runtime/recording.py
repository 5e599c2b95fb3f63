"""Notes launches in place of running them, so that a device can later run them all at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from coopmat.dtypes import Number
from coopmat.errors import DeviceError
from coopmat.runtime.program import Argument, Grid, Program
from coopmat.runtime.tensor import Memory

if TYPE_CHECKING:
    from coopmat.runtime.device import Device

T = TypeVar("T")


class Step(NamedTuple):
    """What `Program.dispatch` takes. It keeps the code and the memory alive."""

    program: Program
    arguments: Sequence[Argument]
    scalars: Sequence[Number]
    grid: Grid


class Tape:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.steps: list[Step] = []
        self._scratch: dict[int, Memory] = {}

    def check(self, device: Device) -> None:
        if device is not self.device:
            raise DeviceError(f"this call would run on {device}, while calls on {self.device} are being recorded")

    def scratch(self, number: int, nbytes: int, stream: int) -> Memory:
        """A call's scratch of that number. Calls run one after another, so they can share it."""
        if number not in self._scratch or self._scratch[number].nbytes < nbytes:
            self._scratch[number] = self.device._reserve(nbytes, stream)
        return self._scratch[number]


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def refuse(action: str) -> None:
    """For what needs the results of earlier launches, or could not be done again."""
    if current.tape is not None:
        raise DeviceError(f"cannot {action} while calls on {current.tape.device} are recorded; do so before or after")


def unrecorded(work: Callable[[], T]) -> T:
    """Does it now. Its result must be the same for every replay."""
    tape = current.tape
    try:
        current.tape = None
        return work()
    finally:
        current.tape = tape
