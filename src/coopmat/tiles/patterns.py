"""Which thread moves which line of a slab. A line is one access, and a slice one contiguous row or column."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from coopmat.errors import InvalidConfigError
from coopmat.lang.values import Index
from coopmat.tiles.layouts import Place
from coopmat.tiles.slabs import DEPTH, Slab


class Crew(NamedTuple):
    """The threads that fill a stage, and this one's number among them."""

    thread: Index
    size: int
    subgroup_size: int


# A line's first element, and whether this thread really has one. The place is in the slab regardless.
Move = tuple[Place, Any]
Pattern = Callable[[Slab, Crew], Iterator[Move]]


def _slices(slab: Slab, shape: tuple[int, int]) -> tuple[int, int]:
    """How many slices a rectangle has, and how many lines each."""
    return shape[1 - slab.source_axis], shape[slab.source_axis] // slab.line


def _at(slab: Slab, slice: Index, line: Index) -> Place:
    return (slice, line * slab.line) if slab.source_axis == DEPTH else (line * slab.line, slice)


def along_slices(slab: Slab, number: Index) -> Place:
    _, lines = _slices(slab, slab.shape)
    return _at(slab, number // lines, number % lines)


def _patch_by_patch(slab: Slab, number: Index) -> Place:
    slices, lines = _slices(slab, slab.patch)
    top, left = slab.patch_corner(number // (slices * lines))
    outer, depth = _at(slab, number // lines % slices, number % lines)
    return top + outer, left + depth


def _in_turn(total: int, thread: Index, size: int) -> Iterator[tuple[Index, Any]]:
    """Thread t takes items t, t + size, and so on."""
    for first in range(0, total, size):
        number = first + thread
        yield (number, True) if first + size <= total else (number % total, number < total)


def lines_in(slab: Slab) -> int:
    return math.prod(_slices(slab, slab.shape))


def strided(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Threads take lines in turn, along whole slices."""
    for number, real in _in_turn(lines_in(slab), crew.thread, crew.size):
        yield along_slices(slab, number), real


def strided_apart(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Like `strided`, but slices that are stored at the same moment are chosen to share no memory bank."""
    slices, lines = _slices(slab, slab.shape)
    for number, real in _in_turn(lines_in(slab), crew.thread, crew.size):
        slice = number // lines
        if slab.has_half_rows and slices % 8 == 0:
            slice = slice // 8 * 8 + slice % 2 * 4 + slice // 2 % 4
        yield _at(slab, slice, number % lines), real


def cyclic(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Threads take lines in turn, patch by patch."""
    for number, real in _in_turn(lines_in(slab), crew.thread, crew.size):
        yield _patch_by_patch(slab, number), real


def tilewise(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Each subgroup owns a run of whole patches, whose lines its lanes take in turn."""
    subgroups, patches = crew.size // crew.subgroup_size, math.prod(slab.patches)
    if patches % subgroups:
        raise InvalidConfigError(
            f"a tilewise reader needs its {subgroups} subgroups to divide a slab's {patches} tiles"
        )
    share = lines_in(slab) // subgroups
    for number, real in _in_turn(share, crew.thread % crew.subgroup_size, crew.subgroup_size):
        yield _patch_by_patch(slab, crew.thread // crew.subgroup_size * share + number), real


def own_rows(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Each subgroup moves the band of rows that it will multiply itself, patch by patch along K."""
    subgroups = crew.size // crew.subgroup_size
    if slab.patches[0] % subgroups:
        raise InvalidConfigError(f"{subgroups} subgroups cannot each own whole tile rows out of {slab.patches[0]}")
    return tilewise(slab, crew)


def first_slice(slab: Slab, crew: Crew) -> Iterator[Move]:
    """All the threads share one slice. Its reader repeats this for the others."""
    _, lines = _slices(slab, slab.shape)
    for line, real in _in_turn(lines, crew.thread, crew.size):
        yield _at(slab, 0, line), real


def tile_slices(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Threads take slices in turn that are one patch wide."""
    _, lines = _slices(slab, slab.patch)
    for number, real in _in_turn(lines_in(slab) // lines, crew.thread, crew.size):
        for line in range(lines):
            yield _patch_by_patch(slab, number * lines + line), real


def whole_slices(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Threads take whole slices in turn: the fewest and longest runs."""
    slices, lines = _slices(slab, slab.shape)
    for slice, real in _in_turn(slices, crew.thread, crew.size):
        for line in range(lines):
            yield _at(slab, slice, line), real


def slice_pieces(slab: Slab, crew: Crew) -> Iterator[Move]:
    """Every thread takes exactly one run: an equal piece of a slice."""
    slices, lines = _slices(slab, slab.shape)
    if crew.size % slices or lines % (crew.size // slices):
        raise InvalidConfigError(f"{crew.size} threads cannot split {slices} slices of {lines} lines into equal pieces")
    pieces = crew.size // slices
    for line in range(lines // pieces):
        yield _at(slab, crew.thread // pieces, crew.thread % pieces * (lines // pieces) + line), True
