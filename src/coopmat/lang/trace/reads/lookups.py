"""Follows attributes, items and calls, reading no more of an object than they do."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import sys
import weakref
from collections import deque
from collections.abc import Hashable
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

from coopmat.lang.trace.objects import (
    MISSING,
    attributes_of,
    cell_value,
    class_member,
    is_array,
    is_inert,
    is_ours,
    is_stable_type,
    referent_of,
)
from coopmat.lang.trace.reads import tape as tapes
from coopmat.lang.trace.reads import uses
from coopmat.lang.trace.reads.observer import (
    CACHED,
    CONTAINERS,
    Candidates,
    Known,
    Observer,
    exact,
    inexact,
    is_analysed,
    is_fixed,
    is_installed,
)
from coopmat.lang.trace.reads.scopes import Scope
from coopmat.lang.trace.reads.tape import is_leaf

_BUILTINS = vars(builtins)
# Methods of native classes that read nothing which a kernel could see, so that a kernel may keep a log.
_SETTERS, _LOGGERS = {"__setattr__", "__setitem__"}, {"add", "append", "appendleft", "flush", "write"}
# A thorough search follows this many functions of installed packages.
_MOST_INSTALLED_RUNS = 200


class TooFarError(Exception):
    """A thorough search has strayed into a large package."""


class Globals:
    """A function's globals, as a namespace."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _static(item: Any, name: str) -> Any:
    return inspect.getattr_static(item, name, MISSING)


def _lists_layers(kind: type) -> bool:
    return kind.__module__ == "torch.nn.modules.container" and kind.__name__ in ("ModuleList", "Sequential")


class Lookups(Observer):
    def __init__(self, values: list[Any], importing: bool, is_thorough: bool) -> None:
        super().__init__(values)
        # Objects whose own code was run to look something up in them.
        self.consulted: list[Any] = []
        # All that any code might look up in a class or a module that it is handed.
        self.names: dict[str, None] = {}
        self._importing, self._is_thorough = importing, is_thorough
        self._installed_runs = 0
        self._results: dict[Hashable, Candidates] = {}
        # Writing to a sequence can move its items, so one that is both written and indexed is read whole.
        self._written_to: set[int | None] = set()
        self._indexed: list[Known] = []

    def attribute(self, owner: Known, name: str) -> Candidates:
        if owner.slot is None:
            return self._from_library(owner, name) if isinstance(owner.value, ModuleType) else []
        item, kind = owner.value, self._type(owner)
        if kind in weakref.ProxyTypes:
            return self.attribute(self._read(owner, "referent", referent_of), name)
        if is_leaf(item) or is_inert(kind) or (is_ours(kind.__module__) and not is_array(item)):
            return self._opaque(owner)
        if isinstance(item, ModuleType) and is_ours(item.__name__):
            return self._opaque(owner)  # looking a name up would import it
        self.names[name] = None
        holders = [*item.__mro__, *kind.__mro__] if isinstance(item, type) else [item, *kind.__mro__]
        member = class_member(kind, name)
        if isinstance(item, type) and not hasattr(member, "__set__") and class_member(item, name) is not MISSING:
            member = class_member(item, name)
            self._guard(owner, ("own", name), lambda each: tapes.weak_type(class_member(each, name)))
        elif any(not is_stable_type(base) for base in kind.__mro__):
            self._guard(owner, ("member", name), lambda each: tapes.weak_type(class_member(type(each), name)))
        is_writer = name in _SETTERS or (name in _LOGGERS and isinstance(item, (*CONTAINERS, io.IOBase)))
        if is_writer and isinstance(member, MethodDescriptorType | WrapperDescriptorType):
            return self._written(owner, name)
        for holder in holders:
            self._note(vars(holder) if isinstance(holder, ModuleType) else holder, name)
        if isinstance(member, property) and member is class_member(kind, name) and is_analysed(member.fget):
            getter = self._read(owner, ("getter", name), lambda each: class_member(type(each), name).fget)
            return self.call([getter], [[owner]], {})
        if is_analysed(class_member(type(member), "__get__")):
            self.use([self._read(owner, ("descriptor", name), lambda each: _static(each, name))])
            return self._opaque(owner)
        if member is MISSING and self._falls_back(owner, name):
            hook = self._read(owner, "fallback", lambda each: class_member(type(each), "__getattr__"))
            return self.call([hook], [[owner], [Known(None, name)]], {})
        if (found := self._attempt(owner, ("attribute", name), attrgetter(name), AttributeError)) is None:
            return self._opaque(owner)
        hooks = (class_member(kind, hook) for hook in ("__getattr__", "__getattribute__"))
        if isinstance(member, property) or any(isinstance(hook, FunctionType | type(dict.get)) for hook in hooks):
            self.consulted.append(item)
        return [found]

    def _falls_back(self, owner: Known, name: str) -> bool:
        """Whether a user's `__getattr__` will answer. It might have effects, so it is followed and not run."""
        hook = class_member(type(owner.value), "__getattr__")
        if not is_analysed(hook) or is_installed(hook.__code__.co_filename):
            return False
        return not self._guard(owner, ("has", name), lambda each: name in attributes_of(each))

    def _from_library(self, module: Known, name: str) -> Candidates:
        """Its constants are taken on trust, but it may also have objects with state, as `random` does."""
        if is_ours(module.value.__name__):
            return []
        value = vars(module.value).get(name, MISSING)
        if value is not MISSING and (is_leaf(value) or is_fixed(value)):
            return [module._replace(value=value)]
        # A module has no slot to read from, so the function that was called stands in.
        library, root = module.value, Known(0, self.tape.values[0], module.is_exact)
        found = self._attempt(root, (library.__name__, name), lambda _: getattr(library, name), AttributeError)
        return [] if found is None else [found]

    def _written(self, owner: Known, name: str) -> Candidates:
        """A write changes what is read elsewhere, and reads nothing itself unless a user's descriptor takes it."""
        kind = type(owner.value)
        self._written_to.add(owner.slot)
        members = (each for base in kind.__mro__ if not is_stable_type(base) for each in vars(base).values())
        setters = (getattr(each, "fset", class_member(type(each), "__set__")) for each in members)
        return self._opaque(owner) if name == "__setattr__" and any(map(is_analysed, setters)) else []

    def _opaque(self, owner: Known) -> Candidates:
        self.use([owner])
        return []

    def item(self, owner: Known, index: Candidates) -> Candidates:
        if owner.slot is None:
            self.use(index)
            return []
        kind = self._type(owner)
        getter = class_member(kind, "__getitem__")
        if is_analysed(getter):
            return self.call(self.attribute(owner, "__getitem__"), [index], {})
        key = self._constant(index)
        # Looking up a missing key changes a `defaultdict`, and a slice is a copy that a later write would miss.
        is_safe = not hasattr(kind, "__missing__") and not is_leaf(owner.value) and not is_ours(kind.__module__)
        is_precise = is_safe and key is not MISSING and not isinstance(key, slice) and not isinstance(owner.value, type)
        if is_precise and (found := self._attempt(owner, ("item", repr(key)), itemgetter(key), LookupError)):
            self._note(owner.value, key)
            self._indexed += [owner] if isinstance(owner.value, list | deque) else []
            self.consulted += [owner.value] if isinstance(getter, FunctionType) else []
            return [found]
        self.use(index)
        return self._opaque(owner)

    def each(self, owner: Known) -> Candidates:
        if owner.slot is None:
            return []
        kind = self._type(owner)
        if not _lists_layers(kind) and (kind not in (list, tuple) or all(map(is_leaf, owner.value))):
            return self._opaque(owner)
        self._note(owner.value)
        return inexact(self._items(self._read(owner, "members", tuple)))

    def _items(self, sequence: Known) -> Candidates:
        return [self._read(sequence, at, itemgetter(at)) for at in range(self._guard(sequence, "length", len))]

    def call(
        self, callees: Candidates, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool = False
    ) -> Candidates:
        """What it may return. If it `is_open`, other arguments may follow."""
        if exact(callees) is None:
            self.use(each for candidates in (*arguments, *keywords.values()) for each in candidates)
        results = [each for callee in callees for each in self._call(callee, arguments, keywords, is_open)]
        return results if exact(callees) else inexact(results)

    def _call(
        self, callee: Known, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool
    ) -> Candidates:
        function = callee.value
        kind = type(function) if callee.slot is None else self._type(callee)
        if kind is FunctionType and callee.slot is not None:
            if is_analysed(function):
                return self._run(callee, arguments, keywords, is_open)
        elif kind is MethodType:
            receiver = [self._field(callee, "__self__")]
            return self._call(self._field(callee, "__func__"), [receiver, *arguments], keywords, is_open)
        elif kind is functools.partial:
            bound, names = self._field(callee, "args"), self._field(callee, "keywords")
            more = {name: inexact(self._entry(names, name)) for name in self._guard(names, "keys", tuple)}
            first = [[each] for each in self._items(bound)]
            return self._call(self._field(callee, "func"), first + arguments, more | keywords, is_open)
        elif callee.slot is not None and is_analysed(class_member(kind, "__call__")):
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
        if type(function) is CACHED:
            return self._call_cached(callee, arguments)
        if type(function) is not BuiltinFunctionType:
            return None
        name = function.__qualname__ if callee.slot is None else self._guard(callee, "name", attrgetter("__qualname__"))
        if function is len and len(arguments) == 1:
            for owner in arguments[0]:
                self._length(owner)
            return []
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
        return [] if function is hasattr else inexact([*found, *(each for default in defaults for each in default)])

    def _length(self, owner: Known) -> None:
        if owner.slot is None:
            return
        kind = self._type(owner)
        if kind in CONTAINERS or _lists_layers(kind) or (is_array(owner.value) and is_stable_type(kind)):
            self.use([self._attempt(owner, "size", len, TypeError) or owner])
            if kind in CONTAINERS:
                self._note(owner.value)
        else:
            self.use([owner])

    def _call_cached(self, callee: Known, arguments: list[Candidates]) -> Candidates | None:
        """Its author has promised that it is pure, so it can be asked for its result."""
        values = tuple(map(self._constant, arguments))
        if any(each is MISSING for each in values):
            return None
        found = self._attempt(callee, ("result", repr(values)), lambda each: each(*values), StopIteration)
        return None if found is None else [found]

    def _entry(self, table: Known, key: Hashable) -> Candidates:
        self._note(table.value, key)
        return [self._read(table, ("entry", repr(key)), lambda each: dict.get(each, key, MISSING))]

    # ---- Users' functions

    def _run(
        self, callee: Known, arguments: list[Candidates], keywords: dict[str, Candidates], is_open: bool
    ) -> Candidates:
        code, keywords = callee.value.__code__, dict(keywords)
        if code in self.running:  # its arguments might never repeat
            self.use(each for candidates in (*arguments, *keywords.values()) for each in candidates)
            arguments, keywords, is_open = [], {}, True
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        bound = dict(zip(names[: code.co_argcount], arguments, strict=False))
        bound |= {name: keywords.pop(name) for name in names[code.co_posonlyargcount :] if name in keywords}
        self.use(each for candidates in (*arguments[code.co_argcount :], *keywords.values()) for each in candidates)
        for position, name in enumerate(names):
            if name not in bound:
                default = self._default(callee, name, position - code.co_argcount)
                bound[name] = inexact(default) if is_open else default
        given = (
            (each.slot, each.slot is None and repr(each.value), each.is_exact) for at in names for each in bound[at]
        )
        key = callee.slot, *map(len, map(bound.__getitem__, names)), *given
        if key not in self._results:
            self._results[key] = []
            self._installed_runs += is_installed(code.co_filename)
            if self._is_thorough and self._installed_runs > _MOST_INSTALLED_RUNS:
                raise TooFarError
            self._results[key] = Scope(self, callee._replace(is_exact=True), code, bound, None).run()
        return self._results[key]

    def _default(self, function: Known, name: str, from_end: int) -> Candidates:
        if from_end >= 0:
            table = self._field(function, "__kwdefaults__")
            return self._entry(table, name) if self._type(table) is dict else []
        if len(function.value.__defaults__ or ()) < -from_end:
            return []
        return [self._read(function, ("default", from_end), lambda each: each.__defaults__[from_end])]

    def captured(self, function: Known, name: str, is_assigned: bool) -> Known:
        at = function.value.__code__.co_freevars.index(name)
        if is_assigned:
            self._note(function.value.__closure__[at])
        return self._name(function, ("captured", at), lambda each: cell_value(each.__closure__[at]))

    def global_(self, function: Known, name: str) -> Known:
        def look_up(each: FunctionType) -> object:
            found = each.__globals__.get(name, MISSING)
            return _BUILTINS.get(name, MISSING) if found is MISSING else found

        # An import hook, such as pytest's for `assert`, adds names that are not in the source which is traced.
        if not name.isidentifier() or (not self._is_thorough and is_installed(function.value.__code__.co_filename)):
            return Known(None, MISSING, is_exact=False)
        self._note(function.value.__globals__, name)
        found = self._name(function, ("global", name), look_up)
        if found.value is eval or found.value is exec:
            self.use([self._read(function, "module", lambda each: Globals(each.__globals__))])
        return found

    def globals_of(self, function: Known) -> Known:
        return self._field(function, "__globals__")

    def imported(self, function: Known, statement: uses.Import) -> Known:
        name = "." * statement.level + statement.name
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
        # An installed package may name modules that it would import only on other machines.
        if self._importing and not is_installed(function.value.__code__.co_filename):
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        name = name if statement.is_exact else name.partition(".")[0]
        return self._read(function, ("import", name), lambda _: sys.modules.get(name))
