"""How many registers a design will take, on GPUs whose compilers spill rather than reload or reorder.

`make spills` holds these estimates to what AMD's and Intel's compilers do.
"""

from __future__ import annotations

import math

from coopmat.lang import cdiv
from coopmat.library.gemm.planning.staging import Operand
from coopmat.targets import Target
from coopmat.targets.target import RegisterBudget
from coopmat.tiles.dot.fragments import Fragments
from coopmat.tiles.dot.registers import OuterProducts
from coopmat.tiles.dot.unit import Unit
from coopmat.tiles.slabs import DEPTH

# Beside its data, a line that is on its way to a stage has an address at each end; a quantized one has more planes.
_LINE_ADDRESSES, _DECODING_REGISTERS = 2, 2
_STEPS_IN_FLIGHT = 2


def _lines(operand: Operand, threads: int, ahead: int) -> int:
    slab, is_quantized = operand.slab, operand.source.quantized is not None
    data = cdiv(slab.line * (4 if is_quantized else max(operand.source.dtype.itemsize, slab.dtype.itemsize)), 4)
    each = ahead * data + _LINE_ADDRESSES + (_DECODING_REGISTERS if is_quantized else 0)
    return int(cdiv(math.prod(slab.shape), slab.line * threads) * each)


def _products(unit: Unit, a: Operand, b: Operand, budget: RegisterBudget, depth: int) -> int:
    """The sums, and the factors that are loaded before the first of them is used."""
    if isinstance(unit, OuterProducts):
        steps = depth if budget.hoists_loads else _STEPS_IN_FLIGHT
        return (math.prod(unit.share) + steps * sum(unit.share)) * max(1, unit.sum_dtype.itemsize // 4)
    if not isinstance(unit, Fragments):
        return 0
    mma, lanes = unit.mma, budget.factor_lanes or unit.subgroup_size
    depth = depth if budget.hoists_loads else min(depth, _STEPS_IN_FLIGHT * mma.k)
    nbytes = math.prod(unit.share) * max(4, mma.acc_dtype.itemsize) // unit.subgroup_size
    for lines, operand in zip(unit.share, (a, b), strict=True):
        # Across a stage's rows each element is loaded alone, into a register of its own.
        width = 4 if budget.hoists_loads and operand.slab.axis != DEPTH else mma.a_dtype.itemsize
        nbytes += lines * depth * width // lanes
    return nbytes // 4


def fits(unit: Unit, a: Operand, b: Operand, target: Target, ahead: int = 1) -> bool:
    """Whether it stays in registers, in a loop that takes `ahead` stages at a time."""
    if (budget := target._budget) is None:
        return True
    needed = _products(unit, a, b, budget, ahead * a.slab.shape[1])
    needed += sum(_lines(each, unit.threads, ahead) for each in (a, b))
    return needed + budget.spare <= min(target.registers, budget.file // unit.threads)
