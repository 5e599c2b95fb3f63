"""What a Python object holds, whatever its type.

That is its attributes, and whatever a class written in C keeps out of sight. The second part is found through the
protocols that every such class shares, so a type that is not named here is still seen.
"""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
import functools
import gc
import hashlib
import io
import logging
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from inspect import ismemberdescriptor
from types import BuiltinFunctionType, CellType, GeneratorType, SimpleNamespace, WrapperDescriptorType
from typing import Any, TypeVar

import numpy as np

from coopmat.cache import Bounded
from coopmat.dtypes import DType
from coopmat.lang.context import is_standard
from coopmat.lang.values import Traced
from coopmat.targets import MmaConfig, Target

T = TypeVar("T")

# Immutable, and equal only if they trace alike.
PLAIN = frozenset({bool, int, str, bytes, type(None), type(Ellipsis), DType, MmaConfig, Target})
# Stands for an attribute, an item or a variable that has no value.
MISSING: Any = type("Missing", (), {})()

# The code of every function that `functools.singledispatch` makes.
DISPATCHER = functools.singledispatch(lambda _: None).__code__  # type: ignore[attr-defined]

# Like Python's own, their code and constants do not change while a program runs.
_STABLE_PACKAGES = frozenset({"coopmat", "cupy", "jax", "jaxlib", "ml_dtypes", "numpy", "torch"})
# Nothing that these hold decides a result.
_INERT = (logging.Filterer, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock()), np.ufunc)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LONGEST_KEPT = 256


def is_stable(module: object) -> bool:
    return isinstance(module, str) and (module.partition(".")[0] in _STABLE_PACKAGES or is_standard(module))


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "coopmat"


def for_each_type(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Remembers a fact about a class, without keeping the class alive."""
    known: Bounded[T] = Bounded(2048)

    @functools.wraps(function)
    def find(kind: type) -> T:
        found = known.get(key := weakref.ref(kind), MISSING)
        if found is MISSING:
            known.put(key, found := function(kind))
        return found

    return find


@for_each_type
def is_stable_type(kind: type) -> bool:
    # A class that is made by `exec`, `type` or `make_dataclass` may claim one of these modules.
    if kind.__module__ in ("abc", "builtins", "types") and kind.__flags__ & _HEAP_TYPE:
        return vars(sys.modules[kind.__module__]).get(kind.__name__) is kind or is_native(kind)
    return is_stable(kind.__module__)


@for_each_type
def is_native(kind: type) -> bool:
    """Whether it has a base that is written in C, so that an instance is more than its attributes."""
    bases = (base for base in kind.__mro__[:-1] if base is not SimpleNamespace and base.__module__ != "typing")
    return any(map(_is_written_in_c, bases))


def _is_written_in_c(kind: type) -> bool:
    return bool(
        not kind.__flags__ & _HEAP_TYPE
        or kind.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
        or isinstance(vars(kind).get("__init__"), WrapperDescriptorType)
    )


@for_each_type
def is_value(kind: type) -> bool:
    """Whether Python's library hashes it by value, as it does a path or a fraction. Its attributes are only caches."""
    is_hashed = class_member(kind, "__hash__") not in (None, object.__hash__)
    has_value = is_hashed and class_member(kind, "__eq__") is not object.__eq__
    return has_value and is_standard(str(kind.__module__)) and is_stable_type(kind) and not is_native(kind)


@for_each_type
def is_inert(kind: type) -> bool:
    return issubclass(kind, _INERT) or str(kind.__module__).startswith("coopmat.runtime")


@for_each_type
def _slots(kind: type) -> tuple[str, ...]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return tuple(name for name, member in members if ismemberdescriptor(member) and class_member(kind, name) is member)


@for_each_type
def _derived(kind: type) -> frozenset[str]:
    """The attributes of one of our classes that only cache a property. A user may assign to theirs."""
    members = (each for base in kind.__mro__ if is_ours(base.__module__) for each in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))


def _dictionary(item: Any) -> Any:
    try:
        return item.__dict__ if isinstance(item, threading.local) else object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}


def attributes_of(item: object) -> dict[str, object]:
    """An instance's own. None of its class's code runs."""
    found = dict(_dictionary(item))
    for name in _slots(kind := type(item)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(item, name)
    for name in _derived(kind):
        found.pop(name, None)
    return found


def class_member(kind: type, name: str) -> Any:
    """As it stands in the class or a base, with no descriptor applied."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def referent_of(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__
    except ReferenceError:
        return None


def digest(data: Any) -> bytes:
    """Of any contiguous buffer. A key that held the bytes would keep a copy of a user's weights."""
    view = memoryview(data)
    return view.tobytes() if view.nbytes <= _LONGEST_KEPT else hashlib.sha256(view).digest()


def is_tensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(item: object) -> bool:
    """Ours or any framework's."""
    return _is_array_type(type(item))


@for_each_type
def _is_array_type(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if is_stable(base.__module__))
    found = any({"__array__", "__dlpack__"} & vars(base).keys() for base in bases)
    return found and not issubclass(kind, np.generic | Traced)


def _elements(array: Any) -> Hashable:
    """Version counters miss writes through `.data`, NumPy or a fused optimizer, so only the elements will do."""
    if is_tensor(array):
        return str(array.dtype), tuple(array.shape), str(array.device), _tensor_elements(array)
    if not isinstance(array, np.ndarray):
        array = array.get() if hasattr(array, "get") else np.asarray(array)
    data = np.ascontiguousarray(array).reshape(-1)
    return array.dtype, array.shape, None if array.dtype.hasobject else digest(data.view(np.uint8))


def _tensor_elements(tensor: Any) -> Hashable:
    torch = sys.modules["torch"]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        # Nothing may be read now, and a graph is captured after a first run.
        last: Hashable = _last_read().get(tensor, object())
        return last
    try:
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
        found = digest(dense.reshape(-1).contiguous().view(torch.uint8).numpy())
    except (RuntimeError, TypeError):  # a subclass, which holds its elements in attributes
        found = b""
    if tensor.is_cuda:
        _last_read()[tensor] = found
    return found


@functools.cache
def _last_read() -> Any:
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def hidden_state(item: Any) -> tuple[Hashable, list[Any]]:
    """For an instance of a native class: something that changes when it does, and the objects that it refers to.

    The first is None if Python cannot see into it, and then only its identity tells it from another.
    """
    if type(item) in weakref.ProxyTypes:
        return (), [referent_of(item)]
    if is_array(item):
        holds_objects = isinstance(item, np.ndarray) and item.dtype.hasobject
        return _elements(item), item.reshape(-1).tolist() if holds_objects else []
    if isinstance(item, ContextVar | weakref.ref | CellType):
        value = cell_value(item) if isinstance(item, CellType) else item() if callable(item) else _context_value(item)
        return (), [value]
    if isinstance(item, threading.local):
        return (), []
    if isinstance(item, GeneratorType) and item.gi_frame is not None:
        return (item.gi_code, item.gi_frame.f_lasti), _referents(item)
    if isinstance(item, io.IOBase) and not isinstance(item, io.StringIO | io.BytesIO):
        return (weakref.ref(item), None if item.closed or item.writable() else _fields(item)), []
    with contextlib.suppress(TypeError, ValueError, BufferError):
        view = memoryview(item)
        return (view.format, view.shape, digest(view if view.c_contiguous else view.tobytes())), []
    if (isinstance(item, Iterator) and not isinstance(item, io.IOBase)) or type(item).__module__ == "itertools":
        return _fields(item), _referents(item)
    return _pickled(item), _referents(item)


def _context_value(variable: Any) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _fields(item: object) -> bytes:
    """The bytes of its C structure. Nothing else shows the position of an iterator such as `itertools.cycle`."""
    base = next(each for each in type(item).__mro__ if _is_written_in_c(each))
    return ctypes.string_at(id(item) + object.__basicsize__, base.__basicsize__ - object.__basicsize__)


def _pickled(item: Any) -> bytes | None:
    """Without its class, which may be one that cannot be imported."""
    for base in (int, float, complex, str, bytes):
        if isinstance(item, base):
            return digest(base.__repr__(item).encode())
    try:
        recipe = copyreg.dispatch_table.get(type(item), lambda each: each.__reduce_ex__(2))(item)
        if not isinstance(recipe, str):
            recipe = [each for each in recipe[1] if each is not type(item)], recipe[2:3]
        return digest(pickle.dumps(recipe))
    except Exception:
        return None


def _referents(item: object) -> list[Any]:
    own = {id(type(item)), id(_dictionary(item))}
    return [each for each in gc.get_referents(item) if id(each) not in own]
