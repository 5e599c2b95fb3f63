"""Reads and writes single arrays, as .npy or safetensors files."""

from __future__ import annotations

import io
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from coopmat import dtypes
from coopmat.errors import CoopmatError, FileError

_SAFETENSORS = ".safetensors"
_SAFETENSORS_TYPES = {
    **{dtype.short_name.upper(): dtype for dtype in dtypes.ALL if dtype is not dtypes.tfloat32},
    "F8_E4M3": dtypes.float8_e4m3,
    "F8_E5M2": dtypes.float8_e5m2,
}


def _split(argument: str | Path) -> tuple[Path, str]:
    stem, separator, name = str(argument).partition(f"{_SAFETENSORS}:")
    return Path(stem + _SAFETENSORS if separator else argument), name


def read_array(argument: str) -> NDArray[Any]:
    """`file.npy`, `file.safetensors`, or `file.safetensors:name` where the file holds several."""
    path, name = _split(argument)
    try:
        array = _read_safetensors(path, name) if path.suffix.lower() == _SAFETENSORS else _read_npy(path)
        dtypes.as_dtype(array.dtype)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from None
    except (CoopmatError, ValueError, MemoryError) as error:
        raise FileError(f"{path}: {' '.join(str(error).split())}") from None
    return array


def _read_npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            version = np.lib.format.read_magic(file)
        except ValueError:
            raise FileError("it is not a .npy file (a pickle or an .npz archive is not read)") from None
        reader = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        try:
            shape, _, dtype = reader(file)
        except Exception as error:  # the header is Python text, and its parser raises many kinds
            raise FileError(f"its header is truncated, or names an unknown element type ({error})") from None
        if dtype.hasobject:
            raise FileError("it holds pickled objects, which are not read; save an array of numbers")
        if dtype.kind == "V" and not dtype.names:
            raise FileError(f"its element type {dtype} is unknown; .npy cannot name bf16 or fp8, so use safetensors")
        missing = file.tell() + int(np.prod(shape, dtype=object)) * dtype.itemsize - path.stat().st_size
        if missing > 0:
            raise FileError(f"it is truncated: shape {shape} of {dtype} needs {missing:,} more bytes")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_safetensors(path: Path, name: str) -> NDArray[Any]:
    import safetensors

    with path.open("rb") as file:
        try:
            # The library checks the header against the file; its NumPy reader cannot give fp8.
            with safetensors.safe_open(path, "numpy") as checked:  # type: ignore[no-untyped-call, unused-ignore]
                names = checked.keys()
        except safetensors.SafetensorError as error:
            raise FileError(f"it is truncated, or not a safetensors file ({error})") from None
        if name not in names and (name or len(names) != 1):
            raise FileError(f"name one of its {len(names)} tensors as {path}:NAME ({', '.join(names[:8])})")
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name or names[0]]
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise FileError(f"element type {entry['dtype']} is not supported")
        start, stop = entry["data_offsets"]
        data = np.fromfile(file, np.uint8, stop - start, offset=start)
        return data.view(_SAFETENSORS_TYPES[entry["dtype"]].numpy).reshape(entry["shape"])


def check_destination(path: Path) -> None:
    """Finds what it can before any work is done."""
    if not path.absolute().parent.is_dir() or path.is_dir():
        raise FileError(f"{path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")


def check_array_destination(argument: Path, dtype: dtypes.DType) -> None:
    path, _ = _split(argument)
    check_destination(path)
    if path.suffix.lower() not in ("", ".npy", _SAFETENSORS):
        raise FileError(f"{path}: an array is written as .npy or {_SAFETENSORS}")
    if dtype.numpy.type.__module__ != "numpy" and path.suffix.lower() != _SAFETENSORS:
        raise FileError(f"{path}: .npy cannot name {dtype}; write a {_SAFETENSORS} file, or pass --out-dtype f32")


def write_array(argument: Path, array: NDArray[Any]) -> None:
    path, name = _split(argument)
    if path.suffix.lower() != _SAFETENSORS:
        write_file(path, lambda file: np.save(file, array, allow_pickle=False))
        return
    if name and path.exists():  # which may hold other tensors
        raise FileError(f"{path}: it exists, and would be replaced whole; choose a new file")
    import safetensors.numpy

    write_file(path, lambda file: file.write(safetensors.numpy.save({name or "c": np.asarray(array, order="C")})))


def write_file(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """The file is either whole or as it was."""
    try:
        final = path.resolve()
        if final.exists() and not final.is_file():  # a device or a pipe cannot be replaced
            fill(buffer := io.BytesIO())
            path.write_bytes(buffer.getvalue())
            return
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".coopmat-") as folder:
            draft = Path(folder, final.name)
            with draft.open("wb") as file:
                fill(file)
            if final.exists():
                draft.chmod(final.stat().st_mode)
            os.replace(draft, final)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from None
