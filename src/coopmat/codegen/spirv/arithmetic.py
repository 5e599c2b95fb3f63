"""The IR's pure operations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from coopmat import dtypes, ir
from coopmat.codegen.spirv import lanes, refinement
from coopmat.codegen.spirv.lanes import Lane
from coopmat.codegen.spirv.spec import Capability, Glsl, Op
from coopmat.codegen.spirv.terms import Local, Term
from coopmat.dtypes import DType, float16, float32, float64, int8, int32, uint8, uint32
from coopmat.ir import Type, ops

_UNARY: dict[str, Op | Glsl] = {
    "negate": Op.FNegate,
    "absolute": Glsl.FAbs,
    "popcount": Op.BitCount,
    "floor": Glsl.Floor,
    "ceil": Glsl.Ceil,
    "trunc": Glsl.Trunc,
    "round": Glsl.RoundEven,
    "fast_exp2": Glsl.Exp2,
    "fast_log2": Glsl.Log2,
    "fast_rsqrt": Glsl.InverseSqrt,
    "fast_sqrt": Glsl.Sqrt,
}


def fusions(kernel: ir.Kernel) -> dict[ops.Value, ops.Binary]:
    """For each float sum or difference, a product that only it uses. The driver is not allowed to fuse them itself."""
    uses = Counter(operand for each in kernel.operations for operand in ops.operands(each))
    uses.update(each.result for each in kernel.operations if isinstance(each, ops.MatrixMap))
    return {
        each: operand
        for each in kernel.operations
        if isinstance(each, ops.Binary) and each.type.dtype.is_float and each.operator in ("add", "subtract")
        for operand in (each.left, each.right)
        if isinstance(operand, ops.Binary) and operand.operator == "multiply" and uses[operand] == 1
    }


def fuse(total: ops.Binary, product: ops.Binary, held: Callable[[ops.Value], list[Lane]]) -> list[Lane]:
    fma = ops.Fma(total.type, product.left, product.right, total.left if product is total.right else total.right)
    operands = [held(each) for each in ops.operands(fma)]
    if total.operator == "subtract":
        negated = 0 if product is total.right else 2
        operands[negated] = evaluate(ops.Unary(total.type, "negate", total), [operands[negated]])
    return evaluate(fma, operands)


def evaluate(value: ops.Pure, operands: Sequence[Sequence[Lane]]) -> list[Lane]:
    match value:
        case ops.Concatenate():
            return [lane for part in operands for lane in part]
        case ops.Extract():
            return list(operands[0][value.start : value.start + value.type.lanes])
        case ops.Bitcast():
            return lanes.reinterpret(operands[0], value.operand.type, value.type)
        case ops.Cast() if value.operand.type.dtype is float16 and not _is_loaded(value.operand):
            return [Lane(_cast(_sealed(lane), float16, float32)) for lane in operands[0]]
        case ops.Cast():
            return [Lane(_cast(lane, value.operand.type.dtype, value.type.dtype)) for lane in operands[0]]
        case ops.Select():
            return _select(value.type, *operands)
    if value.type.dtype is float16:
        pairs = zip(*map(lanes.half_pairs, operands), strict=True)
        return lanes.from_half_pairs([_compute(value, *each) for each in pairs])
    return [Lane(_compute(value, *(lane.term for lane in each))) for each in zip(*operands, strict=True)]


def _is_loaded(value: ops.Value) -> bool:
    if isinstance(value, ops.Extract | ops.Concatenate | ops.Bitcast):
        return all(map(_is_loaded, ops.operands(value)))
    return isinstance(value, ops.Load) and value.buffer.space != "private"


def _sealed(lane: Lane) -> Lane:
    """The same f16, by way of an integer operation that changes only one NaN into another.

    NVIDIA's driver drops a cast to f16 and back, and with it the rounding, even if both are marked exact.
    """
    (word,) = lanes.registers([lane], Type(float16))
    return Lane((word & 0xFFFF).binary("minimum", 0xFFFE))


def _cast(lane: Lane, source: DType, result: DType) -> Term:
    if source.is_narrow:
        return (lanes.half(lane) if source.is_float else lanes.extended(lane, source)).cast(result)
    return lane.term.cast(uint32 if result.is_narrow and result.is_integer else result)


def _select(type: Type, conditions: Sequence[Lane], if_true: Sequence[Lane], if_false: Sequence[Lane]) -> list[Lane]:
    if len(conditions) > 1:
        triples = zip(conditions, if_true, if_false, strict=True)
        return [_select(Type(type.dtype), [condition], [yes], [no])[0] for condition, yes, no in triples]
    condition = conditions[0].term
    if type.fragment:  # OpSelect takes no matrices
        result = Local.holding(if_false[0].term)
        condition.module.choose(condition.id, lambda: result.set(if_true[0].term))
        return [Lane(result.get())]
    pairs = zip(lanes.registers(if_true, type), lanes.registers(if_false, type), strict=True)
    return lanes.from_registers([no.replaced(condition, yes) for yes, no in pairs], type)


def _compute(value: ops.Pure, first: Term, *others: Term) -> Term:
    match value:
        case ops.Unary() | ops.Binary() if value.type.dtype.is_float and value.operator in refinement.FUNCTIONS:
            return refinement.call(value.operator, first, *others)
        case ops.Unary(operator="fast_reciprocal"):
            return 1 / first
        case ops.Unary(operator="not"):
            return ~first
        case ops.Unary(operator="leading_zeros"):
            return (31 - first.apply(Glsl.FindUMsb, type=Type(int32))).bitcast(uint32)
        case ops.Unary(operator="round") if value.type.dtype is float64:
            return _round_f64(first)
        case ops.Unary():
            return first.apply(_UNARY[value.operator])
        case ops.Binary():
            return _binary(value, first, *others)
        case ops.Compare():
            return first.compare(value.relation, *others)
        case ops.Fma() if value.type.dtype is float16 and first.module.target.software:  # a CPU would round twice
            return first.cast(float32).fma(*(each.cast(float32) for each in others)).cast(float16)
        case ops.Fma():
            return first.fma(*others)
    assert isinstance(value, ops.PackedDot)
    return _packed_dot(value, first, *others)


def _round_f64(x: Term) -> Term:
    """lavapipe's RoundEven breaks an f64's ties towards zero."""
    whole = abs(x) + 2.0**52 - 2.0**52
    return x.replaced((abs(x) > 0) & (abs(x) < 2.0**52), whole.replaced(x < 0, -whole))


def _binary(value: ops.Binary, left: Term, right: Term) -> Term:
    operator, dtype = value.operator, value.type.dtype
    if dtype.is_float and operator in ("minimum", "maximum"):
        return left.binary(operator, right).replaced(left.is_nan() | right.is_nan(), math.nan)
    if dtype.is_signed and operator in ("divide", "remainder"):
        if value.type.lanes == 1 and min(value.left.facts.low, value.right.facts.low) >= 0:
            unsigned = dtypes.integer(dtype.bits, signed=False)
            return left.bitcast(unsigned).binary(operator, right.bitcast(unsigned)).bitcast(dtype)
        if operator == "remainder":  # Vulkan leaves OpSRem undefined for negative operands
            return left - left / right * right
    return left.binary(operator, right)


def _packed_dot(value: ops.PackedDot, left: Term, right: Term, addend: Term) -> Term:
    module, dtype = left.module, addend.type.dtype
    if not module.offers(Capability.DotProduct):
        for shift in range(0, 32, 8):
            x, y = (
                lanes.extended(Lane(word, shift), int8 if signed else uint8).bitcast(dtype)
                for word, signed in ((left, value.left_signed), (right, value.right_signed))
            )
            addend = addend + x * y
        return addend
    module.require(Capability.DotProduct, Capability.DotProductInput4x8BitPacked)
    if value.right_signed and not value.left_signed:
        left, right = right, left
    opcode = (Op.UDot, Op.SUDot, Op.SDot)[value.left_signed + value.right_signed]
    four_bytes = 0
    product = Term.emit(module, opcode, Type(uint32 if opcode is Op.UDot else int32), left.id, right.id, four_bytes)
    return addend + product.bitcast(dtype)
