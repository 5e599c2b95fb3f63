"""A model's folder, as Transformers lays one out: a configuration, and weights that may be in shards."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coopmat.errors import FileError
from coopmat.files import importers, safetensors_files, states
from coopmat.files.disk import Source, blame
from coopmat.files.entries import Entry

CONFIG, WEIGHTS, INDEX_SUFFIX = "config.json", "model.safetensors", ".safetensors.index.json"
# The quantization method of the folders that coopmat writes.
METHOD = "coopmat"
# Transformers skips a method that it does not know, and would run on random weights. It does refuse a configuration
# that names anything but a safetensors file as its weights, and it quotes the name.
GUARD = {"transformers_weights": "a model quantized by coopmat, which loads after `import coopmat.torch`"}

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5,6})\.safetensors")
# Where tools that predate `quantization_config` keep their settings.
SETTINGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with blame(path):
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise FileError(f"it is not JSON ({error})") from None
        if not isinstance(content, dict):
            raise FileError("it is not a JSON object")
    return content


def quantization_of(folder: Path) -> dict[str, Any]:
    """What its configuration says of how its weights were quantized."""
    config = read_json(folder / CONFIG)
    for holder in (config, config.get("text_config")):
        if isinstance(holder, dict) and (
            found := holder.get("quantization_config") or holder.get("compression_config")
        ):
            if not isinstance(found, dict):
                raise FileError(f"its quantization_config is {found!r}, and not a JSON object")
            return found
    settings = ((method, read_json(folder / name)) for name, method in SETTINGS.items())
    return next(({"quant_method": method, **found} for method, found in settings if found), {})


def read_index(path: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    names = read_json(path).get("weight_map")
    with blame(path):
        if not isinstance(names, dict) or not all(isinstance(each, str) for each in names.values()):
            raise FileError("it has no weight_map from tensors to files")
        if outside := next((each for each in names.values() if Path(each).anchor or ".." in Path(each).parts), None):
            raise FileError(f"it names {outside!r}, which is outside its folder")
    return {tensor: path.parent / file for tensor, file in names.items()}


def find_weights(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """Its safetensors files, and what its index says if it has one."""
    indices = sorted(folder.glob(f"*{INDEX_SUFFIX}"), key=lambda path: path.name != f"model{INDEX_SUFFIX}")
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS], {}
    if len(indices) == 1 or (indices and indices[0].name == f"model{INDEX_SUFFIX}"):
        index = read_index(indices[0])
        return sorted(set(index.values())), index
    files = sorted(folder.glob("*.safetensors"))
    models = {match.groups() if (match := _SHARD_NAME.fullmatch(each.name)) else (each.name, "") for each in files}
    if len(models) != 1:
        found = (
            f"holds several models ({', '.join(each.name for each in files[:4])})"
            if files
            else "has no safetensors files"
        )
        raise FileError(f"it is a folder that {found}; name one file")
    ((stem, count),) = models
    return [folder / f"{stem}-{number + 1:05}-of-{count}.safetensors" for number in range(int(count or 0))] or files, {}


def read_shards(
    files: Sequence[Path], quantization: Mapping[str, Any], index: Mapping[str, Path] | None = None
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries of one model, whose quantized weights may have parts in several files; and the files' metadata."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for path in files:
        with blame(path):
            if not path.exists():
                raise FileError(f"it is missing, and is one of the model's {len(files)} files")
            found, own = safetensors_files.read(Source(path))
            if twice := found.keys() & entries.keys():
                raise FileError(f"its tensor {min(twice)!r} is in an earlier file too")
            for name in (name for name, file in (index or {}).items() if file == path and name not in found):
                if not any(name.startswith(f"{each}.") for each in found):  # a part of a quantized array
                    raise FileError(f"it lacks {name!r}, which the index places there")
        entries, metadata = entries | found, own | metadata
    with blame(files[0].parent):
        entries = states.gather(entries, whole=True)
        if quantization and quantization.get("quant_method") != METHOD:
            entries = importers.translate(entries, quantization)
    return entries, metadata


def read(folder: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    files, index = find_weights(folder)
    if not files:
        raise FileError("its index lists no files")
    return read_shards(files, quantization_of(folder), index)
