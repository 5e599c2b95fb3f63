"""Keeps the module names of earlier releases importable, since users' pickles hold them."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# An old module, and the module that holds its public classes and functions now.
MOVED = {
    **{
        f"coopmat.api.{name}": f"coopmat.launch.{name}"
        for name in ("dlpack", "frameworks", "kernel", "manifest", "numbers", "placement", "repeats", "spec")
    },
    "coopmat.lang.control": "coopmat.lang.trace.control",
    "coopmat.matmul.precision": "coopmat.library.gemm.precision",
    "coopmat.matmul.problem": "coopmat.library.gemm.problem",
    "coopmat.matmul.epilogue": "coopmat.library.gemm.epilogue",
    "coopmat.matmul.strategy": "coopmat.library.gemm.strategy",
}
# An old plan holds its kernels' parts, which it no longer needs. Every name in these modules is `Retired`.
RETIRED = {
    *("coopmat.api.repeats", "coopmat.lang.fingerprint", "coopmat.lang.watch"),
    *(f"coopmat.matmul.matvec{name}" for name in ("", ".base", ".coalesced", ".fragments", ".simple")),
    *(
        f"coopmat.matmul.{name}"
        for name in """
            algorithm copying direct joins launches loops multipliers packed panels partials patterns pipeline readers
            repacking request runs scaled schedule sliced stages streamed tiles warpgroups writers
        """.split()  # noqa: SIM905
    ),
}
_OLD_PACKAGE = "coopmat.matmul"


class Retired:
    """Stands for an object of a class that is gone. It keeps its attributes, or its `items` if it was a tuple."""

    items: tuple[object, ...]

    def __new__(cls, *items: object) -> Retired:
        record = super().__new__(cls)
        record.items = items
        return record


def _retired(name: str) -> type[Retired]:
    if name.startswith("__"):
        raise AttributeError(name)
    return Retired


class _Importer:
    """Makes an old module, which looks its names up in the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MOVED or name in RETIRED or name == _OLD_PACKAGE:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            vars(module)["__getattr__"] = importlib.import_module(MOVED[module.__name__]).__getattribute__
        elif module.__name__ in RETIRED:
            vars(module)["__getattr__"] = _retired


sys.meta_path.append(_Importer())
