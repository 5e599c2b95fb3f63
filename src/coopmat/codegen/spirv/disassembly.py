"""Our own modules as the text that `spirv-as` takes."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator
from enum import IntEnum, IntFlag

from coopmat.codegen.spirv import spec
from coopmat.codegen.spirv.spec import Op

# Takes an operand's words, and spells it.
Reader = Callable[[Iterator[int]], str]

_HEADER_WORDS = 5


def _id(words: Iterator[int]) -> str:
    return f"%{next(words)}"


def _number(words: Iterator[int]) -> str:
    return str(next(words))


def _string(words: Iterator[int]) -> str:
    text = b""
    while b"\0" not in text:
        text += struct.pack("<I", next(words))
    return '"' + text.rstrip(b"\0").decode() + '"'


def _named(kind: type[IntEnum | IntFlag]) -> Reader:
    return lambda words: kind(next(words)).name or "None"


def _always(name: str) -> Reader:
    """For an operand to which we only ever give one value."""
    return lambda words: (next(words), name)[1]


def _capability(words: Iterator[int]) -> str:
    number = next(words)
    return next(each.name for each in spec.Capability if each.number == number)


def _decoration(words: Iterator[int]) -> str:
    decoration = spec.Decoration(next(words))
    return f"BuiltIn {spec.BuiltIn(next(words)).name}" if decoration is spec.Decoration.BuiltIn else decoration.name


_ACCESS, _STORAGE = _named(spec.MemoryAccess), _named(spec.StorageClass)
# Apart from its result and that result's type, an instruction has only ids unless it is here. The last repeats.
_OPERANDS: dict[Op, tuple[Reader, ...]] = {
    Op.Capability: (_capability,),
    Op.Extension: (_string,),
    Op.ExtInstImport: (_string,),
    Op.ExtInst: (_id, _named(spec.Glsl), _id),
    Op.MemoryModel: (_always("Logical"), _always("Vulkan")),
    Op.EntryPoint: (_always("GLCompute"), _id, _string, _id),
    Op.ExecutionMode: (_id, _named(spec.ExecutionMode), _number),
    Op.Name: (_id, _string),
    Op.Decorate: (_id, _decoration, _number),
    Op.MemberDecorate: (_id, _number, _decoration, _number),
    Op.TypeInt: (_number,),
    Op.TypeFloat: (_number, _always("BFloat16KHR")),
    Op.TypeVector: (_id, _number),
    Op.TypePointer: (_STORAGE, _id),
    Op.Variable: (_STORAGE,),
    Op.Function: (_always("None"), _id),
    Op.Load: (_id, _ACCESS, _id),
    Op.Store: (_id, _id, _ACCESS, _id),
    Op.CompositeExtract: (_id, _number),
    Op.SelectionMerge: (_id, _always("None")),
    Op.LoopMerge: (_id, _id, _named(spec.LoopControl)),
    Op.CooperativeMatrixLoadKHR: (_id, _id, _id, _ACCESS, _id),
    Op.CooperativeMatrixStoreKHR: (_id, _id, _id, _id, _ACCESS, _id),
    Op.CooperativeMatrixMulAddKHR: (_id, _id, _id, _named(spec.CooperativeMatrixOperands)),
    **dict.fromkeys((Op.SDot, Op.UDot, Op.SUDot), (_id, _id, _always("PackedVectorFormat4x8Bit"))),
    **{each: (_id, _always("Reduce"), _id) for each in Op if Op.GroupNonUniformIAdd <= each <= Op.GroupNonUniformUMax},
}
_WITHOUT_TYPE = {Op.ExtInstImport, Op.Label, *(each for each in Op if each.name.startswith("Type"))}
_WITHOUT_RESULT = {
    Op.Capability, Op.Extension, Op.MemoryModel, Op.EntryPoint, Op.ExecutionMode, Op.Name, Op.Decorate,
    Op.MemberDecorate, Op.FunctionEnd, Op.Store, Op.ControlBarrier, Op.MemoryBarrier, Op.LoopMerge, Op.SelectionMerge,
    Op.Branch, Op.BranchConditional, Op.Return, Op.ReturnValue, Op.CooperativeMatrixStoreKHR,
}  # fmt: skip


def disassemble(binary: bytes) -> str:
    words, lines = iter(struct.unpack(f"<{len(binary) // 4}I", binary)[_HEADER_WORDS:]), []
    # For each scalar type, the format of its constants.
    formats: dict[int, str] = {}
    for head in words:
        opcode, operands = Op(head & 0xFFFF), list(itertools.islice(words, (head >> 16) - 1))
        result = "" if opcode in _WITHOUT_RESULT else f"%{operands.pop(0 if opcode in _WITHOUT_TYPE else 1)} = "
        if opcode in (Op.TypeInt, Op.TypeFloat):
            signed = opcode is Op.TypeInt and operands[1]
            formats[int(result[1:-3])] = _format(operands, is_float=opcode is Op.TypeFloat, signed=bool(signed))
        if opcode is Op.Constant:
            spelled = [f"%{operands[0]}", _constant(formats[operands[0]], operands[1:])]
        else:
            typed = () if opcode in _WITHOUT_RESULT | _WITHOUT_TYPE else (_id,)
            spelled = _spell(operands, (*typed, *_OPERANDS.get(opcode, (_id,))))
        lines.append(" ".join([f"{result:>10}Op{opcode.name}", *spelled]))
    return "\n".join([*lines, ""])


def _spell(operands: list[int], readers: tuple[Reader, ...]) -> list[str]:
    words, remaining = iter(operands), itertools.chain(readers, itertools.repeat(readers[-1]))
    return [next(remaining)(itertools.chain([first], words)) for first in words]


def _format(operands: list[int], *, is_float: bool, signed: bool) -> str:
    """As `struct` names a type, or "" for bf16."""
    if is_float:
        return {16: "e", 32: "f", 64: "d"}[operands[0]] if len(operands) == 1 else ""
    return ("qQ" if operands[0] == 64 else "iI")[not signed]


def _constant(format: str, words: list[int]) -> str:
    """One that has no decimal form is given by its words."""
    number = struct.unpack_from(f"<{format}", struct.pack(f"<{len(words)}I", *words))[0] if format else math.nan
    return repr(number) if math.isfinite(number) else " ".join(f"!{word:#x}" for word in words)
