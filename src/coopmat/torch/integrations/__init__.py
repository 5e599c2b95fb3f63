"""Teaches Transformers and accelerate about quantized weights, whether they are imported before coopmat or after."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module of theirs, and ours that extend it when imported.
_EXTENSIONS = {"transformers.modeling_utils": ("quantizer", "attending"), "accelerate": ("offloading",)}


def _extend(name: str) -> None:
    try:
        for each in _EXTENSIONS[name]:
            importlib.import_module(f"{__name__}.{each}")
    except (ImportError, AttributeError) as error:  # their import must not fail for our sake
        warnings.warn(
            f"coopmat cannot extend this version of {name.partition('.')[0]} ({error}), so do not save or load "
            'quantized models with it; `pip install ".[transformers]"` in a clone of coopmat installs one that it can',
            stacklevel=2,
        )


class _Finder:
    """Finds those modules as the others would, and extends each once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _EXTENSIONS:
            return None
        found = (
            each.find_spec(name, path, target)
            for each in sys.meta_path
            if each is not self and hasattr(each, "find_spec")
        )
        spec = next(filter(None, found), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_extend(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve others too
                    _extend(name)

            spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in [each for each in _EXTENSIONS if each in sys.modules]:
        _extend(name)
