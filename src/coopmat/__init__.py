"""Write a tensor-core kernel once in Python, and run it on any GPU or CPU."""

import importlib as _importlib
import importlib.util as _util
import typing as _typing

# Imported now so that it notes the time, against which later edits to source files are judged.
from coopmat import edits as _edits  # noqa: F401
from coopmat import moved as _moved  # noqa: F401

if _typing.TYPE_CHECKING:
    from coopmat.lang import *  # noqa: F403
    from coopmat.public import *  # noqa: F403
else:
    # Old pickles import a package `coopmat.matmul`, and Python binds a package's name here when it is first
    # imported. Have that happen now, and undo it, or it would one day replace the function `matmul`.
    _importlib.import_module("coopmat.matmul")
    del matmul  # noqa: F821

    def _load() -> None:
        public = _importlib.import_module("coopmat.public")
        globals().update({name: getattr(public, name) for name in ("__all__", *public.__all__)})

    def _is_module(name: str) -> bool:
        return name.isidentifier() and _util.find_spec(f"coopmat.{name}") is not None

    def __getattr__(name: str) -> object:
        # `from coopmat import lang` asks here first, perhaps while the public names are being loaded.
        if name != "matmul" and not name.startswith("_") and _is_module(name):
            return _importlib.import_module(f"coopmat.{name}")
        if name == "__all__" or not name.startswith("_"):
            _load()
        if name not in globals():
            raise AttributeError(f"module 'coopmat' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return sorted({*globals()["__all__"], *(name for name in globals() if name.startswith("__"))})
