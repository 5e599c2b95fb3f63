"""Regions of constant shape, where the thread-level language meets tiles."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from coopmat.dtypes import DType
from coopmat.errors import CompileError
from coopmat.lang.context import current
from coopmat.lang.trace.anchors import Anchor
from coopmat.lang.trace.state import STATIC
from coopmat.lang.values import Index, Scalar, Traced, simplify

if TYPE_CHECKING:
    from coopmat.lang.views import View


class NeedsTeam(BaseException):
    """Abandons a trace on meeting its first tile, so that it can begin again with threads to hold it.

    It is no `Exception`, because a kernel's own `except` must not catch it.
    """


class Team(Protocol):
    """What blocks ask of the tile layer."""

    def read(self, block: Block, fill: Scalar) -> Any: ...

    def write(self, block: Block, tile: Any, *, adds: bool = False) -> None: ...

    def dot(self, a: Any, b: Any) -> Any: ...


def team() -> Team:
    if (found := current().team) is None:
        raise NeedsTeam
    return found


def as_sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(operator.index(simplify(size)) for size in (shape if isinstance(shape, Sequence) else [shape]))
    if min(sizes, default=0) < 1:
        raise CompileError(f"a block's or a tile's sizes must be positive, not {sizes}")
    return sizes


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    if len(sizes := as_sizes(shape)) > 2:
        raise CompileError(f"a block or a tile has one or two axes, not {len(sizes)}")
    return sizes


@dataclass(frozen=True, eq=False, repr=False)
class Block(Traced):
    """A region of a view, from `view.block`. It reads nothing until it is read, staged or multiplied."""

    _view: View
    _corner: tuple[Index, ...]
    shape: tuple[int, ...] = field(metadata=STATIC)
    # Where it was named. A loop that multiplies it on every turn loads it there, once.
    _anchor: Anchor | None = field(default=None, compare=False)

    @staticmethod
    def _of(view: View, corner: tuple[Index, ...], shape: int | Sequence[int]) -> Block:
        if len(sizes := as_shape(shape)) != view.ndim:
            raise CompileError(f"a block of {view!r} has {view.ndim} sizes, not {sizes}")
        return Block(view, corner, sizes, Anchor())

    def __repr__(self) -> str:
        return f"<{'×'.join(map(str, self.shape))} {self.dtype} block>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def mT(self) -> Block:
        return replace(self, _view=self._view.mT, _corner=self._corner[::-1], shape=self.shape[::-1])

    def read(self, fill: Scalar = 0) -> Any:
        """Its elements as a tile, with `fill` past the view's edges."""
        return team().read(self, fill)

    def write(self, tile: Any) -> None:
        """Stores a tile or a number, broadcast and converted. What lies past the view's edges is dropped."""
        team().write(self, tile)

    def __matmul__(self, other: Any) -> Any:
        return team().dot(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return team().dot(other, self)
