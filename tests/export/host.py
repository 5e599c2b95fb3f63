"""A host that knows only what docs/export.md says. It imports nothing from coopmat."""

import itertools
import json
import operator
import struct

import numpy as np

_OPERATORS = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "divide_up": lambda x, y: -(-x // y),
    "minimum": min,
    "maximum": max,
}
_PACKING = {"i32": "<i", "u32": "<I", "i64": "<q", "u64": "<Q", "f32": "<f", "f64": "<d"}
_POISON = 0xFF


def evaluate(formula, variables):
    if isinstance(formula, list):
        return _OPERATORS[formula[0]](*(evaluate(each, variables) for each in formula[1:]))
    return variables[formula] if isinstance(formula, str) else formula


def _allocate(nbytes):
    """Poisoned bytes that start and end at multiples of 16."""
    padded = -(-nbytes // 16) * 16
    memory = np.full(padded + 16, _POISON, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:padded]


def _lay_out(array, shape, dtype):
    """A buffer, and a view of it with an offset and gaps that are no more aligned than they must be."""
    alignment, unit = array["alignment"], array["unit_axis"]
    strides, extent = [0] * len(shape), 1 if unit is not None else alignment
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != unit, -axis)):
        strides[axis] = extent
        extent = (extent * shape[axis] // alignment + 1 | 1) * alignment
    assert alignment + extent <= array["limit"]
    buffer = _allocate((alignment + extent) * dtype.itemsize)
    view = np.ndarray(shape, dtype, buffer, alignment * dtype.itemsize, [each * dtype.itemsize for each in strides])
    return buffer, view, alignment, strides


def run(folder, sizes, arrays, numbers, load):
    """Runs an export, and returns what it wrote, by name.

    `load(manifest, launch)` is the platform's part: a function of tensor maps, buffers, scalars and a grid.
    """
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["version"] == 1
    variables, buffers, results = {}, {}, {}
    for size in manifest["sizes"]:
        variables[size["name"]] = value = sizes[size["name"]]
        assert size["minimum"] <= value <= size["maximum"] and value % size["multiple"] == 0
    variables |= {number["name"]: numbers[number["name"]] for number in manifest["numbers"]}
    for array in manifest["arrays"]:
        name, shape = array["name"], [evaluate(each, variables) for each in array["shape"]]
        buffers[name], view, variables[f"{name}.offset"], strides = _lay_out(array, shape, arrays[name].dtype)
        variables |= {f"{name}.stride.{axis}": stride for axis, stride in enumerate(strides)}
        view[...] = arrays[name]
        if array["written"]:
            results[name] = view
    for scratch in manifest["scratch"]:
        nbytes = evaluate(scratch["bytes"], variables)
        assert nbytes <= scratch["max_bytes"]
        buffers[scratch["name"]] = _allocate(nbytes)
    for launch in manifest["launches"]:
        dispatch, grid = load(manifest, launch), [evaluate(each, variables) for each in launch["grid"]]
        bound = [buffers[binding["buffer"]] for binding in launch["bindings"]]
        maps = [
            each
            | {"buffer": buffers[each["buffer"]], "offset": evaluate(each["offset"], variables)}
            | {key: [evaluate(entry, variables) for entry in each[key]] for key in ("shape", "strides")}
            for each in launch["tensor_maps"]
        ]
        for first in itertools.product(*map(range, (0, 0, 0), grid, launch["max_grid"])):
            variables |= {f"first_workgroup.{axis}": start for axis, start in enumerate(first)}
            block = bytearray(8 * len(launch["scalars"]))
            for each in launch["scalars"]:
                struct.pack_into(_PACKING[each["dtype"]], block, each["offset"], evaluate(each["value"], variables))
            dispatch(maps, bound, bytes(block), np.minimum(launch["max_grid"], np.subtract(grid, first)).tolist())
    return results
