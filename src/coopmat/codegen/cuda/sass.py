"""Reads a cubin's machine code, as far as finding its loops and its uses of local memory.

NVIDIA documents no encoding. These few fields are the same from Turing on, and a test holds them to nvdisasm.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from typing import NamedTuple

_INSTRUCTION_BYTES = 16
_BRANCH, _EXIT, _LOAD_LOCAL, _STORE_LOCAL = 0x947, 0x94D, 0x983, 0x387
# A branch on a uniform predicate.
_UNIFORM_BRANCH = 0x547
# The number of the predicate that always holds.
_ALWAYS = 7
# A loop of up to this many instructions only waits for an mbarrier, and does not make the one around it an outer loop.
_LONGEST_WAIT = 8


class Instruction(NamedTuple):
    is_local_access: bool
    # The number of the instruction that it may branch to.
    target: int | None
    falls_through: bool


def instructions(cubin: bytes, entry_point: str, version: int) -> list[Instruction]:
    text, found = _section(cubin, f".text.{entry_point}"), []
    for number, start in enumerate(range(0, len(text), _INSTRUCTION_BYTES)):
        bits = int.from_bytes(text[start : start + _INSTRUCTION_BYTES], "little")
        opcode, target = bits & 0xFFF, None
        # A branch or an exit has a guard, a second predicate, and a mode in which only a divergent warp takes it.
        certain = bits >> 12 & 15 == bits >> 87 & 15 == _ALWAYS and not bits >> 32 & 3
        if opcode in (_BRANCH, _UNIFORM_BRANCH):
            words = (bits >> 34 & (1 << 47) - 1) - (bits >> 34 & 1 << 47)
            words = words << 8 | bits >> 16 & 0xFF if version >= 90 else words
            target = number + 1 + 4 * words // _INSTRUCTION_BYTES
        ends = certain and opcode in (_BRANCH, _EXIT)
        found.append(Instruction(opcode in (_LOAD_LOCAL, _STORE_LOCAL), target, not ends))
    return found


def local_accesses_in_inner_loops(code: list[Instruction]) -> int:
    """The most that any one of its innermost loops makes."""
    loops = [each for each in _loops(code) if len(each) > _LONGEST_WAIT]
    innermost = (loop for loop in loops if not any(other < loop for other in loops))
    return max((sum(code[number].is_local_access for number in loop) for loop in innermost), default=0)


def _loops(code: list[Instruction]) -> list[set[int]]:
    """The instructions of each natural loop. A branch backwards is not enough, since rare paths are put at the end."""

    def successors(number: int) -> list[int]:
        both = code[number].target, number + 1 if code[number].falls_through else None
        return [each for each in both if each is not None and 0 <= each < len(code)]

    # A depth-first search, in which an edge to an instruction on the present path closes a loop.
    predecessors, tails = defaultdict(list), defaultdict(list)
    path, seen = {0: iter(successors(0))}, {0}
    while path:
        number = next(reversed(path))
        if (following := next(path[number], None)) is None:
            path.popitem()
            continue
        predecessors[following].append(number)
        if following in path:
            tails[following].append(number)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(successors(following))
    loops = []
    for head, pending in tails.items():
        loops.append(body := {head})
        while pending:
            if (number := pending.pop()) not in body:
                body.add(number)
                pending += predecessors[number]
    return loops


def _section(elf: bytes, name: str) -> bytes:
    (table,), (size, count, names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HHH", elf, 0x3A)
    # Of each section: where its name is, where it starts, and its size.
    headers = [struct.unpack_from("<I20xQQ", elf, table + number * size) for number in range(count)]
    wanted, strings = name.encode() + b"\0", headers[names][1]
    return next(elf[start : start + length] for at, start, length in headers if elf.startswith(wanted, strings + at))
