"""Sums in fragments whose layout only the driver knows.

They stay there for as long as they can. To be read by element, or to be made from elements, several at a time pass
through a scratch tile of their subgroup's, unless the layout has been probed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from coopmat.dtypes import DType
from coopmat.ir import Type
from coopmat.lang import opaque, transfers
from coopmat.lang.context import builder, current
from coopmat.lang.fragments import Fragment
from coopmat.lang.transfers import Registers
from coopmat.lang.values import Index, Value
from coopmat.lang.views import View
from coopmat.lang.workgroup import subgroup_id, subgroup_size
from coopmat.targets import Feature, LaneLayout, MmaConfig
from coopmat.targets.layouts import position
from coopmat.tiles import holding
from coopmat.tiles.dot.unit import Deferred, Sums
from coopmat.tiles.flow import branch
from coopmat.tiles.layouts import Part, by_subgroups, elements_of, is_first_copy
from coopmat.tiles.nodes import Applied, Filled, Node, stretched
from coopmat.tiles.team import team


@dataclass(frozen=True)
class Opaque(Deferred):
    mma: MmaConfig
    # It repeats the layout in which the language spreads one fragment.
    layout: LaneLayout

    @functools.cached_property
    def _one(self) -> LaneLayout:
        return self.mma.acc._layout

    @property
    def _count(self) -> int:
        return self.layout.length // self._one.length

    @property
    def _batch(self) -> int:
        """How many fragments a subgroup's scratch tile holds."""
        if self.mma._probed:  # which need none
            return 1
        room = team().roles.scratch_bytes // (team().threads // subgroup_size())
        most = max(1, room // (self.mma.m * self.mma.n * self.mma.acc_dtype.itemsize))
        return next(each for each in range(min(most, self._count), 0, -1) if self._count % each == 0)

    @property
    def leaves_in(self) -> int:
        return 0 if self.mma._probed else self._batch * self._one.length

    def result_layout(self) -> LaneLayout:
        return self.layout

    def types(self) -> list[Type]:
        return [Type(self.mma.acc_dtype, 1, (self.mma, "acc"))] * self._count

    def holds(self, dtype: DType) -> bool:
        return dtype is self.mma.acc_dtype

    def _scratch(self) -> View:
        return transfers.scratch(self.mma.acc_dtype, (self._batch * self.mma.m, self.mma.n), subgroup_size())

    def _scatter(self, values: Sequence[Value]) -> list[Value]:
        if self.mma._probed:
            return [each for value in values for each in elements_of(opaque.scatter(value, self._one))]
        tile, rows = self._scratch(), range(0, len(values) * self.mma.m, self.mma.m)
        for value, row in zip(values, rows, strict=True):
            Fragment(self.mma.acc, True, (value,)).store(tile, row, 0, checked=False)
        transfers.synchronize(subgroup_size())
        return [each for row in rows for each in elements_of(transfers.read(self._one, tile, (row, 0), checked=False))]

    def spread(self, sums: Sums, part: Part) -> Registers:
        numbers, batch = {offset: number for number, offset in enumerate(self.layout.offsets)}, self._batch

        def element(row: int, column: int) -> Value:
            which, number = divmod(numbers[row, column], batch * self._one.length)
            values = sums.values[which * batch : (which + 1) * batch]
            return builder().once((sums, which), lambda: self._scatter(values))[number]

        top, left = part.offset
        return transfers.group(part.layout, [element(top + row, left + column) for row, column in part.layout.offsets])  # type: ignore[arg-type]

    def gather(self, node: Node) -> Sequence[Value]:
        if isinstance(node, Filled):
            return tuple(self.mma.acc.fill(node.value)._registers) * self._count
        return self._gathered(self._pieces(node))

    def _pieces(self, node: Node) -> list[Registers]:
        """The registers of each fragment."""
        registers = holding.held(stretched(node, self.layout.shape), self.layout).registers
        each = len(registers) // self._count
        return [registers[first : first + each] for first in range(0, len(registers), each)]

    def _gathered(self, pieces: Sequence[Registers]) -> list[Value]:
        if self.mma._probed:
            return [opaque.gather(self.types()[0], self._one, piece) for piece in pieces]
        values = []
        for first in range(0, len(pieces), self._batch):
            tile, batch = self._scratch(), pieces[first : first + self._batch]
            rows = range(0, len(batch) * self.mma.m, self.mma.m)
            for piece, row in zip(batch, rows, strict=True):
                transfers.write(self._one, piece, tile, (row, 0), checked=False)
            transfers.synchronize(subgroup_size())
            values += [self.mma.acc.load(tile, row, 0, checked=False)._registers[0] for row in rows]
        return values

    def _repeated(self, column: Node) -> list[Value]:
        """A column in each fragment's shape. Fragments of the same rows share one, so few pass through the scratch."""
        rows = [row for row, _ in self.layout.offsets[:: self._one.length]]
        pieces = dict(zip(rows, self._pieces(column), strict=True))
        values = dict(zip(pieces, self._gathered(list(pieces.values())), strict=True))
        return [values[row] for row in rows]

    def applied(self, node: Applied) -> Node | None:
        if not current().target.has(Feature.FRAGMENT_ELEMENTS) or not self.holds(node.dtype):
            return None
        own = [each for each in node.nodes if isinstance(each, Sums) and each.form == self]
        columns = [each for each in node.nodes if each not in own and not isinstance(each, Filled)]
        # Sums that have been spread already are cheaper to work on as they are.
        is_spread = self.mma._probed or any(builder().recall((each, 0)) for each in own)
        if columns and (is_spread or not all(each.shape[1] == 1 and self.holds(each.dtype) for each in columns)):
            return None
        fragments: dict[Node, Sequence[Value]] = {
            **{each: each.values for each in own},
            **{each: self._repeated(each) for each in columns},
        }
        values = []
        for number in range(self._count):
            operands = [
                each.value if isinstance(each, Filled) else fragments[each][number] if isinstance(each, Node) else each
                for each in node.operands
            ]
            if (mapped := opaque.map_in_place(node.function, operands)) is None:
                return None
            values.append(mapped)
        return Sums(node.shape, node.dtype, self, tuple(values))

    def store(self, node: Node, view: View, corner: Sequence[Index]) -> bool:
        cut = by_subgroups(self.layout)
        # At an edge a fragment needs a scratch tile of its own size, and there is room only for the batch's.
        if not isinstance(node, Sums) or cut is None or self._batch > 1 or type(view) is not View:
            return False
        top, left = position(cut[1], subgroup_id())
        with branch(is_first_copy(self.layout)):
            for value, (row, column) in zip(node.values, self.layout.offsets[:: self._one.length], strict=True):
                Fragment(self.mma.acc, True, (value,)).store(view, corner[0] + top + row, corner[1] + left + column)
        return True
