"""`quantize`, `dequantize` and `prepare`."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from coopmat import runtime
from coopmat.api.array import Array, BaseArray
from coopmat.api.creation import as_array_dtype, asarray
from coopmat.api.frameworks import as_array
from coopmat.api.placement import Placement
from coopmat.api.quantized import BlockedArray, EncodedArray, QuantArray
from coopmat.dtypes import float32
from coopmat.errors import InvalidConfigError, OperandTypeError, OperandValueError
from coopmat.matmul import repacking
from coopmat.matmul.copying import copy
from coopmat.quant import orders, packing, rounding
from coopmat.quant.encoding import Encoding
from coopmat.quant.formats import FIXED
from coopmat.quant.scheme import QuantScheme, as_scheme, blocks_of, format_of
from coopmat.runtime import Device, Tensor, transfer
from coopmat.runtime.device import as_ndarray, host_bytes


def _on_host(data: Any, name: str) -> tuple[NDArray[Any], Device | None]:
    """The elements, in place if they are on the host; and the device that the array is on, if it names one."""
    data = as_array(data, name)
    if isinstance(data, np.ndarray) and not isinstance(data, np.ma.MaskedArray):
        return np.asarray(data, data.dtype.newbyteorder("=")), None
    if isinstance(data, EncodedArray):
        return data.numpy(), data.device
    placement = Placement([data], None)
    tensor = placement.tensors[0]
    assert isinstance(tensor, Tensor)
    if tensor.memory.device is None:
        return as_ndarray(tensor, host_bytes(tensor.memory)), data.device if isinstance(data, BaseArray) else None
    elements = np.empty(tensor.shape, tensor.dtype.numpy)
    transfer.download(tensor, transfer.host_tensor(elements), placement.stream)
    return elements, placement.device


def _parts_on_host(given: dict[str, Any]) -> tuple[dict[str, Any], Device | str]:
    found = {
        name: [_on_host(each, name) for each in (item if isinstance(item, tuple) else [item])]
        for name, item in given.items()
        if item is not None
    }
    homes = [home for pairs in found.values() for _, home in pairs if home]
    return {name: tuple(array for array, _ in found.get(name, ())) for name in given}, homes[0] if homes else "cpu"


QuantArray._to_host = staticmethod(_parts_on_host)


def quantize(weights: Any, scheme: QuantScheme | str, *, device: str | Device | None = None) -> QuantArray:
    """Rounds each weight to the nearest that its block's scale allows, on the host.

    The result is on `device`, or else where the weights are.
    """
    scheme = as_scheme(scheme)
    if scheme.value in FIXED:
        raise InvalidConfigError(f"{scheme.value} is read from GGUF files or `from_parts`; `quantize` cannot make it")
    if isinstance(weights, QuantArray):
        raise OperandTypeError("these weights are quantized already; to round them again, `dequantize` them first")
    elements, home = _on_host(weights, "weights")
    if as_array_dtype(elements.dtype).kind == "bool":
        raise OperandTypeError("weights must be numbers, not bools")
    chosen, format, blocks = (
        runtime.device(device or home or "cpu"),
        format_of(scheme),
        blocks_of(scheme, elements.shape),
    )
    numbers, factors = rounding.quantize(elements, format, blocks)
    contents = [*packing.pack_values(numbers, format.values), *(factors[each.name] for each in format.factors)]
    encoded = packing.to_planes(Encoding(format, blocks, elements.ndim - 1), elements.shape, contents)
    return QuantArray(repacking.moved(encoded, chosen), chosen)


def dequantize(weights: QuantArray, dtype: object = float32) -> Array:
    """The weights as a dense row-major array, decoded on their device."""
    if not isinstance(weights, QuantArray):
        raise OperandTypeError(f"dequantize takes a QuantArray, not {type(weights).__name__}")
    if not (element := as_array_dtype(dtype)).is_float:
        raise OperandTypeError(f"weights decode to a float, not {element}; `parts()` gives their codes")
    return weights._decoded(element)


def prepare(weights: Any, *, device: str | Device | None = None, layout: Literal["block4x4"] | None = None) -> Any:
    """An immutable copy of dense or quantized weights, in the order that the device reads fastest.

    `layout="block4x4"` stores a dense matrix in blocks of 4×4 instead. The device is chosen as by `asarray`.
    """
    if layout not in (None, "block4x4"):
        raise InvalidConfigError(f'layout must be None or "block4x4", not {layout!r}')
    array = asarray(weights, device=device)
    chosen, tensor = array.device, array._tensor
    result: BaseArray
    if isinstance(array, QuantArray):
        if layout:
            raise OperandTypeError('layout="block4x4" is for dense arrays')
        result = QuantArray(repacking.repack(tensor, orders.prepared(tensor.encoding, chosen.target), chosen), chosen)
    elif layout:
        if array.ndim < 2:
            raise OperandValueError(f'layout="block4x4" needs a matrix, not shape {array.shape}')
        by_columns = tensor.view_type(chosen.target).unit_axis == array.ndim - 2
        blocks = repacking.blocked(tensor.swapaxes(-1, -2) if by_columns else tensor, chosen)
        result = BlockedArray(blocks.swapaxes(-1, -2) if by_columns else blocks, chosen)
    else:
        result = _aligned(array)
    chosen.synchronize()  # from now on a kernel may read it without waiting for the one before
    return result


def _aligned(array: BaseArray) -> Array:
    """Rows (or columns, if it lies so) start at multiples of 16 bytes, so that no product has to copy it."""
    device = array.device
    by_columns = array.ndim > 1 and array._tensor.view_type(device.target).unit_axis == array.ndim - 2
    source = array._tensor.swapaxes(-1, -2) if by_columns else array._tensor
    multiple = 16 // array.dtype.itemsize
    padded = (*source.shape[:-1], *(-(-size // multiple) * multiple for size in source.shape[-1:]))
    tensor = device._empty(padded, array.dtype)._replace(shape=source.shape)
    copy(source, tensor, device)
    return Array((tensor.swapaxes(-1, -2) if by_columns else tensor)._replace(writable=False), device)
