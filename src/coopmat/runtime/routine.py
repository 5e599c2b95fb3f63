"""Launches that are checked once, and then run on any memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from coopmat.dtypes import Number
from coopmat.runtime.device import Argument, Device, Grid, Program
from coopmat.runtime.tensor import Memory, Tensor

_SCRATCH_ALIGNMENT = 512


class Routine:
    """Its sizes, strides and scalars are fixed. Memory is given to each run, in the order in which it was opened."""

    def __init__(self, device: Device) -> None:
        self.device = device
        # Of all its scratch in one block, and the start and size of each piece.
        self.scratch_bytes = 0
        self._scratch: list[tuple[int, int]] = []
        self._opened = 0
        self._steps: list[tuple[Program, Sequence[Argument], list[tuple[list[Number], Grid]]]] = []

    def open(self) -> Memory:
        """Stands for the next of a run's memories."""
        self._opened += 1
        return Memory(None, 0, 0, self._opened - 1)

    def open_scratch(self, nbytes: int) -> Memory:
        """Stands for memory that lasts for one run. All others must have been opened."""
        self._scratch.append((self.scratch_bytes, nbytes))
        self.scratch_bytes += (nbytes // _SCRATCH_ALIGNMENT + 1) * _SCRATCH_ALIGNMENT
        return self.open()

    def add(self, program: Program, arguments: Sequence[Argument], grid: Grid) -> None:
        """Each tensor's memory must be one that was opened here."""
        self._steps.append((program, arguments, program.prepare(arguments, grid)))

    def run(self, memories: Sequence[Memory], stream: int) -> None:
        scratch = [self.device._reserve(nbytes, stream) for _, nbytes in self._scratch]
        for program, arguments, scalars, grid in self._launches([*memories, *scratch]):
            program.dispatch(arguments, scalars, grid, stream)

    def bind(self, memories: Sequence[Memory], scratch: int, stream: int) -> list[Callable[[], object]]:
        """As `Program.bind`. `scratch` is the address of `scratch_bytes`."""
        memories = [*memories, *(Memory(self.device._home, scratch + start, nbytes) for start, nbytes in self._scratch)]
        return [
            program.bind(arguments, scalars, grid, stream)
            for program, arguments, scalars, grid in self._launches(memories)
        ]

    def _launches(self, memories: Sequence[Memory]) -> Iterator[tuple[Program, list[Argument], list[Number], Grid]]:
        for program, opened, pieces in self._steps:
            arguments = [
                Tensor(memories[each[0].owner], *each[1:]) if isinstance(each, Tensor) else each for each in opened
            ]
            for scalars, grid in pieces:
                yield program, arguments, scalars, grid
