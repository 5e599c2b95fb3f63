"""Entries to and from safetensors. Users store these files: what an old reader would get wrong needs a new `VERSION`.

The library checks a header, but moves no data: it writes only from memory, and has no fp8 for NumPy.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from coopmat.errors import FileError, OperandValueError
from coopmat.files.disk import NamedFileError, Source, blame, write_file
from coopmat.files.entries import TYPES, Contents, Entry, Packing, Part, bytes_of
from coopmat.quant.scheme import QuantScheme

VERSION = 1

_METADATA, _VERSION_KEY, _ARRAYS_KEY = "__metadata__", "coopmat.version", "coopmat.quantized"
_LENGTH_BYTES = 8
# The library reads no more.
_LONGEST_HEADER = 100_000_000
# What is often mistaken for weights that we read, by its first bytes.
_OTHER_FILES = {
    b"version h": "it is a Git LFS pointer, so run `git lfs pull`",
    b"{": "if it is a checkpoint's index, load its folder",
    b"PK": "if `torch.save` wrote it, pass what `torch.load` gives to `coopmat.save`",
    b"\x93NUMPY": "`numpy.load` reads it",
}


class _Placed(NamedTuple):
    part: Part
    start: int


def read(source: Source) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries, in the header's order, and the metadata that is not ours."""
    tensors, metadata = _read_header(source)
    owners: dict[str, str] = {}
    forms: dict[str, tuple[Part | Packing, list[str]]] = {}
    for name, description in _take_descriptions(metadata).items():
        with blame(source.path, name):
            _, parts = forms[name] = _read_description(description, tensors)
            if name in tensors:
                raise FileError("it is described as quantized, but is also a plain tensor")
            for part in parts:
                if part in owners:
                    raise FileError(f"its part {part!r} also belongs to {owners[part]!r}")
                owners[part] = name
    entries = {}
    for name in dict.fromkeys(owners.get(each, each) for each in tensors):
        form, parts = forms.get(name) or (tensors[name].part, [name])
        entries[name] = Entry(form, functools.partial(_fetch, source, name, [tensors[each] for each in parts]))
    return entries, metadata


def _fetch(source: Source, name: str, parts: list[_Placed]) -> Contents:
    with blame(source.path, name):
        return [source.read(start, part.nbytes) for part, start in parts]


def _read_header(source: Source) -> tuple[dict[str, _Placed], dict[str, str]]:
    import safetensors

    opening = source.read(0, min(source.size, _LENGTH_BYTES + 1)).tobytes()
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > _LONGEST_HEADER or opening[_LENGTH_BYTES:].strip() not in (b"", b"{"):
        hint = next((f"; {advice}" for start, advice in _OTHER_FILES.items() if opening.startswith(start)), "")
        raise FileError(f"it is neither a safetensors file nor a GGUF file{hint}")
    text = source.read(_LENGTH_BYTES, length).tobytes()
    try:
        header = json.loads(text)
        metadata = header.pop(_METADATA, None) or {}
        tensors = {name: _place(source, name, each, _LENGTH_BYTES + length) for name, each in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileError(f"its header is damaged ({error!r})") from None
    try:
        with safetensors.safe_open(source.path, "numpy"):  # type: ignore[no-untyped-call, unused-ignore]
            return tensors, metadata
    except safetensors.SafetensorError as error:
        raise FileError(f"it is not a valid safetensors file ({error})") from None


def _place(source: Source, name: str, described: Any, base: int) -> _Placed:
    """The library would find these faults too, but not say in which tensor."""
    start, stop = described["data_offsets"]
    part = Part(described["dtype"], tuple(described["shape"]), stop - start)
    with blame(source.path, name):
        if not _are_sizes([start, stop, *part.shape]):
            raise FileError("its shape and offsets are not all whole numbers")
        if part.dtype in TYPES and part != Part.of(TYPES[part.dtype], part.shape):
            raise FileError(f"the header gives {part.nbytes:,} bytes to {part}, which takes another number")
        source.require(base + stop)
    return _Placed(part, base + start)


def _are_sizes(items: list[Any]) -> bool:
    return all(type(each) is int and each >= 0 for each in items)


def _fit(shape: list[Any], axis: Any) -> bool:
    return _are_sizes([axis, *shape]) and axis < len(shape)


def _take_descriptions(metadata: dict[str, str]) -> dict[str, Any]:
    if _VERSION_KEY not in metadata and _ARRAYS_KEY not in metadata:
        return {}
    version = metadata.pop(_VERSION_KEY, None)
    if version is None or not re.fullmatch(r"[1-9]\d{0,8}", version):
        raise FileError(f"its metadata is damaged: {_VERSION_KEY} is {version!r}")
    if int(version) > VERSION:
        raise FileError(f"it has format version {version}, and this coopmat reads up to {VERSION}; upgrade coopmat")
    try:
        return {**json.loads(metadata.pop(_ARRAYS_KEY))}
    except (KeyError, ValueError, TypeError, RecursionError):
        raise FileError(f"its metadata is damaged: {_ARRAYS_KEY} is not a JSON object") from None


def _read_description(description: Any, tensors: Mapping[str, _Placed]) -> tuple[Packing, list[str]]:
    """With the name of the tensor that holds each part."""
    match description:
        case {"scheme": str(scheme), "shape": list(shape), "axis": axis, "parts": dict(names)} if _fit(shape, axis):
            packing = Packing(QuantScheme(scheme), tuple(shape), axis)
        case _:
            raise FileError("its metadata must give a scheme, a shape, one of that shape's axes, and parts")
    wanted = packing.parts()
    if names.keys() != wanted.keys():
        raise FileError(f"{scheme} has the parts {', '.join(wanted)}, but its metadata lists {', '.join(names)}")
    for kind, part in wanted.items():
        found = tensors.get(str(names[kind]))
        if found is None or found.part != part:
            actual = "is missing" if found is None else f"is {found.part}"
            raise FileError(f"as {scheme} of shape {shape}, its {kind} must be {part}, but {names[kind]!r} {actual}")
    return packing, [str(names[kind]) for kind in wanted]


def write(path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """Fetches each entry in turn, and keeps none."""
    if path.suffix.lower() == ".gguf":
        raise NamedFileError(f"{path}: coopmat reads GGUF, but writes safetensors; give the file another suffix")
    if _METADATA in entries or {_VERSION_KEY, _ARRAYS_KEY} & metadata.keys():
        raise OperandValueError(f"the name {_METADATA} and the keys {_VERSION_KEY} and {_ARRAYS_KEY} are reserved")
    names = _name_parts(entries)
    parts = {names[name][kind]: part for name, entry in entries.items() for kind, part in entry.parts.items()}
    # The format allows no gaps, so the widest types go first to be aligned.
    starts, size = {}, 0
    for name in sorted(parts, key=lambda name: -_alignment(parts[name])):
        starts[name], size = size, size + parts[name].nbytes
    descriptions = {
        name: {"scheme": str(form.scheme), "shape": form.shape, "axis": form.axis, "parts": names[name]}
        for name, (form, _) in entries.items()
        if isinstance(form, Packing)
    }
    header: dict[str, Any] = {_METADATA: {**metadata, _VERSION_KEY: str(VERSION), _ARRAYS_KEY: _compact(descriptions)}}
    for name, (dtype, shape, nbytes) in parts.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], starts[name] + nbytes]}
    with blame(path):
        text = _compact(header).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        if len(text) > _LONGEST_HEADER:
            raise FileError(f"its names and metadata take {len(text):,} bytes, of the {_LONGEST_HEADER:,} allowed")

    def put(file: IO[bytes], name: str) -> None:
        """A function of its own, so that one entry's data is freed before the next is fetched."""
        for part, data in zip(names[name].values(), map(bytes_of, entries[name].fetch()), strict=True):
            assert data.size == parts[part].nbytes
            file.seek(_LENGTH_BYTES + len(text) + starts[part])
            file.write(data.data)

    def fill(file: IO[bytes]) -> None:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in entries:
            put(file, name)

    write_file(path, fill)


def _compact(item: Any) -> str:
    return json.dumps(item, ensure_ascii=False, separators=(",", ":"))


def _alignment(part: Part) -> int:
    """The largest power of two up to 8 that divides its size, which its element's size does too."""
    return min(part.nbytes & -part.nbytes or 8, 8)


def _name_parts(entries: Mapping[str, Entry]) -> dict[str, dict[str, str]]:
    """For each entry, the tensor that holds each of its parts. The user's own names come first."""
    taken, names = set(entries), {}
    for name, entry in entries.items():
        names[name] = {kind: f"{name}.{kind}" if kind else name for kind in entry.parts}
        for kind in filter(None, entry.parts):
            while names[name][kind] in taken:
                names[name][kind] += "_"
            taken.add(names[name][kind])
    return names
