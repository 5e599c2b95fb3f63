"""Keeps the module names of earlier releases importable, since users' pickles hold them."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# An old module, and the module that holds its public classes and functions now.
MOVED = {
    "coopmat.api.kernel": "coopmat.launch.kernel",
    "coopmat.api.spec": "coopmat.launch.spec",
    "coopmat.lang.control": "coopmat.lang.trace.control",
    "coopmat.matmul.strategy": "coopmat.library.gemm.strategy",
}
_RETIRED_PACKAGE = "coopmat.matmul"


class _Importer:
    """Makes an old module, which looks its names up in the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MOVED or name == _RETIRED_PACKAGE:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            vars(module)["__getattr__"] = importlib.import_module(MOVED[module.__name__]).__getattribute__


sys.meta_path.append(_Importer())
