"""The whole search: from a call to all that it reads, including the objects that are read whole."""

from __future__ import annotations

import enum
import functools
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from coopmat.lang.trace.objects import (
    DISPATCHER,
    attributes_of,
    hidden_state,
    is_array,
    is_inert,
    is_native,
    is_ours,
    is_stable,
    is_stable_type,
    is_tensor,
    is_value,
)
from coopmat.lang.trace.reads import tape as tapes
from coopmat.lang.trace.reads.lookups import Globals, Lookups, TooFarError
from coopmat.lang.trace.reads.observer import CACHED, CONTAINERS, Known, is_analysed, is_installed, is_library
from coopmat.lang.values import Traced

# Code that has one of these names may look up names that it does not spell.
_REFLECTIVE = {"__dict__", "attrgetter", "dir", "eval", "getattr", "getmembers", "methodcaller", "vars"}
# Code that has one of these may make an instance of a class that it does not name.
_CONSTRUCTING = {"__class__", "__init__", "_replace", "copy", "deepcopy", "replace", "type"}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__"}
# Code that has one of these may reach a module's tensors without naming them.
_LISTING = {"_buffers", "_parameters", "buffers", "named_buffers", "named_parameters", "parameters", "state_dict"}
_SMALL_TENSOR = 1 << 10
# What a `deque` and a `defaultdict` hold beside their members.
_EXTRA = ((deque, "maxlen"), (defaultdict, "default_factory"))


def find_reads(
    function: Any,
    arguments: Sequence[Any] | None = None,
    keywords: Mapping[str, Any] | None = None,
    *,
    importing: bool = False,
) -> Reads:
    """What `function(*arguments, **keywords)` can read. With no `arguments`, its callers are unknown.

    `importing` allows it to import the modules that the code will.
    """
    try:
        return Reads(function, arguments, keywords or {}, importing, is_thorough=True)
    except TooFarError:
        return Reads(function, arguments, keywords or {}, importing, is_thorough=False)


class Reads(Lookups):
    """Unless it `is_thorough`, the classes and globals of installed packages count as stable; their objects do not.

    An object that is read whole brings in all the methods of its class, and those of a large framework lead everywhere.
    """

    def __init__(
        self,
        function: Any,
        arguments: Sequence[Any] | None,
        keywords: Mapping[str, Any],
        importing: bool,
        is_thorough: bool,
    ) -> None:
        super().__init__([function, *(arguments or ()), *keywords.values()], importing, is_thorough)
        # The classes and modules that are read whole.
        self._namespaces: list[Known] = []
        # By id, the classes that code gets hold of, and their bases.
        self._called: set[int] = set()
        # The large tensors of PyTorch's modules, with their names.
        self._weights: list[tuple[str, Known]] = []
        callee, *given = ([self._meet(slot)] for slot in range(len(self.tape.values)))
        count = len(given) - len(keywords)
        named = dict(zip(keywords, given[count:], strict=True))
        self.use(self.call(callee, given[:count], named, is_open=arguments is None))
        self._finish()

    def _finish(self) -> None:
        searched: dict[int | None, set[str]] = {}
        while True:
            while self._pending:
                self._read_whole(self._pending.pop())
            self.use(each for each in self._indexed if each.slot in self._written_to)
            is_listed = not (_REFLECTIVE | _LISTING).isdisjoint(self.names)
            self.use(known for name, known in self._weights if is_listed or name in self.names)
            for space in list(self._namespaces):
                done = searched.setdefault(space.slot, set())
                for name in _relevant(space.value, self.names, self._may_construct(space)):
                    if name not in done:
                        done.add(name)
                        self._note(space.value if isinstance(space.value, type) else vars(space.value), name)
                        member = self._read(space, ("own", name), functools.partial(_own_member, name))
                        # A class method is handed its class.
                        self.use([member, space] if isinstance(member.value, classmethod) else [member])
            if not self._pending:
                break
        names = dict(self.names)
        for space in self._namespaces:
            self._guard(space, "names", functools.partial(_relevant, names=names, builds=self._may_construct(space)))
        # No code names these, and reading a whole model at every call would take seconds.
        for _, known in self._weights:
            if known.slot is not None and known.slot not in self._whole:
                self.tape.keep(known.slot, _version)

    def _may_construct(self, space: Known) -> bool:
        """A class that is met only through its instances is not called, so what its constructor reads is left out."""
        return id(space.value) in self._called or not _CONSTRUCTING.isdisjoint(self.names)

    def _read_whole(self, known: Known) -> None:
        item = known.value
        assert known.slot is not None
        if tapes.is_flat(item):
            self.tape.keep(known.slot)
            return
        kind = self._type(known)
        if isinstance(item, ModuleType | type | Globals):
            self._called.update(map(id, item.__mro__ if isinstance(item, type) else ()))
            self._read_namespace(known)
        elif kind is FunctionType:
            self._read_function(known)
        elif kind in (MethodType, functools.partial):
            self.use(self.call([known], [], {}, is_open=True))
        elif kind in (BuiltinFunctionType, MethodWrapperType):
            self._guard(known, "name", attrgetter("__qualname__"))
            self.use([self._field(known, "__self__")])
        elif kind in (property, staticmethod, classmethod):
            self.use(self._field(known, name) for name in (("fget", "fset") if kind is property else ("__func__",)))
        elif kind is CACHED or (is_ours(kind.__module__) and "__wrapped__" in attributes_of(item)):
            self.use([self._field(known, "__wrapped__"), self._read(known, "results", _mutable_results)])
        elif isinstance(item, functools.cached_property | functools.singledispatchmethod):
            self.use([self._field(known, "func" if isinstance(item, functools.cached_property) else "dispatcher")])
        elif is_value(kind):
            self.tape.keep(known.slot, repr)
        elif is_inert(kind) or isinstance(item, Traced) or (is_native(kind) and hasattr(kind, "__get__")):
            self._guard(known, "identity", tapes.identity)
        else:
            self._read_instance(known)

    def _read_namespace(self, known: Known) -> None:
        item = known.value
        if not isinstance(item, Globals):
            self._guard(known, "identity", weakref.ref)
        if not self._is_thorough and is_installed(_file_of(item)):
            return
        is_fixed = is_stable_type(item) if isinstance(item, type) else is_stable(vars(item).get("__name__"))
        if not is_fixed and all(known.slot != each.slot for each in self._namespaces):
            self._namespaces.append(known)
            if isinstance(item, type):
                for each in (*self._items(self._field(known, "__bases__")), self._read(known, "class", type)):
                    self._read_namespace(each)

    def _read_function(self, known: Known) -> None:
        function = known.value
        if is_library(function):
            self._guard(known, "identity", weakref.ref)
            return
        if is_analysed(function) and (self._is_thorough or not is_installed(function.__code__.co_filename)):
            self.use([*self._run(known, [], {}, is_open=True), self._field(known, "__dict__")])
        elif function.__code__ is DISPATCHER:  # its closure holds a cache
            self.use([self._field(known, "registry")])
        else:
            self.use(self.captured(known, name, is_assigned=False) for name in function.__code__.co_freevars)
            self.use(self._field(known, name) for name in ("__defaults__", "__kwdefaults__"))

    def _read_instance(self, known: Known) -> None:
        item, kind = known.value, type(known.value)
        if not isinstance(item, CONTAINERS):  # which `use` has put down to its reader
            self._note(item)
        if not is_stable_type(kind):
            self._read_namespace(self._read(known, "class", type))
        if isinstance(item, CONTAINERS):
            members = self._read(known, "members", _members)
            self.use([members] if tapes.is_flat(members.value) else self._items(members))
            if kind in CONTAINERS and kind is not deque:
                return
            self.use(self._field(known, name) for base, name in _EXTRA if isinstance(item, base))
        elif is_native(kind) or is_array(item):
            state = self._read(known, "hidden", _hidden)
            assert state.slot is not None
            self.tape.keep(state.slot, itemgetter(0))
            self.use([self._read(state, 1, itemgetter(1))])
            if is_array(item) and is_ours(kind.__module__):
                return
        attributes = self._read(known, "attributes", _own_attributes)
        for name, held in self._entries(attributes):
            if name in ("_parameters", "_buffers") and isinstance(held.value, dict):
                for key, tensor in self._entries(held):
                    if str(key).isidentifier() and self._guard(tensor, "large", _is_large_tensor):
                        self._weights.append((key, tensor))
                    else:
                        self.use([tensor])
            else:
                self.use([held])

    def _entries(self, table: Known) -> list[tuple[Any, Known]]:
        return [(key, self._read(table, ("at", key), itemgetter(key))) for key in self._guard(table, "keys", tuple)]


def _is_large_tensor(item: Any) -> bool:
    return is_tensor(item) and bool(item.numel() > _SMALL_TENSOR)


def _version(tensor: Any) -> Hashable:
    return tapes.identity(tensor), tuple(tensor.shape), None if tensor.is_inference() else tensor._version


def _file_of(space: Any) -> object:
    module = sys.modules.get(space.__module__) if isinstance(space, type) else space
    return vars(module).get("__file__") if module is not None else None


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _members(container: Any) -> tuple[Any, ...]:
    """Through its native base, so that none of a subclass's code runs."""
    base: Any = OrderedDict if isinstance(container, OrderedDict) else None
    base = base or next(each for each in CONTAINERS if isinstance(container, each))
    return (
        (*base.keys(container), *base.values(container)) if hasattr(base, "keys") else tuple(base.__iter__(container))
    )


def _own_member(name: str, space: Any) -> Any:
    return vars(space)[name]


def _hidden(item: Any) -> tuple[Hashable, tuple[Any, ...]]:
    summary, referents = hidden_state(item)
    return tapes.identity(item) if summary is None else summary, tuple(referents)


def _own_attributes(item: Any) -> dict[str, object]:
    found = attributes_of(item)
    return {name: found[name] for name in found if name[:2] != "__"} if isinstance(item, enum.Enum) else found


def _mutable_results(function: Any) -> tuple[Any, ...]:
    """Of a cached function. The others follow from its code, and would only change the key as they are computed."""
    if type(function) is not CACHED:
        return ()
    held = [each for each in hidden_state(function)[1] if each is not function.__wrapped__]
    results = (value for each in held for value in (each.values() if type(each) is dict else [each]))
    return tuple(each for each in results if isinstance(each, list | dict | set) or _has_state(each))


def _has_state(item: object) -> bool:
    kind = type(item)
    return not is_native(kind) and kind is not object and not is_ours(kind.__module__)


def _relevant(space: Any, names: Mapping[str, None], builds: bool) -> tuple[str, ...]:
    """The names in a class or a module that the code could reach, directly or through Python's own look-ups."""
    own, is_class = vars(space), isinstance(space, type)
    is_open = not _REFLECTIVE.isdisjoint(names)
    # A base that is not analysed may call any method that it declares, as `nn.Module` does `forward`.
    bases = [base for base in space.__mro__ if is_stable_type(base)] if is_class else []

    def is_relevant(name: str) -> bool:
        if _is_dunder(name):
            is_method = is_class and isinstance(own[name], FunctionType | classmethod | staticmethod)
            return is_method and (builds or name not in _CONSTRUCTORS)
        if name.startswith("_abc") or (isinstance(space, enum.EnumType) and name[0] == name[-1] == "_"):
            return name == "_missing_"
        return is_open or name in names or isinstance(own[name], enum.Enum) or any(name in vars(each) for each in bases)

    return tuple(filter(is_relevant, list(own)))
