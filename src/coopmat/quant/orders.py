"""The order of codes that a target reads fastest."""

from __future__ import annotations

from dataclasses import replace

from coopmat.quant.encoding import Encoding, Order
from coopmat.targets import Feature, MmaConfig, Target
from coopmat.targets.layouts import across

# In a matrix instruction, this many lanes share a row of A. Together they take this many weights at a step.
ROW_LANES, STEP = 4, 128
_WORD_BITS = 32
# Blocks of this length suit the fast kernels.
_LONG = 16


def shares_rows(config: MmaConfig) -> bool:
    """Whether it is an instruction on 16-bit floats whose lanes hold pairs of a row in turn."""
    layouts = config._layouts
    fits = config.a_dtype.bits == config.k == 16 and config.kind != "cmma"
    return fits and layouts is not None and layouts.a.lanes[0] == across(ROW_LANES, 2)


def grain(encoding: Encoding) -> int:
    """The greatest power of two, up to a step, that divides a block's length: no aligned run of it spans two."""
    extent = 1 if encoding.quantized.has_groups else encoding.blocks[encoding.axis]
    return min(extent & -extent or STEP, STEP)


def lane_run(encoding: Encoding) -> int:
    """How many neighbours a lane takes before the next lane's: 16 bytes of the other operand, if a block allows."""
    return min(8, grain(encoding) // ROW_LANES)


def run_for(encoding: Encoding) -> int:
    """The same, where blocks do not matter unless they have shaped its order."""
    return lane_run(encoding) if encoding.order else 8


def depths(encoding: Encoding) -> tuple[int, ...]:
    """How much of a row a stage may hold, for lanes to decode. A prepared order cannot be cut within a step."""
    return (STEP, 2 * STEP) if encoding.order else (STEP // 2, STEP, 2 * STEP)


def lane_order(encoding: Encoding, *, for_wgmma: bool) -> Order:
    """Each lane's weights of a step lie together, with the two of a pair half a word apart.

    wgmma cannot take runs: its lanes hold a row's pairs in turn. So where there is wgmma, each word is filled with
    pairs that one of those lanes holds too, and neither kind of lane loads a weight that it does not need.
    """
    run = lane_run(encoding).bit_length() - 1
    bits, lanes = range(STEP.bit_length() - 1), range(run, run + ROW_LANES.bit_length() - 1)
    own = [bit for bit in bits if bit not in lanes]
    if for_wgmma:  # the bits that tell its lanes apart, just above the pair's, go last
        own.sort(key=lambda bit: 1 <= bit < ROW_LANES.bit_length())
    in_word = (_WORD_BITS // encoding.quantized.values.widths[0]).bit_length() - 1
    if encoding.quantized.values.table:  # a pair that is looked up together is one byte
        in_word = 1
    places = [*own[1:in_word], own[0], *own[in_word:], *lanes]
    return tuple(places.index(bit) for bit in bits)


def prepared(encoding: Encoding, target: Target) -> Encoding:
    """Packed along the axis that its blocks run along, since products sum over that; as it is, if they span both."""
    format, rank = encoding.quantized, len(encoding.blocks)
    lengths = {axis: min(encoding.blocks[axis] or _LONG, _LONG) for axis in range(max(0, rank - 2), rank)}
    axis = max(lengths, key=lambda axis: (lengths[axis], axis == encoding.axis))
    plain = replace(encoding, axis=axis, order=(), settled=True)
    scaled = any(
        (each.a_dtype, each.scale_dtype) == (format.values.float, format.factors[0].format)
        for each in target.mma
        if each.kind == "mma"
    )
    read_in_order = format.values.bits == 8 or scaled or format.values.codebook
    if read_in_order or lane_run(plain) < 4 or not any(map(shares_rows, target.hardware_mma)):
        return plain
    return replace(plain, order=lane_order(plain, for_wgmma=target.has(Feature.WGMMA)))
