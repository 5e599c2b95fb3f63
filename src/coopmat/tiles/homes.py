"""Tiles that a product updates in place: in wgmma's accumulators, or in a CPU's arrays.

A tile is immutable all the same. If one is used after its home was taken over, it is copied out where it was made.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass

from coopmat.dtypes import DType
from coopmat.lang.trace.anchors import Anchor
from coopmat.lang.transfers import Registers
from coopmat.targets import LaneLayout
from coopmat.tiles.layouts import Part, Shape
from coopmat.tiles.nodes import Form, Keeper, Node


class Home(Keeper):
    def __init__(self, shape: Shape, dtype: DType, form: Form, layout: LaneLayout | None) -> None:
        self.shape, self.dtype, self.form, self.layout = shape, dtype, form, layout
        # The tile whose elements it holds now.
        self.owner: Resident | None = None

    def read(self) -> Resident:
        """The tile of what it holds at this point."""
        self.owner = Resident(self.shape, self.dtype, self, Anchor())
        return self.owner

    def write(self, node: Node) -> None:
        if node is not self.owner:
            self.replace(node)

    @abstractmethod
    def replace(self, node: Node) -> None: ...

    @abstractmethod
    def contents(self, resident: Resident) -> Node:
        """For use at once."""

    @abstractmethod
    def copy(self) -> Node:
        """What it holds, safe from later changes."""


@dataclass(frozen=True, eq=False)
class Resident(Node):
    home: Home
    made: Anchor

    @property
    def layout(self) -> LaneLayout | None:
        return self.home.layout

    @property
    def form(self) -> Form:
        return self.home.form

    @property
    def can_be_updated(self) -> bool:
        """In a loop that it was made outside of, the next turn would want it again."""
        return self.home.owner is self and self.made.is_in_this_loop

    @functools.cached_property
    def rescued(self) -> Node:
        with self.made.resumed():
            return self.home.copy()

    def contents(self) -> Node:
        return self.home.contents(self) if self.home.owner is self else self.rescued

    def evaluate(self, part: Part) -> Registers:
        return self.contents().evaluate(part)

    def _lasting(self) -> Node:
        return self.contents() if self.layout else self.rescued

    def transposed(self) -> Node:
        return self._lasting().transposed()

    def window(self, corner: Shape, shape: Shape) -> Node | None:
        return self._lasting().window(corner, shape)
