"""`save` and `load`."""

from __future__ import annotations

import copy
import difflib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from coopmat import runtime
from coopmat.errors import FileError, OperandTypeError
from coopmat.files import folders, safetensors_files, states
from coopmat.files.disk import Source, as_path, blame, check_destination
from coopmat.files.entries import Entry, entry_of
from coopmat.runtime import Device


class MissingTensorError(FileError, KeyError):
    """A file has no tensor of that name."""

    __str__ = FileError.__str__  # a KeyError would quote it


class Checkpoint(Mapping[str, Any]):
    """A file's arrays by name. Each look-up reads one anew, into memory of its own."""

    def __init__(
        self, path: Path, entries: Mapping[str, Entry | FileError], metadata: dict[str, str], device: Device
    ) -> None:
        self._path, self._entries, self._metadata, self._device = path, entries, metadata, device

    def __repr__(self) -> str:
        return f"<coopmat file {self._path}, with {len(self)} arrays>"

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's own. GGUF's numbers and lists are given as JSON."""
        return MappingProxyType(self._metadata)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        entry = self._entry(name)
        with blame(self._path, name):
            return entry.array(self._device)

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            hints = [f"; did you mean {each!r}?" for each in difflib.get_close_matches(str(name), self._entries, 1)]
            raise MissingTensorError(f"{self._path}: it has no tensor named {name!r}{''.join(hints)}")
        with blame(self._path, name):
            if isinstance(entry := self._entries[name], FileError):
                raise copy.copy(entry)
        return entry


def load(path: str | os.PathLike[str], *, device: str | Device | None = None) -> Checkpoint:
    """A read-only mapping from the names in a safetensors or GGUF file, or a model's folder, to arrays.

    Only the header is read now. Each array is read when it is looked up, onto `device` or else the CPU.
    """
    path, chosen = as_path(path), runtime.device(device or "cpu")
    with blame(path):
        if path.is_dir():
            return Checkpoint(path, *folders.read(path), chosen)
        source = Source(path)
        if source.read(0, min(source.size, 4)).tobytes() != b"GGUF":
            entries, metadata = safetensors_files.read(source)
            return Checkpoint(path, states.gather(entries, whole=False), metadata, chosen)
        if importlib.util.find_spec("gguf") is None:
            raise FileError('it is a GGUF file, which needs an extra: `pip install ".[gguf]"` in a clone of coopmat')
        from coopmat.files import gguf_files

        return Checkpoint(path, *gguf_files.read(source), chosen)


def save(path: str | os.PathLike[str], arrays: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None) -> None:
    """Writes quantized and plain arrays, of any framework and device, as one safetensors file.

    The file is replaced whole or not at all. What `load` gave is copied one array at a time, with its metadata
    unless other `metadata` is given.
    """
    path = as_path(path)
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise OperandTypeError('save takes a mapping from strings to arrays, such as {"weight": w}')
    if metadata is None:
        metadata = arrays.metadata if isinstance(arrays, Checkpoint) else {}
    if not isinstance(metadata, Mapping) or not all(isinstance(each, str) for each in (*metadata, *metadata.values())):
        raise OperandTypeError("metadata must be a mapping from strings to strings")
    check_destination(path)
    if isinstance(arrays, Checkpoint):
        entries = {name: arrays._entry(name) for name in arrays}
    else:
        entries = {name: entry_of(name, value) for name, value in arrays.items()}
    safetensors_files.write(path, entries, metadata)
