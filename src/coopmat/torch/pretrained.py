"""Loads a Transformers model, however its checkpoint was quantized."""

from __future__ import annotations

import copy
import importlib.util
import os
from pathlib import Path
from typing import Any

from coopmat.errors import FileError, InvalidConfigError, UnavailableError
from coopmat.files import folders, importers
from coopmat.files.disk import blame
from coopmat.quant.scheme import QuantScheme

# The options that say where files come from, and so apply to the configuration too.
_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError('this needs Transformers: `pip install ".[transformers]"` in a clone of coopmat')


def _class_of(config: Any) -> Any:
    import transformers

    for name in getattr(config, "auto_map", None) or ():  # the model's code is in its folder
        if name.startswith("AutoModelFor") and not any(
            hasattr(transformers, each) for each in config.architectures or ()
        ):
            return getattr(transformers, name)
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    tables = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    usual = (
        table[type(config)] for table in tables[:: -1 if config.is_encoder_decoder else 1] if type(config) in table
    )
    return next(filter(None, named), None) or next(usual, transformers.AutoModel)


def _take_quantization(config: Any, folder: Path) -> dict[str, Any]:
    """Out of the configuration, where Transformers would look for its makers' kernels."""
    found = None
    for holder in (config, config.get_text_config(decoder=True)):
        found = vars(holder).pop("quantization_config", None) or found
    with blame(folder):
        stored = (
            dict(found if isinstance(found, dict) else found.to_dict()) if found else folders.quantization_of(folder)
        )
        if stored and stored.get("quant_method") != folders.METHOD:
            importers.method_of(stored)
    return stored


def _find_gguf(name: str, file: str | os.PathLike[str], hub: dict[str, Any]) -> Path:
    from transformers.utils import cached_file

    try:
        return Path(file if os.path.isfile(file) else cached_file(name, os.fspath(file), **hub))
    except OSError as error:
        raise FileError(f"{file}: {error}") from None


def _read_config(place: Any, options: dict[str, Any], **source: Any) -> tuple[Any, dict[str, Any]]:
    """With the options that are not its own fields, as Transformers' Auto classes part them."""
    from transformers import AutoConfig

    kept = {
        key: each for key, each in options.items() if key in (*_OF_THE_HUB, "dtype", "torch_dtype", "trust_remote_code")
    }
    others = {key: each for key, each in options.items() if key not in kept or key == "trust_remote_code"}
    config, unused = AutoConfig.from_pretrained(place, return_unused_kwargs=True, **source, **others)
    return config, {key: each for key, each in unused.items() if key in options} | kept


def from_pretrained(
    name_or_folder: str | os.PathLike[str], scheme: QuantScheme | str | None = None, **options: Any
) -> Any:
    """The model that a checkpoint's configuration names, on our layers. `options` are Transformers' own.

    Weights that are quantized already stay as they are. A `scheme` quantizes the others, each as it is read.
    """
    require_transformers()
    from transformers import PreTrainedConfig

    from coopmat.torch.integrations.quantizer import CoopmatConfig

    own = options.pop("quantization_config", None)
    if own is not None and (scheme is not None or not isinstance(own, CoopmatConfig)):
        raise InvalidConfigError("give either a scheme, or a CoopmatConfig as quantization_config")
    own = CoopmatConfig(scheme) if own is None else copy.copy(own)
    name, hub = os.fspath(name_or_folder), {key: options[key] for key in _OF_THE_HUB if key in options}
    if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
        raise FileError(f"{name}: it is not a model's folder")
    if (file := options.pop("gguf_file", None)) is not None:
        own._gguf = _find_gguf(name, file, hub)
    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(config)
    elif own._gguf is None or config is not None:
        config, options = _read_config(config or name, options, **hub)
    else:
        from coopmat.torch.integrations import gguf_models

        options = gguf_models.sizes(own._gguf) | options
        config, options = _read_config(own._gguf.parent, options, gguf_file=own._gguf.name)
    own._stored = _take_quantization(config, Path(name, hub.get("subfolder") or ""))
    if own._gguf is not None:
        own._stored, options = {}, options | {"state_dict": {}}
    return _class_of(config).from_pretrained(
        None if own._gguf else name, config=config, quantization_config=own, **options
    )
