"""Finds all the Python state that a call can read, without running it.

`uses` says what each function does with its names. Here those are resolved against the objects that they stand for
now, and followed into the functions that they are passed to. An object that is used in any other way is read whole,
with all that it refers to. So whatever the code gets hold of was either read here, or came out of something that was.

Each observation goes on a `Tape`, which can repeat them for a later call far faster than they were found.
"""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import importlib
import importlib.util
import inspect
import io
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from coopmat.lang.trace import tape as tapes
from coopmat.lang.trace import uses
from coopmat.lang.trace.objects import (
    DISPATCHER,
    MISSING,
    attributes_of,
    cell_value,
    class_member,
    hidden_state,
    is_array,
    is_inert,
    is_native,
    is_ours,
    is_stable,
)
from coopmat.lang.trace.tape import Tape, is_leaf
from coopmat.lang.trace.uses import LOOPED_OVER, Expression, uses_of
from coopmat.lang.values import Traced

# A look-up raised something other than the error for a missing name.
_FAILED = object()
_CACHED = type(functools.cache(len))
_CONTAINERS = (tuple, list, deque, set, frozenset, dict, MappingProxyType)
# Methods of native classes that read nothing which a kernel could see, so that a kernel may keep a log.
_SETTERS, _LOGGERS = {"__setattr__", "__setitem__"}, {"add", "append", "appendleft", "flush", "write"}
# A thorough search follows this many functions of installed packages.
_MOST_INSTALLED_RUNS = 200
# Code that has one of these names may look up names that it does not spell.
_REFLECTIVE = {"__dict__", "attrgetter", "dir", "eval", "getattr", "getmembers", "methodcaller", "vars"}


class Known(NamedTuple):
    """An object that an expression may stand for."""

    # Its place on the tape; None for a constant of the code.
    slot: int | None
    value: Any
    # Whether the expression can stand for nothing else.
    is_exact: bool = True


# With none, or with inexact ones, the expression may also stand for part of something that was read whole.
Candidates = list[Known]


class Read(NamedTuple):
    """An object whose contents are read."""

    item: Any
    # The keys or attribute names; None for all.
    only: dict[Any, None] | None
    # The code that reads each of those, and under MISSING all of it. None is handed it inside another object.
    readers: dict[Any, set[CodeType | None]]


def _inexact(candidates: Iterable[Known]) -> Candidates:
    return [each._replace(is_exact=False) for each in candidates]


def _exact(candidates: Candidates) -> Known | None:
    return candidates[0] if len(candidates) == 1 and candidates[0].is_exact else None


def _attempt(look_up: Callable[[Any, Any], Any], key: Any, absent: type[Exception]) -> Callable[[Any], Any]:
    def attempt(item: Any) -> Any:
        try:
            return look_up(item, key)
        except absent:
            return MISSING
        except Exception:
            return _FAILED

    return attempt


def _is_users(function: object) -> bool:
    return type(function) is FunctionType and not is_stable(function.__globals__.get("__name__"))


def _is_library(function: FunctionType) -> bool:
    """Whether a stable module holds it, so that nothing of a user's is within its reach."""
    module = sys.modules.get(function.__module__)
    return is_stable(function.__module__) and getattr(module, function.__name__, None) is function


def _is_installed(file: object) -> bool:
    return "-packages" in str(file)


def _file_of(space: Any) -> object:
    module = sys.modules.get(space.__module__) if isinstance(space, type) else space
    return vars(module).get("__file__") if module is not None else None


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _members(container: Any) -> tuple[Any, ...]:
    """Through its native base, so that none of a subclass's code runs."""
    base: Any = OrderedDict if isinstance(container, OrderedDict) else None
    base = base or next(each for each in _CONTAINERS if isinstance(container, each))
    return (
        (*base.keys(container), *base.values(container)) if hasattr(base, "keys") else tuple(base.__iter__(container))
    )


class _TooFarError(Exception):
    pass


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
    except _TooFarError:
        return Reads(function, arguments, keywords or {}, importing, is_thorough=False)


class Reads:
    """Unless it `is_thorough`, the methods of an installed package count as stable, though its objects do not.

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
        self.tape = Tape([function, *(arguments or ()), *keywords.values()])
        # By id. An object is here if anything that it holds directly is read.
        self.found: dict[int, Read] = {}
        # Objects whose own code was run to look something up in them.
        self.consulted: list[Any] = []
        self._importing, self._is_thorough = importing, is_thorough
        self._installed_runs = 0
        self._slots: dict[tuple[int, Hashable], int] = {}
        self._whole: set[int] = set()
        self._pending: list[Known] = []
        self._results: dict[Hashable, Candidates] = {}
        self._running: list[CodeType] = []
        # Classes and modules that are read whole, and the names that any code might look up in them.
        self._namespaces: list[Known] = []
        self._names: dict[str, None] = {}
        callee, *given = ([self._meet(slot)] for slot in range(len(self.tape.values)))
        count = len(given) - len(keywords)
        named = dict(zip(keywords, given[count:], strict=True))
        self.use(self.call(callee, given[:count], named, is_open=arguments is None))
        self._finish()

    # ---- Observations

    def _meet(self, slot: int) -> Known:
        slot = self.tape.meet(slot)
        return Known(slot, self.tape.values[slot])

    def _read(self, owner: Known, label: Hashable, getter: Callable[[Any], Any]) -> Known:
        assert owner.slot is not None
        if (slot := self._slots.get((owner.slot, label))) is None:
            slot = self._slots[owner.slot, label] = self.tape.meet(self.tape.read(getter, owner.slot))
        return Known(slot, self.tape.values[slot], owner.is_exact)

    def _field(self, owner: Known, name: str) -> Known:
        return self._read(owner, name, attrgetter(name))

    def _guard(self, owner: Known, label: Hashable, getter: Callable[[Any], Any]) -> Any:
        """Something on which the rest of the search depends."""
        assert owner.slot is not None
        return self.tape.guard(getter, owner.slot, label)

    def _type(self, owner: Known) -> Any:
        self._guard(owner, "type", tapes.weak_type)
        return type(owner.value)

    def _note(self, item: object, key: Any = MISSING) -> None:
        read = self.found.setdefault(id(item), Read(item, {}, {}))
        read.readers.setdefault(key, set()).add(self._running[-1] if self._running else None)
        if key is MISSING:
            self.found[id(item)] = read._replace(only=None)
        elif read.only is not None:
            read.only[key] = None

    def _constant(self, candidates: Candidates) -> Any:
        """The one value of a key or a name, or else MISSING."""
        known = _exact(candidates)
        if known is None or known.slot is None:
            return known.value if known else MISSING
        if self._type(known) not in (int, str):
            return MISSING
        return self._guard(known, "value", lambda value: value)

    # ---- What code does with an object

    def use(self, candidates: Iterable[Known]) -> None:
        """Reads each whole."""
        for known in candidates:
            if known.slot is not None:
                if isinstance(known.value, _CONTAINERS):
                    self._note(known.value)
                if known.slot not in self._whole:
                    self._whole.add(known.slot)
                    self._pending.append(known._replace(is_exact=True))

    def compare(self, candidates: Candidates) -> None:
        for known in candidates:
            if known.slot is not None and (is_leaf(known.value) or is_ours(self._type(known).__module__)):
                self.use([known])

    def attribute(self, owner: Known, name: str) -> Candidates:
        if owner.slot is None:
            return []
        item, kind = owner.value, self._type(owner)
        if is_leaf(item) or is_inert(kind) or (is_ours(kind.__module__) and not is_array(item)):
            return self._opaque(owner)
        if isinstance(item, ModuleType) and is_ours(item.__name__):
            return self._opaque(owner)  # looking a name up would import it
        self._names[name] = None
        holders = [*item.__mro__, *kind.__mro__] if isinstance(item, type) else [item, *kind.__mro__]
        member = class_member(kind, name)
        if isinstance(item, type) and not hasattr(member, "__set__") and class_member(item, name) is not MISSING:
            member = class_member(item, name)
            self._guard(owner, ("own", name), lambda each: tapes.weak_type(class_member(each, name)))
        elif any(not is_stable(base.__module__) for base in kind.__mro__):
            self._guard(owner, ("member", name), lambda each: tapes.weak_type(class_member(type(each), name)))
        is_writer = name in _SETTERS or (name in _LOGGERS and isinstance(item, (*_CONTAINERS, io.IOBase)))
        if is_writer and isinstance(member, MethodDescriptorType | WrapperDescriptorType):
            return self._written(owner, name)
        for holder in holders:
            self._note(vars(holder) if isinstance(holder, ModuleType) else holder, name)
        if isinstance(member, property) and member is class_member(kind, name) and _is_users(member.fget):
            getter = self._read(owner, ("getter", name), lambda each: class_member(type(each), name).fget)
            return self.call([getter], [[owner]], {})
        if _is_users(class_member(type(member), "__get__")):
            self.use([self._read(owner, ("descriptor", name), lambda each: _static(each, name))])
            return self._opaque(owner)
        found = self._read(owner, ("attribute", name), _attempt(getattr, name, AttributeError))
        if self._guard(found, "failed", lambda value: value is _FAILED):
            return self._opaque(owner)
        hooks = (class_member(kind, hook) for hook in ("__getattr__", "__getattribute__"))
        if isinstance(member, property) or any(isinstance(hook, FunctionType | type(dict.get)) for hook in hooks):
            self.consulted.append(item)
        return [found]

    def _written(self, owner: Known, name: str) -> Candidates:
        """A write changes what is read elsewhere, and reads nothing itself unless a user's descriptor takes it."""
        kind = type(owner.value)
        members = (each for base in kind.__mro__ if not is_stable(base.__module__) for each in vars(base).values())
        setters = (getattr(each, "fset", class_member(type(each), "__set__")) for each in members)
        return self._opaque(owner) if name == "__setattr__" and any(map(_is_users, setters)) else []

    def _opaque(self, owner: Known) -> Candidates:
        self.use([owner])
        return []

    def item(self, owner: Known, index: Candidates) -> Candidates:
        if owner.slot is None:
            self.use(index)
            return []
        kind = self._type(owner)
        getter = class_member(kind, "__getitem__")
        if _is_users(getter):
            return self.call(self.attribute(owner, "__getitem__"), [index], {})
        key = self._constant(index)
        # Looking up a missing key changes a `defaultdict`, and a slice is a copy that a later write would miss.
        is_safe = not hasattr(kind, "__missing__") and not is_leaf(owner.value) and not is_ours(kind.__module__)
        if key is not MISSING and not isinstance(key, slice) and is_safe and not isinstance(owner.value, type):
            found = self._read(owner, ("item", repr(key)), _attempt(lambda each, at: each[at], key, LookupError))
            if not self._guard(found, "failed", lambda value: value is _FAILED):
                self._note(owner.value, key)
                self.consulted += [owner.value] if isinstance(getter, FunctionType) else []
                return [found]
        self.use(index)
        return self._opaque(owner)

    def each(self, owner: Known) -> Candidates:
        if owner.slot is None:
            return []
        kind = self._type(owner)
        lists_layers = kind.__module__ == "torch.nn.modules.container" and kind.__name__ in ("ModuleList", "Sequential")
        if not lists_layers and (kind not in (list, tuple) or all(map(is_leaf, owner.value))):
            return self._opaque(owner)
        self._note(owner.value)
        return _inexact(self._items(self._read(owner, "members", tuple)))

    def _items(self, sequence: Known) -> Candidates:
        return [self._read(sequence, at, itemgetter(at)) for at in range(self._guard(sequence, "length", len))]

    def call(
        self, callees: Candidates, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool = False
    ) -> Candidates:
        """What it may return. If it `is_open`, other arguments may follow."""
        if _exact(callees) is None:
            self.use(each for candidates in (*arguments, *keywords.values()) for each in candidates)
        results = [each for callee in callees for each in self._call(callee, arguments, keywords, is_open)]
        return results if _exact(callees) else _inexact(results)

    def _call(
        self, callee: Known, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool
    ) -> Candidates:
        function = callee.value
        kind = type(function) if callee.slot is None else self._type(callee)
        if kind is FunctionType:
            self._guard(callee, "code", attrgetter("__code__"))
            if _is_users(function):
                return self._run(callee, arguments, keywords, is_open)
        elif kind is MethodType:
            receiver = [self._field(callee, "__self__")]
            return self._call(self._field(callee, "__func__"), [receiver, *arguments], keywords, is_open)
        elif kind is functools.partial:
            bound, names = self._field(callee, "args"), self._field(callee, "keywords")
            more = {name: _inexact(self._entry(names, name)) for name in self._guard(names, "keys", tuple)}
            first = [[each] for each in self._items(bound)]
            return self._call(self._field(callee, "func"), first + arguments, more | keywords, is_open)
        elif _is_users(class_member(kind, "__call__")):
            method = self._read(callee, "method", lambda each: class_member(type(each), "__call__"))
            self._note(kind, "__call__")
            return self._call(method, [[callee], *arguments], keywords, is_open)
        elif not is_open and not keywords and (results := self._call_builtin(callee, arguments)) is not None:
            return results
        self.use([callee, *(each for candidates in (*arguments, *keywords.values()) for each in candidates)])
        return []

    def _call_builtin(self, callee: Known, arguments: list[Candidates]) -> Candidates | None:
        """For the few that only look something up; None for any other."""
        function = callee.value
        if type(function) is _CACHED:
            return self._call_cached(callee, arguments)
        if type(function) is not BuiltinFunctionType:
            return None
        name = self._guard(callee, "name", attrgetter("__qualname__"))
        if function is isinstance and len(arguments) == 2:
            self.compare(arguments[0])
            self.use(arguments[1])
            return []
        if name in ("getattr", "hasattr") and function.__self__ is builtins and len(arguments) > 1:
            if not isinstance(key := self._constant(arguments[1]), str):
                return None
            found = [each for owner in arguments[0] for each in self.attribute(owner, key)]
        elif name == "dict.get" and arguments and (key := self._constant(arguments[0])) is not MISSING:
            found = self._entry(self._field(callee, "__self__"), key)
        else:
            return None
        self.compare(found)
        defaults = arguments[1 if name == "dict.get" else 2 :]
        return [] if function is hasattr else _inexact([*found, *(each for default in defaults for each in default)])

    def _call_cached(self, callee: Known, arguments: list[Candidates]) -> Candidates | None:
        """Its author has promised that it is pure, so it can be asked for its result."""
        values = tuple(map(self._constant, arguments))
        if any(each is MISSING for each in values):
            return None
        found = self._read(callee, ("result", repr(values)), _attempt(lambda each, at: each(*at), values, LookupError))
        if self._guard(found, "absent", lambda value: value is _FAILED or value is MISSING):
            return None
        return [found]

    def _entry(self, table: Known, key: Hashable) -> Candidates:
        self._note(table.value, key)
        return [self._read(table, ("entry", repr(key)), lambda each: dict.get(each, key, MISSING))]

    # ---- Users' functions

    def _run(
        self, callee: Known, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool
    ) -> Candidates:
        code, keywords = callee.value.__code__, dict(keywords)
        if code in self._running:  # its arguments might never repeat
            self.use(each for candidates in (*arguments, *keywords.values()) for each in candidates)
            arguments, keywords, is_open = [], {}, True
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        bound = dict(zip(names[: code.co_argcount], arguments, strict=False))
        bound |= {name: keywords.pop(name) for name in names[code.co_posonlyargcount :] if name in keywords}
        self.use(each for candidates in (*arguments[code.co_argcount :], *keywords.values()) for each in candidates)
        for position, name in enumerate(names):
            if name not in bound:
                default = self._default(callee, name, position - code.co_argcount)
                bound[name] = _inexact(default) if is_open else default
        given = (
            (each.slot, each.slot is None and repr(each.value), each.is_exact) for at in names for each in bound[at]
        )
        key = callee.slot, *map(len, map(bound.__getitem__, names)), *given
        if key not in self._results:
            self._results[key] = []
            self._installed_runs += _is_installed(code.co_filename)
            if self._is_thorough and self._installed_runs > _MOST_INSTALLED_RUNS:
                raise _TooFarError
            self._guard(callee, "file", lambda each: each.__code__.co_filename)
            self._results[key] = _Scope(self, callee._replace(is_exact=True), code, bound, None).run()
        return self._results[key]

    def _default(self, function: Known, name: str, from_end: int) -> Candidates:
        if from_end >= 0:
            table = self._field(function, "__kwdefaults__")
            return self._entry(table, name) if self._type(table) is dict else []
        if self._guard(function, "defaults", lambda each: len(each.__defaults__ or ())) < -from_end:
            return []
        return [self._read(function, ("default", from_end), lambda each: each.__defaults__[from_end])]

    def captured(self, function: Known, name: str, is_assigned: bool) -> Known:
        at = function.value.__code__.co_freevars.index(name)
        if is_assigned:
            self._note(function.value.__closure__[at])
        return self._read(function, ("captured", at), lambda each: cell_value(each.__closure__[at]))

    def global_(self, function: Known, name: str) -> Known:
        def look_up(each: FunctionType) -> object:
            found = each.__globals__.get(name, MISSING)
            return vars(builtins).get(name, MISSING) if found is MISSING else found

        self._note(function.value.__globals__, name)
        found = self._read(function, ("global", name), look_up)
        if found.value is eval or found.value is exec:
            self.use([self._read(function, "module", lambda each: _Globals(each.__globals__))])
        return found

    def globals_of(self, function: Known) -> Known:
        return self._field(function, "__globals__")

    def imported(self, function: Known, statement: uses.Import) -> Known:
        name = "." * statement.level + statement.name
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
        # An installed package may name modules that it would import only on other machines.
        if self._importing and not _is_installed(function.value.__code__.co_filename):
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        name = name if statement.is_exact else name.partition(".")[0]
        return self._read(function, ("import", name), lambda _: sys.modules.get(name))

    # ---- Whole objects

    def _finish(self) -> None:
        searched: dict[int | None, set[str]] = {}
        while self._pending:
            while self._pending:
                self._read_whole(self._pending.pop())
            for space in list(self._namespaces):
                done = searched.setdefault(space.slot, set())
                for name in _relevant(space.value, self._names):
                    if name not in done:
                        done.add(name)
                        self._note(space.value if isinstance(space.value, type) else vars(space.value), name)
                        self.use([self._read(space, ("own", name), functools.partial(_own_member, name))])
        names = dict(self._names)
        for space in self._namespaces:
            self._guard(space, "names", lambda each: tuple(_relevant(each, names)))

    def _read_whole(self, known: Known) -> None:
        item = known.value
        assert known.slot is not None
        if tapes.is_flat(item):
            self.tape.keep(known.slot)
            return
        kind = self._type(known)
        if isinstance(item, ModuleType | type | _Globals):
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
        elif kind is _CACHED or (is_ours(kind.__module__) and "__wrapped__" in attributes_of(item)):
            self.use([self._field(known, "__wrapped__"), self._read(known, "results", _mutable_results)])
        elif isinstance(item, functools.cached_property | functools.singledispatchmethod):
            self.use([self._field(known, "func" if isinstance(item, functools.cached_property) else "dispatcher")])
        elif is_inert(kind) or isinstance(item, Traced) or (is_native(kind) and hasattr(kind, "__get__")):
            self._guard(known, "identity", tapes.identity)
        else:
            self._read_instance(known)

    def _read_namespace(self, known: Known) -> None:
        item = known.value
        if not isinstance(item, _Globals):
            self._guard(known, "identity", weakref.ref)
        if not self._is_thorough and _is_installed(_file_of(item)):
            return
        if isinstance(item, _Globals) or not is_stable(item.__module__ if isinstance(item, type) else item.__name__):
            self._namespaces.append(known)
            if isinstance(item, type):
                self.use([self._field(known, "__bases__"), self._read(known, "class", type)])

    def _read_function(self, known: Known) -> None:
        function = known.value
        if self._guard(known, "library", lambda each: _is_library(each) and weakref.ref(each)):
            return
        self._guard(known, "code", attrgetter("__code__"))
        if _is_users(function) and (self._is_thorough or not _is_installed(function.__code__.co_filename)):
            self.use([*self._run(known, [], {}, is_open=True), self._field(known, "__dict__")])
        elif function.__code__ is DISPATCHER:  # its closure holds a cache
            self.use([self._field(known, "registry")])
        else:
            self.use(self.captured(known, name, is_assigned=False) for name in function.__code__.co_freevars)
            self.use(self._field(known, name) for name in ("__defaults__", "__kwdefaults__"))

    def _read_instance(self, known: Known) -> None:
        item, kind = known.value, type(known.value)
        if not isinstance(item, _CONTAINERS):  # which `use` has put down to its reader
            self._note(item)
        if not is_stable(kind.__module__):
            self.use([self._read(known, "class", type)])
        if isinstance(item, _CONTAINERS):
            members = self._read(known, "members", _members)
            self.use([members] if tapes.is_flat(members.value) else self._items(members))
            if kind in _CONTAINERS and kind is not deque:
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
        self.use(self._read(attributes, name, itemgetter(name)) for name in self._guard(attributes, "keys", tuple))


# What a `deque` and a `defaultdict` hold beside their members.
_EXTRA = ((deque, "maxlen"), (defaultdict, "default_factory"))


class _Globals:
    """A function's globals, as a namespace."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _own_member(name: str, space: Any) -> Any:
    return vars(space)[name]


def _static(item: Any, name: str) -> Any:
    return inspect.getattr_static(item, name, MISSING)


def _hidden(item: Any) -> tuple[Hashable, tuple[Any, ...]]:
    summary, referents = hidden_state(item)
    return tapes.identity(item) if summary is None else summary, tuple(referents)


def _own_attributes(item: Any) -> dict[str, object]:
    found = attributes_of(item)
    return {name: found[name] for name in found if name[:2] != "__"} if isinstance(item, enum.Enum) else found


def _mutable_results(function: Any) -> tuple[Any, ...]:
    """Of a cached function. The others follow from its code, and would only change the key as they are computed."""
    if type(function) is not _CACHED:
        return ()
    held = [each for each in hidden_state(function)[1] if each is not function.__wrapped__]
    results = (value for each in held for value in (each.values() if type(each) is dict else [each]))
    return tuple(each for each in results if isinstance(each, list | dict | set) or _has_state(each))


def _has_state(item: object) -> bool:
    kind = type(item)
    return not is_native(kind) and kind is not object and not is_ours(kind.__module__)


def _relevant(space: Any, names: Mapping[str, None]) -> list[str]:
    """The names in a class or a module that the code could reach, directly or through Python's own look-ups."""
    own = vars(space)
    is_class = isinstance(space, type)
    # A base that is not analysed may call any method, as `nn.Module` does `forward`.
    is_open = not _REFLECTIVE.isdisjoint(names) or (
        is_class and any(is_stable(base.__module__) and not _only_marks(base) for base in space.__mro__)
    )

    def is_relevant(name: str) -> bool:
        if _is_dunder(name):
            return is_class and isinstance(own[name], FunctionType | classmethod | staticmethod)
        if name.startswith("_abc") or (isinstance(space, enum.EnumType) and name[0] == name[-1] == "_"):
            return False
        return is_open or name in names or isinstance(own[name], enum.Enum)

    return list(filter(is_relevant, list(own)))


def _only_marks(base: type) -> bool:
    return base.__module__ in ("abc", "builtins", "typing")


class _Scope:
    """One function's names, for one set of arguments. A function inside it has a scope of its own."""

    def __init__(
        self, reads: Reads, function: Known, code: CodeType, bound: dict[str, Candidates], outer: _Scope | None
    ) -> None:
        self._reads, self._function, self._code, self._bound, self._outer = reads, function, code, bound, outer
        self._uses = uses_of(code)
        self._values: dict[Expression, Candidates] = {}
        self._variables: dict[str, Candidates | None] = {}
        self._circular: set[str] = set()

    def run(self) -> Candidates:
        reads, found = self._reads, self._uses
        reads._running.append(self._code)
        reads._names.update(dict.fromkeys(found.names))
        for expression in found.evaluated:
            self._evaluate(expression)
        for expression in found.used:
            reads.use(self._evaluate(expression))
        for expression in found.compared:
            reads.compare(self._evaluate(expression))
        for name in found.shared.intersection(self._code.co_freevars):
            reads.use(each for value in found.assigned.get(name, ()) for each in self._evaluate(value))
            self._variable(name)
        results = [each for expression in found.returned for each in self._evaluate(expression)]
        for code in found.nested:
            looped = _inexact(self._assigned(LOOPED_OVER)) if code.co_varnames[:1] == (LOOPED_OVER,) else []
            reads.use(_Scope(reads, self._function, code, {LOOPED_OVER: looped}, self).run())
        reads._running.pop()
        return results if len(found.returned) == 1 else _inexact(results)

    def _assigned(self, name: str) -> Candidates:
        return [each for value in self._uses.assigned.get(name, ()) for each in self._evaluate(value)]

    def _variable(self, name: str) -> Candidates:
        if name in self._variables:
            if (known := self._variables[name]) is None:
                self._circular.add(name)
            return known or []
        self._variables[name] = None
        sources = len(self._uses.assigned.get(name, ())) + (name in self._code.co_freevars or self._is_parameter(name))
        if name not in self._code.co_freevars:
            found = self._bound.get(name, [])
        elif self._outer is not None:
            found = self._outer._variable(name)
        else:
            found = [self._reads.captured(self._function, name, name in self._uses.shared)]
        found = [*found, *(self._assigned(name) if name != LOOPED_OVER else ())]
        if name in self._circular:  # as in `node = node.next`
            self._reads.use(found)
        self._variables[name] = found = found if sources == 1 and name not in self._uses.shared else _inexact(found)
        return found

    def _is_parameter(self, name: str) -> bool:
        named, variadic, keywords = inspect.getargs(self._code)
        return name in (*named, variadic, keywords)

    def _evaluate(self, expression: Expression) -> Candidates:
        if expression not in self._values:
            self._values[expression] = list({id(each.value): each for each in self._candidates(expression)}.values())
        return self._values[expression]

    def _candidates(self, expression: Expression) -> Candidates:
        reads = self._reads
        match expression:
            case uses.Variable(name):
                return self._variable(name)
            case uses.Global(name):
                return [reads.global_(self._function, name)]
            case uses.Constant(value):
                return [Known(None, value)]
            case uses.Import():
                return [reads.imported(self._function, expression)]
            case uses.Attribute(owner, name):
                return self._through(owner, lambda each: reads.attribute(each, name))
            case uses.Item(owner, index):
                if _exact(self._evaluate(owner)) is None:
                    reads.use(self._evaluate(index))
                return self._through(owner, lambda each: reads.item(each, self._evaluate(index)))
            case uses.Each(owner):
                return self._through(owner, reads.each)
            case uses.Call(uses.Global("globals"), []):
                return _inexact([reads.globals_of(self._function)])
            case uses.Call(function, arguments, keywords):
                given, count = list(map(self._evaluate, arguments)), len(arguments) - len(keywords)
                named = dict(zip(keywords, given[count:], strict=True))
                return reads.call(self._evaluate(function), given[:count], named)
        return []

    def _through(self, owner: Expression, step: Callable[[Known], Candidates]) -> Candidates:
        owners = self._evaluate(owner)
        found = [each for known in owners for each in step(known)]
        return found if _exact(owners) else _inexact(found)
