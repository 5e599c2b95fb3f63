"""Between NumPy arrays of numbers and an encoded array's planes, on the host; and the reference decoder."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coopmat import runtime
from coopmat.dtypes import DType
from coopmat.quant.encoding import Encoding
from coopmat.quant.formats import Codebook, Format, Role, Values
from coopmat.quant.tensor import Encoded
from coopmat.runtime import Tensor, transfer
from coopmat.targets.codes import e2m1, ue4m3, ue8m0

Numbers = NDArray[Any]
Bytes = NDArray[np.uint8]


def numpy_type(format: DType) -> np.dtype[Any]:
    names = {e2m1: "float4_e2m1fn", ue8m0: "float8_e8m0fnu", ue4m3: "float8_e4m3fn"}
    if format not in names:
        return format.numpy
    import ml_dtypes

    extension: type[np.generic] = getattr(ml_dtypes, names[format])
    return np.dtype(extension)


def values_type(values: Values) -> np.dtype[Any]:
    return np.dtype(np.int8) if values.float is None else numpy_type(values.float)


def pack_bits(fields: Numbers, bits: int) -> Bytes:
    """Along the last axis, with the first field in a byte's lowest bits."""
    count = 8 // bits
    packed = np.zeros((*fields.shape[:-1], -(-fields.shape[-1] // count)), np.uint8)
    for number in range(count):
        part = fields[..., number::count]
        packed[..., : part.shape[-1]] |= (part & (1 << bits) - 1) << number * bits
    return packed


def unpack_bits(packed: Bytes, bits: int, length: int) -> Bytes:
    count = 8 // bits
    fields = np.empty((*packed.shape[:-1], length), np.uint8)
    for number in range(count):
        part = fields[..., number::count]
        part[...] = packed[..., : part.shape[-1]] >> number * bits & (1 << bits) - 1
    return fields


def pack_values(numbers: Numbers, values: Values) -> list[Bytes]:
    """Each plane's bytes, for numbers of `values_type`."""
    codes: Numbers = numbers.view(np.uint8)
    low, *high = values.widths
    return [pack_bits(codes, low), *(pack_bits(codes >> low, bits) for bits in high)]


def unpack_values(planes: Sequence[Bytes], values: Values, length: int) -> Numbers:
    parts = [unpack_bits(plane, bits, length) for plane, bits in zip(planes, values.widths, strict=True)]
    codes = parts[0] | parts[1] << values.widths[0] if len(parts) > 1 else parts[0]
    if values.float is None:
        codes ^= values.sign_bit
        codes -= values.sign_bit
    return codes.view(values_type(values))


def to_planes(encoding: Encoding, shape: tuple[int, ...], contents: Sequence[Numbers]) -> Encoded:
    """An array in the host's memory, from each plane's contents without their padding."""
    encoded = Encoded.allocate(encoding, shape, runtime.device("cpu")._reserve)
    for tensor, content in zip(encoded.planes, contents, strict=True):
        fill(tensor, content)
    return encoded


def fill(plane: Tensor, content: Numbers) -> None:
    elements = transfer.raw_elements(plane)
    if elements.shape != content.shape:
        elements[...] = 0
    elements[tuple(map(slice, content.shape))] = content.view(elements.dtype)


def download(plane: Tensor, shape: Sequence[int], dtype: np.dtype[Any]) -> Numbers:
    """A copy of a plane's corner."""
    content = np.empty(shape, f"u{plane.dtype.itemsize}")
    transfer.download(plane._replace(shape=tuple(shape)), transfer.host_tensor(content))
    return content.view(dtype)


def factors_of(encoded: Encoded) -> dict[str, Numbers]:
    format, blocks = encoded.encoding.quantized, encoded.encoding.blocks
    return {
        factor.name: download(plane, factor.shape(blocks, encoded.shape), numpy_type(factor.format))
        for factor, plane in zip(format.factors, encoded.planes[len(format.values.widths) :], strict=True)
    }


def spread(entries: Numbers, extents: Sequence[int], shape: Sequence[int]) -> Numbers:
    """A factor's entries, repeated so that they broadcast against the weights."""
    for axis, (extent, size) in enumerate(zip(extents, shape, strict=True)):
        if extent > 1 and entries.shape[axis] > 1:
            entries = np.repeat(entries, extent, axis)[(slice(None),) * axis + (slice(size),)]
    return entries


def per_weight(
    role: Role, factors: Mapping[str, Numbers], format: Format, blocks: tuple[int, ...], shape: Sequence[int]
) -> Numbers | None:
    """The product of the factors that have this role, in f32, to broadcast against the weights."""
    terms = []
    for factor in format.having(role):
        entries, extents = factors[factor.name].astype(np.float32), factor.extents(blocks)
        if format.has_groups and max(extents) > 1:
            terms.append(entries.take(factors["groups"].reshape(-1), int(np.argmax(extents))))
        else:
            terms.append(spread(entries, extents, shape))
    return functools.reduce(operator.mul, terms) if terms else None


def _look_up(codes: Numbers, factors: Mapping[str, Numbers], codebook: Codebook) -> Numbers:
    """Along the last axis, each weight's place in the codebook's table."""
    indices = pack_bits(codes.view(np.uint8), 8 // codebook.run).astype(np.uint16)
    if codebook.high_bits:
        words = np.ascontiguousarray(factors["high_indices"]).view(np.uint8)
        indices |= unpack_bits(words, codebook.high_bits, indices.shape[-1]).astype(np.uint16) << 8
    entries = factors["codebook"].reshape(-1)
    digits = unpack_bits(entries[indices % len(entries)].view(np.uint8), 16 // codebook.run, codes.shape[-1])
    if "signs" in factors:
        flags = unpack_bits(factors["signs"], 1, codes.shape[-1])
    else:
        flags = np.repeat(indices >> 7 + codebook.high_bits, codebook.run, -1)[..., : codes.shape[-1]].astype(np.uint8)
    return digits & (1 << codebook.digit_bits) - 1 | flags << codebook.digit_bits


def decode(numbers: Numbers, factors: Mapping[str, Numbers], format: Format, blocks: tuple[int, ...]) -> Numbers:
    """What every kernel's reader must give, bit for bit."""
    if codebook := format.values.codebook:
        axis = int(np.argmax(blocks))
        along = {name: entries.swapaxes(axis, -1) for name, entries in factors.items()}
        numbers = _look_up(numbers.swapaxes(axis, -1), along, codebook).swapaxes(axis, -1)
    listed = np.array(format.values.listed, np.float32)
    weights = listed[numbers] if listed.size else numbers.astype(np.float32)
    steps: dict[Role, Callable[..., Any]] = {"zero_point": np.subtract, "scale": np.multiply, "offset": np.add}
    for role, step in steps.items():
        if (term := per_weight(role, factors, format, blocks, numbers.shape)) is not None:
            step(weights, term, out=weights)
    return weights
