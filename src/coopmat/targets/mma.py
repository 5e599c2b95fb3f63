"""Matrix configurations: the shapes and types that a target multiplies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from coopmat.dtypes import DType, uint8
from coopmat.targets.layouts import Digit, LaneLayout, across, copies, down, spread

if TYPE_CHECKING:
    from coopmat.lang.fragments import FragmentType

Kind = Literal["cmma", "mma", "wgmma"]
Role = Literal["a", "b", "acc"]


class Layouts(NamedTuple):
    a: LaneLayout
    b: LaneLayout
    acc: LaneLayout


@dataclass(frozen=True)
class MmaConfig:
    """One way to compute `acc[m, n] += a[m, k] @ b[k, n]` across a subgroup (four of them, for wgmma).

    Operands of fewer than 8 bits are u8 fragments of codes. Where `k` is 64, a byte holds two neighbours
    along K, the first in its low bits. Otherwise it holds one: six bits at the bottom, or four in the middle.
    """

    kind: Kind
    m: int
    n: int
    k: int
    a_dtype: DType
    b_dtype: DType
    acc_dtype: DType
    scale_dtype: DType | None = None
    scale_block: int | None = None
    saturating: bool = False
    emulated: bool = False
    # None where only the driver knows them.
    _layouts: Layouts | None = field(default=None, repr=False, hash=False)
    # The `mma` instruction that a `cmma` configuration repeats, if it is built from one.
    _instruction: MmaConfig | None = field(default=None, repr=False, hash=False)

    # The language sets this, since targets cannot import it.
    _fragment_type: ClassVar[Callable[[MmaConfig, Role, DType], FragmentType]]

    @property
    def a(self) -> FragmentType:
        return MmaConfig._fragment_type(self, "a", self._dtype_of("a"))

    @property
    def b(self) -> FragmentType:
        return MmaConfig._fragment_type(self, "b", self._dtype_of("b"))

    @property
    def acc(self) -> FragmentType:
        return MmaConfig._fragment_type(self, "acc", self.acc_dtype)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def _packs_pairs(self) -> bool:
        return self.a_dtype.bits == 4 and self.k == 64

    @property
    def _loses_sign(self) -> bool:
        """AMD's drivers offer unsigned sums of signed factors."""
        return self.acc_dtype.kind == "unsigned" and "signed" in (self.a_dtype.kind, self.b_dtype.kind)

    def _shape_of(self, role: Role) -> tuple[int, int]:
        depth = self.k // 2 if self._packs_pairs else self.k
        return {"a": (self.m, depth), "b": (depth, self.n), "acc": (self.m, self.n)}[role]

    def _dtype_of(self, role: Role) -> DType:
        dtype = {"a": self.a_dtype, "b": self.b_dtype, "acc": self.acc_dtype}[role]
        return uint8 if dtype.bits < 8 else dtype

    def _describe_types(self) -> str:
        notes = [
            *([f"{self.scale_dtype} scale per {self.scale_block}"] if self.scale_dtype else []),
            *(["saturating"] if self.saturating else []),
            *(["emulated"] if self.emulated else []),
        ]
        return f"{self.a_dtype} × {self.b_dtype} -> {self.acc_dtype}" + "".join(f", {note}" for note in notes)

    def __str__(self) -> str:
        return f"{self.kind} {self.m}×{self.n}×{self.k} {self._describe_types()}"


def portable(instruction: MmaConfig, m: int, n: int, k: int) -> MmaConfig:
    """A `cmma` configuration that repeats an instruction of known layout.

    Unlike the vendors' opaque fragments, these load from any address and know each element's coordinates.
    """
    assert instruction._layouts is not None
    a, b, acc = instruction._layouts
    along_m, along_n = down(m // instruction.m, instruction.m), across(n // instruction.n, instruction.n)
    steps = k // instruction.k
    layouts = Layouts(
        a.repeated(across(steps, instruction.k), along_m),
        b.repeated(down(steps, instruction.k), along_n),
        acc.repeated(along_n, along_m),
    )
    return replace(instruction, kind="cmma", m=m, n=n, k=k, _layouts=layouts, _instruction=instruction)


@cache
def emulated_layouts(size: int, lanes: int) -> Layouts:
    """Each lane holds a rectangle of the accumulator, and all of A's rows and B's columns that feed it."""
    acc = spread(size, size, lanes)

    def operand(axis: int, depth: Digit) -> LaneLayout:
        lane_digits = tuple(digit if digit.axis == axis else copies(digit.size) for digit in acc.lanes)
        own = tuple(digit for digit in acc.elements if digit.axis == axis)
        return LaneLayout(lane_digits, (depth, *own) if axis == 0 else (*own, depth))

    return Layouts(operand(0, across(size)), operand(1, down(size)), acc)
