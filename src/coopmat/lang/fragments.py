"""Fragments: small matrices that a subgroup holds between its lanes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from coopmat.dtypes import DType, as_dtype, bool_, int32
from coopmat.errors import CompileError
from coopmat.ir import Type, ops
from coopmat.lang import opaque, transfers
from coopmat.lang.context import builder, current
from coopmat.lang.conversions import working_type
from coopmat.lang.subgroups import REDUCTIONS, subgroup_shuffle_xor
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.state import STATIC
from coopmat.lang.transfers import Registers
from coopmat.lang.values import Index, Scalar, TwoFormed, Value, as_index, as_node, describe, unify
from coopmat.lang.views import View
from coopmat.lang.workgroup import subgroup_id, subgroup_size
from coopmat.targets import Feature, LaneLayout, MmaConfig, Role
from coopmat.targets.layouts import copies, spread

_ROLE_NAMES = {"a": "A", "b": "B", "acc": "accumulator"}


@functools.lru_cache(maxsize=1024)
def _collapse(layout: LaneLayout, axes: frozenset[int]) -> LaneLayout:
    """The layout after a reduction: lanes that differed along `axes` now hold copies."""
    lanes = tuple(copies(digit.size) if digit.axis in axes else digit for digit in layout.lanes)
    return LaneLayout(lanes, tuple(digit for digit in layout.elements if digit.axis not in axes))


@dataclass(frozen=True, repr=False)
class FragmentType:
    """One operand of a configuration: `mma.a`, `mma.b` or `mma.acc`."""

    config: MmaConfig
    role: Role
    dtype: DType
    _collapsed: frozenset[int] = frozenset()

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"{rows}×{columns} {self.dtype} {_ROLE_NAMES[self.role]} fragment of {self.config}"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.config._shape_of(self.role)
        return 1 if 0 in self._collapsed else rows, 1 if 1 in self._collapsed else columns

    @property
    def length(self) -> int:
        """How many elements each lane holds."""
        return self._layout.length

    @property
    def layout(self) -> LaneLayout:
        """Which lane holds which element. `cmma` fragments do not tell, so that kernels stay portable."""
        if self.config.kind == "cmma":
            raise CompileError("a cmma fragment's layout is opaque; use `fragment.map`, or a kind='mma' configuration")
        return self._layout

    def astype(self, dtype: object) -> FragmentType:
        """The same layout with other elements, as for an accumulator's bias or a mask."""
        return replace(self, dtype=as_dtype(dtype))

    def reduced(self, axis: int) -> FragmentType:
        """The type of a sum along `axis`: one row or column, which broadcasts against whole fragments."""
        if operator.index(axis) not in (0, 1, -1, -2):
            raise CompileError(f"a fragment has axes 0 and 1, not {axis}")
        return replace(self, _collapsed=self._collapsed | {axis % 2})

    def coordinates(self, element: int) -> tuple[Index, Index]:
        """The row and column of one of this lane's elements."""
        (row, column), (down, across) = transfers.lane_origin(self.layout), self.layout.offsets[element]
        return row + down, column + across

    def fill(self, value: Scalar) -> Fragment:
        """A fragment whose every element is `value`, which must be the same in every lane."""
        self._check()
        element = Value(as_node(value, Type(self.dtype)))
        if self._opaque is not None:
            return Fragment(self, True, (Value(builder().emit(ops.MatrixFill(self._opaque, element._node))),))
        _check_uniform(element, "a fragment's every element")
        return self._of([element] * self.length)

    def load(self, view: View, row: Index = 0, column: Index = 0, *, checked: bool = True) -> Fragment:
        """The tile of a matrix at this corner, converted. Pass `view.mT` for column-major data.

        Elements past an edge read zero, unless `checked=False` promises that there are none.
        """
        self._check()
        corner = _corner(view, row, column)
        if self._opaque is not None:
            return Fragment(self, True, (opaque.read(self._opaque, self._layout, view, corner, checked),))
        registers = transfers.read(self._layout, view, corner, checked)
        return Fragment(self, False, tuple(register.astype(self.dtype) for register in registers))

    def from_elements(self, elements: Sequence[Scalar]) -> Fragment:
        """A fragment of this lane's own elements, in the order of `layout`; vectors give several each."""
        self._check()
        scalars = [lane for each in elements for lane in (each if isinstance(each, Value) else [each])]
        if len(scalars) != self.layout.length:
            raise CompileError(f"each lane holds {self.length} elements of a {self!r}, not {len(scalars)}")
        return self._of([Value(as_node(each, Type(self.dtype))) for each in scalars])

    def cast(self, *sources: Fragment, column: int = 0) -> Fragment:
        """A fragment of this role and type, cut at `column` from `sources` laid side by side.

        It costs nothing where the layouts agree, as an accumulator's and A's do on NVIDIA.
        """
        self._check()
        layout, (rows, columns) = self._layout, self.shape
        for source in sources:
            if not isinstance(source, Fragment) or source._type._layout.lane_count != layout.lane_count:
                raise CompileError(f"cannot make a {self!r} from {describe(source)}")
        shapes = [source.shape for source in sources]
        total = sum(width for _, width in shapes)
        if any(height != rows for height, _ in shapes) or not 0 <= operator.index(column) <= total - columns:
            raise CompileError(f"cannot cut a {rows}×{columns} fragment at column {column} from shapes {shapes}")
        held: dict[tuple[int, int], Value] = {}
        pieces, start = [], -column
        for source in sources:
            pieces.append((source._spread().astype(self.dtype), start))
            if source._type._layout.lanes == layout.lanes:
                places = [(down, start + across) for down, across in source._type._layout.offsets]
                held.update(zip(places, pieces[-1][0]._elements(), strict=True))
            start += source.shape[1]
        if all(offset in held for offset in layout.offsets):
            return self._of([held[offset] for offset in layout.offsets])
        tile = transfers.scratch(int32 if self.dtype is bool_ else self.dtype, self.shape, layout.lane_count)
        for piece, start in pieces:
            piece.store(tile, 0, start)
        transfers.synchronize(layout.lane_count)
        return self.load(tile)

    @property
    def _layout(self) -> LaneLayout:
        layouts = self.config._layouts
        whole = getattr(layouts, self.role) if layouts else spread(*self.config._shape_of(self.role), subgroup_size())
        return _collapse(whole, self._collapsed) if self._collapsed else whole

    @property
    def _opaque(self) -> Type | None:
        """The IR's type for it, if the driver can hold it."""
        if self.config._layouts or self._collapsed or self.dtype is not self.config._dtype_of(self.role):
            return None
        return Type(self.dtype, 1, (self.config, self.role))

    def _check(self) -> None:
        check_available(self.config)
        if self.config.kind == "wgmma" and self.role == "b":
            raise CompileError("wgmma reads B from shared memory; pass it the view itself")
        current().require_whole_groups(self._layout.lane_count)

    def _of(self, elements: Sequence[Value]) -> Fragment:
        return Fragment(self, False, transfers.group(self._layout, elements))


MmaConfig._fragment_type = FragmentType


def check_available(config: MmaConfig) -> None:
    target = current().target
    if config not in target._mma_set:
        raise CompileError(f"{config} is not a configuration of {target.name}; choose one with its `find_mma`")


def _corner(view: View, row: Index, column: Index) -> tuple[Index, ...]:
    if not isinstance(view, View) or view.ndim != 2:
        raise CompileError(f"a fragment moves to or from a view with two axes, not {describe(view)}")
    corner = view._position((row, column))
    for index, name in zip(corner, ("row", "column"), strict=True):
        _check_uniform(index, f"a fragment's first {name}")
    return corner


def _check_uniform(value: Scalar, role: str) -> None:
    """Lanes that hold their own elements would each go their own way, and no hardware would complain."""
    if isinstance(value, Value) and subgroup_size() > 1 and not isinstance(value._node, ops.Constant | ops.Parameter):
        builder().emit(ops.CheckUniform(value._node, role))


@dataclass(frozen=True, eq=False, repr=False)
class Fragment(TwoFormed):
    """A matrix held across a subgroup. Operators and math functions work on each element."""

    _type: FragmentType = field(metadata=STATIC)
    _is_opaque: bool = field(metadata=STATIC)
    _registers: Registers

    def __repr__(self) -> str:
        return f"<{self._type!r}>"

    @property
    def type(self) -> FragmentType:
        return self._type

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self._type.shape

    @property
    def elements(self) -> tuple[Value, ...]:
        """This lane's own elements, in the order of `type.layout`."""
        return self._elements()[: self._type.layout.length]

    def store(self, view: View, row: Index = 0, column: Index = 0, *, checked: bool = True) -> None:
        """Writes the tile at this corner, converted to the view's type. Elements past an edge are dropped."""
        corner, layout = _corner(view, row, column), self._type._layout
        if self._is_opaque:
            opaque.write(self._registers[0], layout, view, corner, checked)
        else:
            transfers.write(layout, self._registers, view, corner, checked)

    def map(self, function: Callable[[Value, Value, Value], Scalar]) -> Fragment:
        """The fragment of `function(element, row, column)`, with rows and columns counted within it."""
        layout, call = self._type._layout, traced(function)
        row, column = (Value(as_index(each)) for each in transfers.lane_origin(layout))
        places = zip(self._elements(), layout.offsets, strict=True)
        # Where the coordinates are constants, each call may take its own branch and give its own type.
        results = unify(*(call(each, row + down, column + across) for each, (down, across) in places))
        if results[0].type.lanes > 1:
            raise CompileError(f"the function must give a scalar, not {results[0].type}")
        return self._type.astype(results[0].type.dtype)._of([Value(result) for result in results])

    def sum(self, axis: int) -> Fragment:
        """Each column's (`axis=0`) or row's (`axis=1`) sum. The axis is kept, with size 1."""
        return self._reduce("add", axis)

    def max(self, axis: int) -> Fragment:
        """Each column's or row's greatest element; see `sum`."""
        return self._reduce("maximum", axis)

    def min(self, axis: int) -> Fragment:
        """Each column's or row's least element; see `sum`."""
        return self._reduce("minimum", axis)

    def _reduce(self, name: str, axis: int) -> Fragment:
        result, layout, combine = self._type.reduced(axis), self._type._layout, REDUCTIONS[name]
        axis %= 2
        dtype = int32 if self.dtype is bool_ else self.dtype
        partial: dict[int, Value] = {}
        for element, offset in zip(self._elements(), layout.offsets, strict=True):
            line, wide = offset[1 - axis], element.astype(working_type(dtype))
            partial[line] = combine(partial[line], wide) if line in partial else wide
        totals = [partial[offset[1 - axis]] for offset in result._layout.offsets]
        within, beyond = transfers.split_lanes(layout)
        mask = 1
        for digit in within:
            for _ in range(digit.size.bit_length() - 1):
                if digit.axis == axis and digit.step:
                    totals = [combine(total, subgroup_shuffle_xor(total, mask)) for total in totals]
                mask *= 2
        if beyond and beyond[0].axis == axis and beyond[0].step:
            totals = _across_subgroups(result._layout, totals, combine)
        return result.astype(dtype)._of([total.astype(dtype) for total in totals])

    def _spread(self) -> Fragment:
        if not self._is_opaque:
            return self
        return Fragment(self._type, False, opaque.scatter(self._registers[0], self._type._layout))

    def _settled(self) -> Fragment:
        type = self._type._opaque
        if self._is_opaque or type is None:
            return self
        return Fragment(self._type, True, (opaque.gather(type, self._type._layout, self._registers),))

    def _elements(self) -> tuple[Value, ...]:
        return tuple(lane for register in self._spread()._registers for lane in register)

    _printable = _elements

    def _broadcast(self, type: FragmentType) -> Registers:
        layout, own = type._layout, self._type._layout
        axes = self._type._collapsed
        if self._type.config._layouts is None and (self._type.config, self._type.role) != (type.config, type.role):
            own = LaneLayout((), ())  # opaque layouts never match by accident
        if own == layout:
            return self._spread()._registers
        if not axes or own != _collapse(layout, axes):
            raise CompileError(f"cannot combine a {self._type!r} with a {type!r}; see `mma.acc.cast`")
        held = dict(zip(own.offsets, self._elements(), strict=True))
        places = [(0 if 0 in axes else down, 0 if 1 in axes else across) for down, across in layout.offsets]
        return transfers.group(layout, [held[place] for place in places])

    def _apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Fragment:
        fragments = [each for each in operands if isinstance(each, Fragment)]
        collapsed = frozenset.intersection(*(each._type._collapsed for each in fragments))
        type = replace(fragments[0]._type, _collapsed=collapsed)
        for each in operands:
            if isinstance(each, Value) and len(each) > 1:
                raise CompileError(f"cannot combine a fragment with {describe(each)}")
            if isinstance(each, Fragment) and each._type.role != type.role:
                raise CompileError(f"cannot combine a {each._type!r} with a {type!r}: their roles differ")
        alike = all(each._is_opaque and each._type == type for each in fragments)
        if alike and current().target.has(Feature.FRAGMENT_ELEMENTS):
            matrices = [each._registers[0] if isinstance(each, Fragment) else each for each in operands]
            if (mapped := opaque.map_in_place(function, matrices)) is not None:
                return Fragment(type, True, (mapped,))
        count = type.length // transfers.register_width(type._layout)
        columns = [each._broadcast(type) if isinstance(each, Fragment) else [each] * count for each in operands]
        registers = tuple(function(*each) for each in zip(*columns, strict=True))
        return Fragment(type.astype(registers[0].dtype), False, registers)


def _across_subgroups(layout: LaneLayout, totals: list[Value], combine: Callable[[Any, Any], Any]) -> list[Value]:
    """Finishes a column reduction of a warpgroup's fragment, in which each subgroup holds its own rows."""
    subgroups = layout.lane_count // subgroup_size()
    tile = transfers.scratch(totals[0].dtype, (subgroups, layout.shape[1]), layout.lane_count)
    own = LaneLayout(transfers.split_lanes(layout)[0], layout.elements)
    transfers.write(own, transfers.group(own, totals), tile, (subgroup_id() % subgroups, 0), checked=False)
    transfers.synchronize(layout.lane_count)
    rows = [transfers.read(own, tile, (row, 0), checked=False) for row in range(subgroups)]
    return [lane for registers in zip(*rows, strict=True) for lane in functools.reduce(combine, registers)]
