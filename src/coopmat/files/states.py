"""Quantized weights as a PyTorch model's state has them: tensors of bytes, beside a label that says what they mean.

A state has no metadata, and tools that shard or cast one spare only integers, so its form differs from `save`'s.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coopmat.dtypes import uint8
from coopmat.errors import FileError
from coopmat.files.entries import Contents, Entry, Packing, Part, bytes_of
from coopmat.quant.scheme import QuantScheme, blocks_of, format_of, names_scheme, scheme_of

# The kind of part that is the label. Schemes that differ can have planes of the same shapes.
LABEL = "scheme"
_LONGEST_LABEL = 256


class Label(NamedTuple):
    """Of an array that is packed along its last axis. If `transposed`, the weight has its last two exchanged."""

    scheme: QuantScheme
    shape: tuple[int, ...]
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.scheme} {'x'.join(map(str, self.shape))}{' transposed' if self.transposed else ''}"

    @staticmethod
    def parse(data: bytes) -> Label | None:
        """None if it is some other text."""
        found = re.fullmatch(r"(\S+) (\d{1,18}(?:x\d{1,18})+)( transposed)?", data.decode(errors="replace"))
        if found is None or not names_scheme(f"{found[1]},"):
            return None
        return Label(QuantScheme(found[1]), tuple(map(int, found[2].split("x"))), bool(found[3]))

    @staticmethod
    def of(packing: Packing) -> Label | None:
        """None unless it is a matrix or a stack of them, packed along rows or columns."""
        if len(packing.shape) not in (2, 3) or packing.axis < len(packing.shape) - 2:
            return None
        scheme = scheme_of(format_of(packing.scheme), packing.stored_blocks)
        return Label(scheme, packing.as_stored(packing.shape), packing.axis != len(packing.shape) - 1)

    @property
    def packing(self) -> Packing:
        plain = Packing(self.scheme, self.shape, len(self.shape) - 1 - self.transposed)
        blocks = plain.as_stored(blocks_of(self.scheme, self.shape))
        return Packing(scheme_of(format_of(self.scheme), blocks), plain.as_stored(self.shape), plain.axis)

    def planes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each part, in bytes."""
        return _planes(self)


@functools.lru_cache(maxsize=1024)
def _planes(label: Label) -> dict[str, tuple[int, ...]]:
    format, (*rows, columns) = format_of(label.scheme), label.shape
    shapes = {name: (*rows, -(-columns * bits // 8)) for name, bits in format.values.planes.items()}
    for factor in format.factors:
        *outer, count = factor.shape(blocks_of(label.scheme, label.shape), label.shape)
        shapes[factor.name] = (*outer, count * factor.stored_dtype.itemsize)
    return shapes


def _as_parts(label: Label, planes: list[Entry]) -> Contents:
    """Rows of codes are padded to whole words."""
    contents = []
    for entry, part, shape in zip(planes, label.packing.parts().values(), label.planes().values(), strict=True):
        rows = bytes_of(*entry.fetch()).reshape(shape)
        spare = (part.nbytes - rows.size) // max(1, rows.size // max(1, shape[-1]))
        contents.append(np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, spare)]) if spare else rows)
    return contents


def gather(entries: Mapping[str, Entry], *, whole: bool) -> dict[str, Entry]:
    """With each labelled weight as one entry. Unless these are a `whole` checkpoint, its parts may be elsewhere."""
    weights: dict[str, Entry] = {}
    owners: dict[str, str] = {}
    for key, entry in entries.items():
        name, _, kind = key.rpartition(".")
        if kind != LABEL or entry.form != Part.of(uint8, (entry.nbytes,)) or entry.nbytes > _LONGEST_LABEL:
            continue
        if name in entries or (label := Label.parse(bytes_of(*entry.fetch()).tobytes())) is None:
            continue
        wanted = {f"{name}.{kind}": Part.of(uint8, shape) for kind, shape in label.planes().items()}
        if not whole and wanted.keys() - entries.keys():
            continue
        for part, form in wanted.items():
            if part not in entries or entries[part].form != form:
                actual = f"is {entries[part].form}" if part in entries else "is missing"
                raise FileError(f"tensor {name!r}: as {label}, {part!r} must be {form}, but it {actual}")
        weights[name] = Entry(label.packing, functools.partial(_as_parts, label, [entries[each] for each in wanted]))
        owners |= dict.fromkeys([key, *wanted], name)
    return {name: weights.get(name) or entries[name] for name in dict.fromkeys(owners.get(key, key) for key in entries)}


def scatter(name: str, entry: Entry) -> dict[str, Entry]:
    """The inverse of `gather` for one entry, whose parts must then be fetched in their order."""
    if not isinstance(entry.form, Packing) or (label := Label.of(entry.form)) is None:
        return {name: entry}
    text = np.frombuffer(str(label).encode(), np.uint8)
    fetched: dict[str, NDArray[Any]] = {}

    def fetch(kind: str, shape: tuple[int, ...]) -> Contents:
        if kind not in fetched:
            fetched.update(zip(label.planes(), entry.fetch(), strict=True))
        rows = bytes_of(fetched.pop(kind))
        return [rows.reshape(*shape[:-1], -1)[..., : shape[-1]] if rows.size else rows]

    planes = {
        kind: Entry(Part.of(uint8, each), functools.partial(fetch, kind, each)) for kind, each in label.planes().items()
    }
    parts = {LABEL: Entry(Part.of(uint8, text.shape), lambda: [text]), **planes}
    return {f"{name}.{kind}": each for kind, each in parts.items()}
