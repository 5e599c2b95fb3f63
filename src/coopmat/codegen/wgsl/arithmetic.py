"""The pure operations."""

from __future__ import annotations

from coopmat.codegen.listing import INFIX, word_type
from coopmat.codegen.wgsl.text import Text, mask, reinterpret
from coopmat.dtypes import bool_, float16, int32, uint32
from coopmat.ir import ops

_BUILTINS = {
    "absolute": "abs", "popcount": "countOneBits", "leading_zeros": "countLeadingZeros", "rsqrt": "inverseSqrt",
    "minimum": "min", "maximum": "max",
}  # fmt: skip

# It looks at the bits, since a compiler may assume that no float is NaN.
_IS_NAN = """
fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
"""


class Arithmetic(Text):
    def _is_nan(self, word: str) -> str:
        self.require(_IS_NAN)
        return f"is_nan({word})"

    def write_unary(self, operation: ops.Unary) -> None:
        name = operation.operator

        def apply(word: str) -> str:
            if name == "not":
                return ("!" if operation.type.dtype is bool_ else "~") + word
            if name == "negate":
                return f"-{_hidden(word) if _may_be_sum(operation.operand) else word}"
            return f"{_BUILTINS.get(name, name)}({word})"

        self.define(operation, map(apply, self.words(operation.operand)))

    def write_binary(self, operation: ops.Binary) -> None:
        pairs = self.operand_words(operation)
        if operation.operator in ("divide", "remainder", "shift_left", "shift_right") and _is_hazard(operation):
            pairs = zip(self.words(operation.left), self.words(operation.right), strict=True)
        if any(hidden := _cancelling(operation)):
            pairs = (
                (*(_hidden(word) if hide else word for word, hide in zip(pair, hidden, strict=True)),) for pair in pairs
            )
        self.define(operation, [self._binary(operation, *pair) for pair in pairs])

    def _binary(self, operation: ops.Binary, left: str, right: str) -> str:
        name, dtype = operation.operator, operation.type.dtype
        if name in ("minimum", "maximum") and dtype.is_float:
            keeps_left = f"({left} {'<' if name == 'minimum' else '>'} {right}) | {self._is_nan(left)}"
            return f"select(select({right}, {left}, {keeps_left}), {right}, {self._is_nan(right)})"
        if name in _BUILTINS:
            return f"{_BUILTINS[name]}({left}, {right})"
        if name == "xor" and dtype is bool_:
            return f"{left} != {right}"
        if name.startswith("shift") and dtype is int32:
            right = right.removesuffix("i") if right[0].isdecimal() else f"u32({right})"
        if name in ("divide", "remainder") and dtype is int32:
            if operation.type.lanes == 1 and min(operation.left.facts.low, operation.right.facts.low) >= 0:
                return f"i32(u32({left}) {INFIX[name]} u32({right}))"
            if name == "remainder":  # naga's `%` is one that Vulkan leaves undefined for negative operands
                return f"{left} - {left} / {right} * {right}"
        return f"{left} {INFIX[name]} {right}"

    def write_compare(self, operation: ops.Compare) -> None:
        relation, is_float = operation.relation, operation.left.type.dtype.is_float

        def apply(left: str, right: str) -> str:
            if is_float and left == right and relation in ("equal", "not_equal"):
                return f"!{self._is_nan(left)}" if relation == "equal" else self._is_nan(left)
            if relation == "not_equal":  # naga's `!=` is false for NaN
                return f"!({left} == {right})" if is_float else f"{left} != {right}"
            return f"{left} {INFIX[relation]} {right}"

        self.define(operation, [apply(*pair) for pair in self.operand_words(operation)])

    def write_select(self, operation: ops.Select) -> None:
        conditions, dtype = self.words(operation.condition), operation.type.dtype
        by_lane = dtype.is_narrow and len(conditions) > 1
        split = self.lanes if by_lane else self.literals
        pairs = enumerate(zip(split(operation.if_false), split(operation.if_true), strict=True))
        chosen = [f"select({no}, {yes}, {conditions[at % len(conditions)]})" for at, (no, yes) in pairs]
        self.define(operation, self.pack(chosen, dtype.bits) if by_lane else chosen)

    def write_fma(self, operation: ops.Fma) -> None:
        self.define(operation, [f"fma({', '.join(words)})" for words in self.operand_words(operation)])

    def write_cast(self, operation: ops.Cast) -> None:
        source, dtype, count = operation.operand.type.dtype, operation.type.dtype, operation.type.lanes
        if source is float16:
            pairs = [self.let(f"unpack2x16float({word})") for word in self.words(operation.operand)]
            self.known[operation] = [f"{pair}.{half}" for pair in pairs for half in "xy"][:count]
            return
        lanes = self.lanes(operation.operand)
        if dtype is float16:
            halves = zip(lanes[::2], lanes[1::2] or ["0"], strict=True)
            words = [f"pack2x16float(vec2f({low}, {high}))" for low, high in halves]
        elif dtype.is_narrow:
            words = self.pack([f"(u32({lane}) & {mask(dtype.bits)})" for lane in lanes], dtype.bits)
        elif source.is_narrow and source.is_signed:
            words = [f"{dtype}(extractBits(i32({lane}), 0, {source.bits}))" for lane in lanes]
        else:
            words = [f"{dtype}({lane})" for lane in lanes]
        self.define(operation, words)

    def write_bitcast(self, operation: ops.Bitcast) -> None:
        source, dtype = word_type(operation.operand.type.dtype), word_type(operation.type.dtype)
        words = self.words(operation.operand)
        self.known[operation] = words if source is dtype else [self.let(reinterpret(w, source, dtype)) for w in words]

    def write_packed_dot(self, operation: ops.PackedDot) -> None:
        left, right, dtype = self.word(operation.left), self.word(operation.right), operation.type.dtype
        if operation.left_signed == operation.right_signed:
            product = f"dot4{'I' if operation.left_signed else 'U'}8Packed({left}, {right})"
        else:
            signed, unsigned = (left, right) if operation.left_signed else (right, left)
            product = f"dot(unpack4xI8({signed}), vec4i(unpack4xU8({unsigned})))"
        self.define(operation, [f"{self.literal(operation.addend)} + {dtype}({product})"])


def _may_be_sum(value: ops.Value) -> bool:
    if isinstance(value, ops.Extract | ops.Concatenate):
        return any(map(_may_be_sum, ops.operands(value)))
    adds = isinstance(value, ops.Binary) and value.operator in ("add", "subtract")
    private = isinstance(value, ops.Load) and value.buffer.space == "private"
    return adds or private or isinstance(value, ops.Fma | ops.Read | ops.Select)


def _cancelling(operation: ops.Binary) -> list[bool]:
    """For each operand, whether it is a sum whose rounding a driver would lose by cancelling or folding its terms.

    WGSL allows that, and it turns `(sum + x) - sum` into `x`. A plain running sum has nothing to cancel.
    """
    operands = ops.operands(operation)
    if not operation.type.dtype.is_float or operation.operator not in ("add", "subtract"):
        return []
    negates = any(isinstance(each, ops.Unary) and each.operator == "negate" for each in operands)
    folds = any(isinstance(each, ops.Constant) for each in operands)
    return [(operation.operator == "subtract" or negates or folds) and _may_be_sum(each) for each in operands]


def _hidden(word: str) -> str:
    """The same f32, by way of an integer operation that changes only one NaN into another."""
    return f"bitcast<f32>(min(bitcast<u32>({word}), 0xfffffffeu))"


def _is_hazard(operation: ops.Binary) -> bool:
    """A literal zero divisor or overlong shift does not compile, even on a path that is never taken."""
    if not isinstance(operation.right, ops.Constant):
        return False
    number = operation.right.value
    return not 0 <= number < uint32.bits if operation.operator.startswith("shift") else number == 0
