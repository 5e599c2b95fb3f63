"""The JSON that tells another host how to launch generated code. `docs/export.md` specifies it.

Users store these files, so a key keeps its meaning for good. Anything that an old host would get wrong by
ignoring needs a new `VERSION`.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from coopmat import ir
from coopmat.codegen import Code
from coopmat.dtypes import DType
from coopmat.lang.tracing import HEADROOM_BITS
from coopmat.matmul.formulas import Formula, Size, named
from coopmat.targets import Target

VERSION = 1
FILE_NAME = "manifest.json"

Json = dict[str, Any]

# For source and for binary.
_SUFFIXES = {
    "cuda": (".cu", ".cubin"), "hip": (".hip", ".hsaco"), "metal": (".metal", ".metallib"),
    "spirv": (".spvasm", ".spv"), "wgsl": (".wgsl", ".bin"), "llvm": (".ll", ".o"),
}  # fmt: skip
# JavaScript reads every number as a double.
_LARGEST_EXACT = 2**53 - 1


class Operand(NamedTuple):
    """An array argument of one launch: a view of a named buffer, counted in elements."""

    buffer: str
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def supplied(name: str, shape: Sequence[Size]) -> Operand:
        """An array that the host lays out."""
        strides = tuple(named(f"{name}.stride.{axis}") for axis in range(len(shape)))
        return Operand(name, named(f"{name}.offset"), tuple(shape), strides)


def formula(size: Size) -> Any:
    if not isinstance(size, Formula):
        return int(size)
    return size.operands[0] if size.operator == "size" else [size.operator, *map(formula, size.operands)]


def largest(dtype: DType) -> int:
    """The greatest size or index that a kernel may be given in this type."""
    return min((1 << dtype.bits - HEADROOM_BITS) - 1, _LARGEST_EXACT)


def describe_size(name: str, maximum: int, minimum: int = 0, multiple: int = 1) -> Json:
    return {"name": name, "minimum": minimum, "maximum": maximum, "multiple": multiple}


def describe_array(name: str, shape: Sequence[Size], type: ir.ViewType, written: bool) -> Json:
    return {
        "name": name,
        "dtype": str(type.dtype),
        "shape": list(map(formula, shape)),
        "written": written,
        "unit_axis": type.unit_axis,
        "alignment": type.alignment,
        "limit": largest(type.index_dtype),
    }


def describe_number(name: str, dtype: DType) -> Json:
    return {"name": name, "dtype": str(dtype)}


def describe_launch(code: Code, arguments: Sequence[Operand | Size], grid: Sequence[Size]) -> Json:
    kernel, suffixes = code.kernel, _SUFFIXES[code.kernel.target.language]
    offsets = itertools.accumulate((each.type.nbytes for each in kernel.parameters), initial=0)
    return {
        "source": code.entry_point + suffixes[0] if code.source else None,
        "binary": code.entry_point + suffixes[1] if code.binary else None,
        "entry_point": code.entry_point,
        "workgroup_size": kernel.geometry.threads,
        "subgroup_size": kernel.target.subgroup_size,
        "cluster": kernel.geometry.cluster,
        "shared_bytes": kernel.shared_bytes,
        "grid": list(map(formula, grid)),
        "max_grid": list(kernel.target.max_grid),
        "bindings": [
            {"buffer": arguments[buffer.argument].buffer, "written": buffer in kernel.written}
            for buffer in kernel.buffers("global")
        ],
        "scalars": [
            {
                "name": each.name,
                "dtype": str(each.type.dtype),
                "offset": offset,
                "value": formula(_value_of(each, arguments, grid)),
            }
            for each, offset in zip(kernel.parameters, offsets, strict=False)
        ],
        "tensor_maps": [_describe_tensor_map(each, arguments[each.buffer.argument]) for each in kernel.tensor_maps],
        "details": copy.deepcopy(code.details),
    }


def _value_of(parameter: ir.ops.Parameter, arguments: Sequence[Operand | Size], grid: Sequence[Size]) -> Size:
    source, axis = parameter.source, parameter.axis
    if parameter.argument < 0:
        return grid[axis] if source == "grid" else named(f"first_workgroup.{axis}")
    argument = arguments[parameter.argument]
    if not isinstance(argument, Operand):
        return argument
    return argument.offset if source == "offset" else (argument.shape if source == "size" else argument.strides)[axis]


def _describe_tensor_map(tensor_map: ir.TensorMap, operand: Operand) -> Json:
    return {
        "buffer": operand.buffer,
        "dtype": str(tensor_map.buffer.dtype),
        "offset": formula(operand.offset),
        "shape": [formula(operand.shape[axis]) for axis in tensor_map.axes],
        "strides": [formula(operand.strides[axis]) for axis in tensor_map.axes[1:]],
        "box": list(tensor_map.box),
        "swizzle": tensor_map.swizzle,
    }


def describe(
    target: Target,
    description: str,
    *,
    sizes: Sequence[Json],
    arrays: Sequence[Json],
    numbers: Sequence[Json],
    scratch: Sequence[tuple[str, Size]] = (),
    launches: Sequence[Json],
) -> Json:
    return {
        "version": VERSION,
        "target": target.name,
        "language": target.language,
        "description": description,
        "sizes": list(sizes),
        "arrays": list(arrays),
        "numbers": list(numbers),
        "scratch": [{"name": name, "bytes": formula(nbytes)} for name, nbytes in scratch],
        "launches": list(launches),
    }
