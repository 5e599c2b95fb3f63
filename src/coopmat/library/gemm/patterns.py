"""Which thread moves which line of a slab. A line is one access, and a slice one contiguous row or column."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from coopmat.errors import InvalidConfigError
from coopmat.lang.values import Index
from coopmat.library.gemm.stages import DEPTH, Place, Slab


class Crew(NamedTuple):
    """The threads that fill a stage, and this one's number among them."""

    thread: Index
    size: int
    subgroup_size: int


# A line's first element, and whether this thread really has one this turn. The place is in the slab regardless.
Turn = tuple[Place, Any]
Pattern = Callable[[Slab, Crew], Iterator[Turn]]


def _slices(slab: Slab, shape: tuple[int, int]) -> tuple[int, int]:
    """How many slices a rectangle has, and how many lines each."""
    return shape[1 - slab.source_axis], shape[slab.source_axis] // slab.line


def _at(slab: Slab, slice: Index, line: Index) -> Place:
    return (slice, line * slab.line) if slab.source_axis == DEPTH else (line * slab.line, slice)


def _along_slices(slab: Slab, number: Index) -> Place:
    _, lines = _slices(slab, slab.shape)
    return _at(slab, number // lines, number % lines)


def _tile_by_tile(slab: Slab, number: Index) -> Place:
    slices, lines = _slices(slab, slab.tile)
    top, left = slab.tile_corner(number // (slices * lines))
    outer, depth = _at(slab, number // lines % slices, number % lines)
    return top + outer, left + depth


def _in_turn(total: int, thread: Index, size: int) -> Iterator[tuple[Index, Any]]:
    """Thread t takes items t, t + size, and so on."""
    for first in range(0, total, size):
        number = first + thread
        yield (number, True) if first + size <= total else (number % total, number < total)


def _total(slab: Slab) -> int:
    return math.prod(_slices(slab, slab.shape))


def strided(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Threads take lines in turn, along whole slices."""
    for number, real in _in_turn(_total(slab), crew.thread, crew.size):
        yield _along_slices(slab, number), real


def strided_apart(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Like `strided`, but slices that are stored at the same moment are chosen to share no memory bank."""
    slices, lines = _slices(slab, slab.shape)
    for number, real in _in_turn(_total(slab), crew.thread, crew.size):
        slice = number // lines
        if slab.has_half_rows and slices % 8 == 0:
            slice = slice // 8 * 8 + slice % 2 * 4 + slice // 2 % 4
        yield _at(slab, slice, number % lines), real


def cyclic(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Threads take lines in turn, tile by tile."""
    for number, real in _in_turn(_total(slab), crew.thread, crew.size):
        yield _tile_by_tile(slab, number), real


def tilewise(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Each subgroup owns a run of whole tiles, whose lines its lanes take in turn."""
    subgroups, tiles = crew.size // crew.subgroup_size, math.prod(slab.tiles)
    if tiles % subgroups:
        raise InvalidConfigError(f"a tilewise reader needs its {subgroups} subgroups to divide a slab's {tiles} tiles")
    share = _total(slab) // subgroups
    for number, real in _in_turn(share, crew.thread % crew.subgroup_size, crew.subgroup_size):
        yield _tile_by_tile(slab, crew.thread // crew.subgroup_size * share + number), real


def own_rows(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Each subgroup moves the band of rows that it will multiply itself, tile by tile along K."""
    subgroups = crew.size // crew.subgroup_size
    if slab.tiles[0] % subgroups:
        raise InvalidConfigError(f"{subgroups} subgroups cannot each own whole tile rows out of {slab.tiles[0]}")
    return tilewise(slab, crew)


def first_slice(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """All the threads share one slice. Its reader repeats this for the others."""
    _, lines = _slices(slab, slab.shape)
    for line, real in _in_turn(lines, crew.thread, crew.size):
        yield _at(slab, 0, line), real


def tile_slices(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Threads take slices in turn that are one tile wide."""
    _, lines = _slices(slab, slab.tile)
    for number, real in _in_turn(_total(slab) // lines, crew.thread, crew.size):
        for line in range(lines):
            yield _tile_by_tile(slab, number * lines + line), real


def whole_slices(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Threads take whole slices in turn: the fewest and longest runs."""
    slices, lines = _slices(slab, slab.shape)
    for slice, real in _in_turn(slices, crew.thread, crew.size):
        for line in range(lines):
            yield _at(slab, slice, line), real


def slice_pieces(slab: Slab, crew: Crew) -> Iterator[Turn]:
    """Every thread takes exactly one run: an equal piece of a slice."""
    slices, lines = _slices(slab, slab.shape)
    if crew.size % slices or lines % (crew.size // slices):
        raise InvalidConfigError(f"{crew.size} threads cannot split {slices} slices of {lines} lines into equal pieces")
    pieces = crew.size // slices
    for line in range(lines // pieces):
        yield _at(slab, crew.thread // pieces, crew.thread % pieces * (lines // pieces) + line), True
