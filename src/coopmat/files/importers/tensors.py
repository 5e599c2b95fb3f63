"""What the importers share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from coopmat.errors import FileError
from coopmat.files.entries import Contents, Entry, Packing, Part, bytes_of
from coopmat.quant import packing
from coopmat.quant.encoding import count_blocks
from coopmat.quant.packing import Numbers
from coopmat.quant.scheme import QuantScheme, format_of

# A scheme's name for each type of scales. Bytes are exponents.
_SCALES = {"F32": "f32", "F16": "f16", "BF16": "bf16", "F8_E4M3": "ue4m3", "F8_E8M0": "ue8m0", "U8": "ue8m0"}
FLOAT8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
# How inputs, outputs and caches would be quantized. They are not, so no weight depends on these.
_OF_ACTIVATIONS = re.compile(
    r"\.((input|output)_(global_scale|scale|scale_ub|zero_point)|activation_scale|[qkv]_scale)$"
)


class Tensors:
    """A checkpoint's entries, some of which are replaced by the weights that they make up."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._weights: dict[str, Entry] = {}
        self._owners: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self._entries if name.endswith(suffix)]

    def form(self, name: str, *dtypes: str, shape: Sequence[int] | None = None) -> Part:
        """Of a tensor that must be there, and have one of these types and this shape if they are given."""
        form = self._entries[name].form if name in self._entries else None
        if not isinstance(form, Part):
            raise FileError(f"it lacks the tensor {name!r}")
        if (dtypes and form.dtype not in dtypes) or (shape is not None and form.shape != tuple(shape)):
            raise FileError(
                f"tensor {name!r} is {form}, and must be {' or '.join(dtypes or [form.dtype])}{list(shape or '')}"
            )
        return form

    def array(self, name: str) -> Numbers:
        form = self.form(name)
        return (form._replace(dtype="U8") if form.dtype == "F8_E8M0" else form).typed(*self._entries[name].fetch())

    def scale_type(self, name: str) -> str:
        return _SCALES[self.form(name, *_SCALES).dtype]

    def replace(self, name: str, sources: Iterable[str], form: Packing, fetch: Callable[[], Contents]) -> None:
        """`fetch` gives the parts of `form`. Any of the sources may be absent."""

        def checked() -> Contents:
            contents = fetch()
            for (kind, part), content in zip(form.parts().items(), contents, strict=True):
                if content.nbytes != part.nbytes:
                    raise FileError(f"as {form.scheme}, its {kind} must be {part}, not {list(content.shape)}")
            return contents

        self._weights[name] = Entry(form, checked)
        self._owners |= dict.fromkeys(sources, name)

    def translated(self) -> dict[str, Entry]:
        names = dict.fromkeys(
            self._owners.get(each, each) for each in self._entries if not _OF_ACTIVATIONS.search(each)
        )
        return {name: self._weights.get(name) or self._entries[name] for name in names}


def by_rows(scheme: QuantScheme, shape: Sequence[int]) -> Packing:
    return Packing(scheme, tuple(shape), len(shape) - 1)


def unpack_stream(words: Numbers, bits: int, count: int) -> Numbers:
    """The first `count` fields of each row, which lie end to end from the lowest bit and may straddle words."""
    rows = bytes_of(words).reshape(*words.shape[:-1], words.shape[-1] * words.itemsize)
    if 8 % bits == 0:
        return packing.unpack_bits(rows, bits, count)
    digits = np.unpackbits(rows, -1, count * bits, "little").reshape(*rows.shape[:-1], count, bits)
    return np.packbits(digits, -1, "little")[..., 0]


def centred(unsigned: Numbers, bits: int) -> Numbers:
    """Less half their range."""
    return (unsigned - np.uint8(1 << bits - 1)).view(np.int8)


def pack_codes(values: Numbers, scheme: QuantScheme) -> list[Numbers]:
    """One value for each weight, as planes whose rows are whole words."""
    format = format_of(scheme)
    planes = [values.view(np.uint8)] if format.values.bits == 8 else packing.pack_values(values, format.values)
    spare = [-each.shape[-1] % format.word.itemsize for each in planes]
    return [np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, count)]) for each, count in zip(planes, spare, strict=True)]


def infer_block(
    name: str, weights: Sequence[int], scales: Sequence[int], stated: Iterable[int]
) -> tuple[int | None, ...] | None:
    """The block that gives scales of that shape: along each axis, a stated length if one fits."""
    if not any(count > 1 for count in scales) and min(weights[-2:]) > 1:
        return None
    counts, block = (*scales, *[1] * (len(weights) - len(scales))), []
    for size, count in zip(weights, counts, strict=False):
        lengths = [each for each in (*stated, size // count) if each > 0 and count_blocks([size], [each]) == (count,)]
        if len(counts) > len(weights) or not lengths or (size % count and lengths[0] not in stated):
            raise FileError(f"tensor {name!r}: scales of shape {list(scales)} do not fit weights of {list(weights)}")
        block.append(1 if count == size else None if count == 1 else lengths[0])
    return tuple(block)


def act_order(tensors: Tensors, name: str, columns: int, length: int | None) -> list[Numbers]:
    """Each column's block as a part, or nothing if the blocks lie in order."""
    if name not in tensors:
        return []
    tensors.form(name, "I32", "I64", shape=[columns])
    groups = tensors.array(name)
    in_order = (groups == np.arange(columns) // (length or columns)).all() or (groups == -1).all()
    return [] if in_order else [groups.astype(np.int32)]
