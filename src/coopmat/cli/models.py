"""What `coopmat quantize` knows of a model's folder. It has no model to ask, so it goes by names.

A wrong guess costs only size or speed: a model takes any weight quantized or dense, and along either axis.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coopmat import drafts
from coopmat.cli import outputs
from coopmat.errors import FileError
from coopmat.files import folders, importers, safetensors_files, states
from coopmat.files.disk import blame
from coopmat.files.entries import Entry, Packing

_EMBEDDING = re.compile(r"(^|\.)(\w*embed(?!_out)\w*|\w*_emb|wte|wpe|shared)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|predictions\.decoder)\.weight$")
_NOT_A_LAYER = re.compile(r"(^|\.)(gate|router|\w*bias)\.weight$")
# The kinds of model that store some weights as [K, N], and those weights.
_TRANSPOSED = {
    r"gpt2|openai-gpt|imagegpt|decision_transformer": r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$",
    r"gpt_oss|llama4.*|aria.*": r"\.experts\.(gate_up_proj|down_proj|fc\d\.weight)$",
}
_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|gguf)(\.index\.json)?"
)
_OWN_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SHARD_BYTES = 5_000_000_000


class Model:
    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, folders.read_json(folder / folders.CONFIG)
        self._quantization = folders.quantization_of(folder)

    def is_embedding(self, name: str) -> bool:
        """Or a head that is tied to one."""
        return bool(_EMBEDDING.search(name) or (_HEAD.search(name) and self._config.get("tie_word_embeddings")))

    def is_layer(self, name: str, rank: int) -> bool:
        return "expert" in name if rank == 3 else name.endswith("weight") and not _NOT_A_LAYER.search(name)

    def is_transposed(self, name: str) -> bool:
        kind = str(self._config.get("model_type"))
        return any(re.fullmatch(kinds, kind) and re.search(names, name) for kinds, names in _TRANSPOSED.items())

    def as_the_model_has(self, name: str, entry: Entry) -> Entry:
        """Its transpose, if its makers stored as [N, K] what the model has as [K, N]."""
        turned = self._quantization.get("quant_method") in importers.STORE_AS_LINEAR and self.is_transposed(name)
        if not turned or not isinstance(entry.form, Packing) or len(entry.form.shape) != 2:
            return entry
        return entry._replace(form=states.Label(entry.form.scheme, entry.form.shape, transposed=True).packing)

    def write(self, folder: Path, entries: Mapping[str, Entry], settings: Mapping[str, Any]) -> None:
        """With the model's other files, such as its tokenizer's. Nothing there changes until all are written."""
        quantization = {"quant_method": folders.METHOD, **settings}
        quantization["converted_names"] = bool(self._quantization.get("converted_names"))
        config = {key: item for key, item in self._config.items() if key != "compression_config"}
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = {
                key: item for key, item in config["text_config"].items() if key != "quantization_config"
            }
        copied = [each for each in self._folder.iterdir() if each.is_file() and not _OTHER_WEIGHTS.fullmatch(each.name)]

        def fill(draft: Path) -> None:
            for path in (
                each for each in copied if each.name not in folders.SETTINGS and not each.name.startswith(".")
            ):
                shutil.copyfile(path, draft / path.name)
            _write_json(draft / folders.CONFIG, config | {"quantization_config": quantization} | folders.GUARD)
            _write_shards(draft, entries)
            folder.mkdir(exist_ok=True)
            new = sorted(draft.iterdir())
            stale = [each for each in folder.iterdir() if _OWN_WEIGHTS.fullmatch(each.name)]
            for path in (*stale, *(folder / each.name for each in new)):
                drafts.check_writable(path)
            for path in stale:
                path.unlink()
            for path in new:
                path.replace(folder / path.name)

        with blame(folder):
            drafts.in_folder(folder if folder.exists() else folder.parent, fill)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _write_shards(folder: Path, entries: Mapping[str, Entry]) -> None:
    shards: list[dict[str, Entry]] = [{}]
    size = 0
    for name, entry in entries.items():
        if size and size + entry.nbytes > _SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1] |= states.scatter(name, entry)
        size += entry.nbytes
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for name, shard in zip(names if len(shards) > 1 else [folders.WEIGHTS], shards, strict=True):
        safetensors_files.write(folder / name, shard, {"format": "pt"})
    if len(shards) > 1:
        files = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        total = sum(entry.nbytes for shard in shards for entry in shard.values())
        _write_json(folder / f"model{folders.INDEX_SUFFIX}", {"metadata": {"total_size": total}, "weight_map": files})


def check_destination(folder: Path, given: Mapping[str, Entry], *, force: bool) -> None:
    """It must be new, empty, or what quantizing these tensors made before."""
    with blame(folder):
        if folder.exists() != folder.is_dir() or not folder.absolute().parent.is_dir():
            raise FileError("it is not a folder" if folder.exists() else "its folder does not exist")
        if force or not folder.exists() or not any(folder.iterdir()):
            return
        if folders.quantization_of(folder).get("quant_method") != folders.METHOD:
            raise FileError("it holds other files, which could be lost; pass --force")
        outputs.check_earlier_output(folder, folders.read(folder)[0], given)
