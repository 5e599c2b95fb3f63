"""Intel's AMX: eight registers of 16×16 words. Four hold sums, and two each hold pieces of A and of B."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from coopmat.dtypes import DType
from coopmat.ir import ops
from coopmat.targets.cpu import TILE_SIDE

_LEFT, _RIGHT, _REGISTERS = 4, 6, 8
_WORD_BYTES = 4
# The palette, each register's bytes in a row, and each one's rows.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[TILE_SIDE * _WORD_BYTES] * _REGISTERS, *[TILE_SIDE] * _REGISTERS)

START = "call void @llvm.x86.ldtilecfg(ptr @tiles)"
# Otherwise the system would go on saving their 8 KiB with the thread.
STOP = "call void @llvm.x86.tilerelease()"
DECLARATIONS = (
    f"@tiles = private constant [64 x i8] [{', '.join(f'i8 {byte}' for byte in _CONFIGURATION)}], align 64",
    "declare void @llvm.x86.ldtilecfg(ptr)",
    "declare void @llvm.x86.tilerelease()",
    "declare void @llvm.x86.tilezero(i8)",
    *(f"declare void @llvm.x86.{name}(i8, ptr, i64)" for name in ("tileloadd64", "tileloaddt164", "tilestored64")),
    *(f"declare void @llvm.x86.tdpb{name}(i8, i8, i8)" for name in ("f16ps", "ssd", "sud", "usd", "uud")),
)


class Transfer(NamedTuple):
    """A load or store of a register, `offset` words past the start of one of a product's three matrices."""

    intrinsic: str
    register: int
    matrix: int
    offset: int
    pitch: int

    def line(self, pointer: str) -> str:
        return (
            f"call void @llvm.x86.{self.intrinsic}(i8 {self.register}, ptr {pointer}, i64 {self.pitch * _WORD_BYTES})"
        )


def _pieces(product: ops.TileProduct) -> Iterator[tuple[int, tuple[int, int]]]:
    return enumerate(itertools.product(range(product.rows // TILE_SIDE), range(product.columns // TILE_SIDE)))


def _instruction(factors: tuple[DType, DType]) -> str:
    signs = "".join("s" if each.is_signed else "u" for each in factors)
    return "tdpbf16ps" if factors[0].is_float else f"tdpb{signs}d"


def clear(product: ops.TileProduct) -> Iterator[str]:
    return (f"call void @llvm.x86.tilezero(i8 {register})" for register, _ in _pieces(product))


def step(product: ops.TileProduct) -> Iterator[str | Transfer]:
    """Sixteen words along K. B is marked as passing through, which keeps A in the first-level cache."""
    _, left_pitch, right_pitch = product.pitches
    for register, (down, across) in _pieces(product):
        if not across:
            yield Transfer("tileloadd64", _LEFT + down, 1, down * TILE_SIDE * left_pitch, left_pitch)
        if not down:
            yield Transfer("tileloaddt164", _RIGHT + across, 2, across * TILE_SIDE, right_pitch)
        registers = f"i8 {register}, i8 {_LEFT + down}, i8 {_RIGHT + across}"
        yield f"call void @llvm.x86.{_instruction(product.factors)}({registers})"


def store(product: ops.TileProduct) -> Iterator[Transfer]:
    pitch = product.pitches[0]
    for register, (down, across) in _pieces(product):
        yield Transfer("tilestored64", register, 0, (down * pitch + across) * TILE_SIDE, pitch)
