"""Products of two operands' codes as they are stored, on the int8, fp8 or block-scaled units."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from coopmat.dtypes import DType, float8_e5m2, float16, float32, int8, int32, uint32
from coopmat.lang.blocks import Block
from coopmat.lang.context import builder
from coopmat.lang.fragments import Fragment, FragmentType
from coopmat.lang.functions import bitcast, fma
from coopmat.lang.products import mul_add
from coopmat.lang.values import Index, Value, vector
from coopmat.lang.views import View, divisor_of
from coopmat.lang.workgroup import lane_id, subgroup_id
from coopmat.quant.formats import Format
from coopmat.quant.views import QuantizedView, planes_of_matrix
from coopmat.targets import MmaConfig, Target
from coopmat.tiles.dot.fragments import Fragments
from coopmat.tiles.dot.types import PROMOTION_DEPTH
from coopmat.tiles.dot.unit import Factor, Wants, as_plain, run_tasks
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.layouts import Place, power_of_two_in
from coopmat.tiles.nodes import Node
from coopmat.tiles.slabs import DEPTH, OUTER
from coopmat.tiles.stages import CodedStage, Turn

Scale = Fragment | Value


def grain(factor: Factor) -> int:
    """The length of K that has one scale. It is capped at the depth after which fp8's sums are promoted anyway."""
    return min(power_of_two_in(factor.depth_extent) or PROMOTION_DEPTH, PROMOTION_DEPTH)


def _type_of_codes(factor: Factor, along_k: bool) -> DType | None:
    """The type as which a matrix unit could take its codes; None if they need more than scaling afterwards."""
    if factor.encoding is None:
        return factor.dtype
    format = factor.encoding.format
    if not isinstance(format, Format) or factor.encoding.order or format.having("scale") != format.factors:
        return None
    # Packed along a batch axis, a matrix has no plane of codes that could be copied.
    if factor.axis is None or (along_k and factor.axis != DEPTH):
        return None
    return format.values.float or {8: int8}.get(format.values.bits)


def configs_for_codes(target: Target, kind: str | None, factors: Sequence[Factor]) -> list[MmaConfig]:
    """The instructions of this kind that multiply both operands' codes as they are. Block-scaled ones come first."""
    types = tuple(_type_of_codes(each, kind == "wgmma") for each in factors)
    if any(each is None or each.bits > 8 for each in types):
        return []

    def takes_scales(config: MmaConfig) -> bool:
        if config.scale_dtype is None:
            return config.a_dtype.bits == 8 and min(map(grain, factors)) >= config.k
        whole_bytes = config._packs_pairs or config.a_dtype.bits == config.b_dtype.bits == 8
        return whole_bytes and all(
            each.encoding is not None
            and each.axis == DEPTH
            and each.encoding.quantized.factors[0].format is config.scale_dtype
            and math.prod(each.encoding.blocks) == each.depth_extent == config.scale_block
            for each in factors
        )

    matches = [
        config
        for config in target.hardware_mma
        if (config.kind, config.a_dtype, config.b_dtype) == (kind, *types)
        and config.acc_dtype in (int32, float32)
        and not config.saturating
        and takes_scales(config)
    ]
    if not matches and kind == "mma" and all(each and each.is_float and each.bits == 8 for each in types):
        # With no fp8 unit, codes are widened as they are loaded. An f16 holds each exactly.
        halves = (each for each in target.hardware_mma if each.a_dtype is float16 and each.acc_dtype is float32)
        return [
            each
            for each in halves
            if each.kind == kind and each.shape == (16, 8, 16) and min(map(grain, factors)) >= each.k
        ]
    return sorted(matches, key=lambda config: config.scale_dtype is None)


def codes_of(operand: Any, *, loaded: bool) -> Any:
    if isinstance(operand, CodedStage):
        return operand.codes(loaded=loaded)
    return as_plain(operand) if loaded else operand


def _block_scales(
    acc: FragmentType, block: Block, side: int, outer: Index, depth: int, kinds: Sequence[bool]
) -> list[Scale]:
    """A column for A or a row for B, or one number where the whole fragment lies within a block of the scheme."""
    view, first, k = block._view, block._corner[OUTER] + outer, block._corner[DEPTH] + depth
    assert isinstance(view, QuantizedView)
    size, extent = acc.shape[side], view.encoding.blocks[view._axes[OUTER].storage]
    is_shared = view._axes[OUTER].step == 1 and extent % size == 0
    is_shared &= not extent or divisor_of(view._coordinates((first, k))[view._axes[OUTER].storage]) % size == 0
    wide, found = acc.astype(float32), list[Scale]()
    for scales in (each for each in map(view.scales, kinds) if each is not None):
        if is_shared:
            found.append(scales.load((first, k)))
        elif side:
            found.append(wide.reduced(0).load(scales.mT, k, first))
        else:
            found.append(wide.reduced(1).load(scales, first, k))
    return found


def scales_of(
    acc: FragmentType, stages: Sequence[View], corner: Place, depth: int, kinds: Sequence[bool]
) -> list[Scale]:
    """Of both operands: those that change along K, those that do not, or both."""
    coded = [(side, stage) for side, stage in enumerate(stages) if isinstance(stage, CodedStage)]
    return [
        each for side, stage in coded for each in _block_scales(acc, stage.source, side, corner[side], depth, kinds)
    ]


def add_scaled(total: Fragment, part: Fragment, scales: Sequence[Scale]) -> Fragment:
    """Numbers are folded into a row or a column first, so that a sum usually costs one fused multiply-add."""
    vectors, numbers = ([each for each in scales if isinstance(each, kind)] for kind in (Fragment, Value))
    *others, last = list[Any](vectors) or [1.0]
    part = functools.reduce(operator.mul, others, part.astype(float32))
    result: Fragment = fma(part, functools.reduce(operator.mul, numbers, last), total)
    return result


def _halves(codes: Value, first: int) -> Value:
    """Every other one of four fp8 codes, as two f16."""
    if codes.dtype is float16:  # the reader has widened them already
        return vector([codes[first], codes[first + 2]])
    word = bitcast(codes, uint32) << 8 * (1 - first)
    if codes.dtype is float8_e5m2:
        return bitcast(word & 0xFF00FF00, float16)
    size = (word & 0x7F007F00) >> 1
    # Only a NaN's bits are all ones, and so carry into the exponent's highest.
    halves: Value = bitcast(word & 0x80008000 | size | (size + 0x00800080) & 0x40004000, float16) * 256
    return halves


@dataclass(frozen=True)
class Scaling:
    """For a unit that multiplies codes, and then scales the sum of each stretch of K."""

    # How much of K shares its scales.
    grain: int = field(default=0, kw_only=True)
    # If so, scales that are the same all along K are left out, for the kernel to apply once at its end.
    leaves_constants: bool = field(default=False, kw_only=True)

    @property
    def sum_dtype(self) -> DType:
        return float32

    def _applied(self, *, varying: bool = True) -> list[bool]:
        """Which scales it applies, as arguments for `QuantizedView.scales`.

        Without `varying`, those that change along K are taken care of already, as by a block-scaled instruction.
        """
        kinds = [True] if varying else []
        return kinds if self.leaves_constants else [*kinds, False]


@dataclass(frozen=True)
class ScaledFragments(Scaling, Fragments):
    """Multiplies the codes and scales each block's sum; or has a block-scaled instruction do both."""

    def describe(self) -> str:
        return super().describe() + (f"; scaled every {self.grain} of K" if self.mma.scale_dtype is None else "")

    def wants(self, side: int) -> Wants:
        return super().wants(side)._replace(is_coded=True)

    def held_left(self, node: Node) -> None:
        return None

    def _load(self, side: int, codes: View, depth: int) -> list[Fragment]:
        if self.mma.a_dtype is not float16:
            return (self._load_b if side else self._load_a)(codes, depth)
        # A sum may be taken in any order, so each lane widens four neighbours of both operands.
        (row, quad), fragments = divmod(lane_id(), 4), []
        for top in self._corners(subgroup_id())[side]:
            places = [(top + row + down, depth + 4 * quad) for down in range(0, self.mma.shape[side], 8)]
            runs = [codes.load(place, 4, checked=False) for place in places]
            pairs = [_halves(run, first) for first in (1, 0) for run in runs]
            fragments.append((self.mma.b if side else self.mma.a).from_elements(pairs))
        return fragments

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        (rows, columns), totals, mma = self._corners(subgroup_id()), self._totals(acc), self.mma
        codes, per_byte = [codes_of(each, loaded=True) for each in (a, b)], 2 if mma._packs_pairs else 1
        for first in range(0, a.shape[DEPTH], self.grain):
            depths = [depth // per_byte for depth in range(first, first + self.grain, mma.k)]
            steps = [(self._load(0, codes[0], depth), self._load(1, codes[1], depth)) for depth in depths]
            for number in range(len(totals)):
                column, row = divmod(number, len(rows))
                at, corner = row * len(columns) + column, (rows[row], columns[column])
                if mma.scale_dtype is None:
                    part = mma.acc.fill(0)
                    for lefts, rights in steps:
                        part = mul_add(lefts[row], rights[column], part)
                    totals[at] = add_scaled(
                        totals[at], part, scales_of(mma.acc, (a, b), corner, first, self._applied())
                    )
                    continue
                ((lefts, rights),), rest = (
                    steps,
                    scales_of(mma.acc, (a, b), corner, first, self._applied(varying=False)),
                )
                scales = _scale_codes(a, corner[0], first), _scale_codes(b, corner[1], first).mT
                part = mul_add(lefts[row], rights[column], mma.acc.fill(0) if rest else totals[at], scales=scales)
                totals[at] = add_scaled(totals[at], part, rest) if rest else part
        run_tasks(turn)
        return self._result(totals)


def _scale_codes(stage: Any, row: Index, depth: int) -> View:
    view, corner = stage.source._view, stage.source._corner
    codes: View = planes_of_matrix(view)[1][
        corner[OUTER] + row :, (corner[DEPTH] + depth) // view.encoding.blocks[view.encoding.axis] :
    ]
    return codes


@dataclass(frozen=True)
class ScaledWarpgroups(Scaling, Warpgroups):
    """The same by wgmma. Each stretch of K lies within one block of each operand, and is scaled as it is promoted."""

    loads_itself: ClassVar[bool] = True

    def wants(self, side: int) -> Wants:
        return super().wants(side)._replace(is_coded=True)

    def held_left(self, node: Node) -> None:
        return None

    def _stretch(self) -> int:
        return self.grain

    def _codes(self, operand: Any) -> Any:
        return codes_of(operand, loaded=False)

    def _staged_scales(self, stage: CodedStage, side: int, outer: Index, depth: int) -> Scale | None:
        """Those that change along K, if they are one plane of floats that came with the stage."""
        encoding = stage.source._view._storage.encoding  # type: ignore[attr-defined]
        varying = [each for each in encoding.quantized.factors if each not in encoding.constants]
        if len(varying) != 1 or varying[0].format.bits < 16:
            return None
        number = 1 + encoding.quantized.factors.index(varying[0])
        if (found := stage.plane(number)) is None:
            return None
        (plane, first), wide = found, self.mma.acc.astype(float32)
        entry = (first + depth) // encoding.weights_per_item(number)
        view, corner = (plane.mT, (entry, outer)) if side else (plane, (outer, entry))
        scales: Fragment = wide.reduced(1 - side).load(view, *corner, checked=False)
        return scales

    def _turns_scales(self, stages: dict[int, CodedStage]) -> dict[tuple[int, int, int], list[Scale]]:
        """By side, place along that side, and depth. Any that are not staged are fetched a turn ahead."""
        first = next(iter(stages.values()))
        counts = [range(count) for count in self._repeats]
        keys = [
            (side, at, depth)
            for side in stages
            for at in counts[side]
            for depth in range(0, first.shape[DEPTH], self.grain)
        ]
        staged = {
            (side, at, depth): self._staged_scales(
                stages[side], side, self._corners(self._warpgroup())[side][at], depth
            )
            for side, at, depth in keys
        }
        if any(each is not None for each in staged.values()):
            first._turn.fence()  # first, since a proxy fence would also wait for the loads below

        def fetch(key: tuple[int, int, int], block: Block) -> tuple[Scale, ...]:
            (side, at, depth), kinds = key, self._applied(varying=staged[key] is None)
            return tuple(
                _block_scales(self.mma.acc, block, side, self._corners(self._warpgroup())[side][at], depth, kinds)
            )

        found = {}
        for key in keys:
            fetched, fetch_next = stages[key[0]].ahead(functools.partial(fetch, key))
            fetch_next()
            found[key] = [*([] if (own := staged[key]) is None else [own]), *fetched]
        return found

    def _promote(self, a: Any, b: View, number: int, depth: int) -> Callable[[Fragment, Fragment], Fragment]:
        stages = {side: each for side, each in enumerate((a, b)) if isinstance(each, CodedStage)}
        place, found = (
            divmod(number, self._repeats[1]),
            builder().once((self, *stages.values()), lambda: self._turns_scales(stages)),
        )
        scales = [each for side in stages for each in found[side, place[side], depth]]
        return lambda total, part: add_scaled(total, part, scales)
