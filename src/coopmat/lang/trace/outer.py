"""The Python objects that exist before a kernel is traced, and that it reads.

A block's local names do not lead to all that it can change, since a helper has globals and default arguments of its
own. These objects make up the rest. One that is never read may change freely, as a log does.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from coopmat.errors import CompileError, Location
from coopmat.lang.context import locate_user
from coopmat.lang.trace.containers import Contents, Only, contents_of, is_frozen, kind_of, members, reachable
from coopmat.lang.trace.fingerprint import fingerprint
from coopmat.lang.trace.objects import MISSING, class_member, is_array, is_ours, is_stable
from coopmat.lang.trace.reads.search import Reads
from coopmat.lang.values import Traced

# An array of more elements than this is compared once, after tracing, and not at every branch.
_LARGE = 1 << 14


class Outer:
    def __init__(self, reads: Reads) -> None:
        self._only: dict[int, Only] = {number: read.only for number, read in reads.found.items()}
        items = {number: read.item for number, read in reads.found.items()}
        # A hook such as `__getattr__` may find its answer anywhere in its object. PyTorch's finds tensors and layers.
        for item in reads.consulted:
            if not is_array(item) and not any(base.__module__.startswith("torch.") for base in type(item).__mro__):
                deep = reachable([item], unread={id(type(item))})
                items |= {number: each.container for number, each in deep.items()}
                self._only |= dict.fromkeys(deep)
        # A function, or a subclass of list, has attributes beside whatever else it holds.
        for number, item in list(items.items()):
            if type(item) is FunctionType or (isinstance(item, list | dict | deque) and hasattr(item, "__dict__")):
                items[id(vars(item))] = vars(item)
                self._only.setdefault(id(vars(item)), self._only[number])
            elif is_frozen(item) and not is_ours(type(item).__module__) and hasattr(item, "__dict__"):
                # `object.__setattr__` changes even a frozen one.
                items[id(vars(item))] = vars(item)
                self._only[id(vars(item))] = [each.name for each in dataclasses.fields(item)]
        found = (contents_of(item, self._only[number]) for number, item in items.items() if self._matters(item))
        # Their contents when tracing began, by id.
        self.before = {id(each.container): each for each in found if each is not None}
        self._large = [each for each in self.before.values() if _is_large(each)]
        self.roots = [each.container for each in self.before.values() if not _is_large(each)]
        near = [*reads.tape.values, *(value for each in self.before.values() for value in each.values)]
        near += (each for item in self.roots for each in members(item, kind_of(type(item))) if self._is_whole(item))
        # Holding them keeps their ids from being reused.
        self.unread = {id(each): each for each in near}
        for item in self.roots:
            self.unread.pop(id(item), None)
        self._readers = {number: read.readers for number, read in reads.found.items() if number in self.before}
        # What functions added to their memos under run-time control, and were made to forget.
        self.memos: list[tuple[Contents, Location]] = []
        self._is_called = False
        # Whether a copy may stand for one of several instances of a plain class, and whether any has.
        self.may_copy_instances, self.has_copied_instances = True, False

    def is_unwatched(self, item: object) -> bool:
        """Whether it existed before, and yet a change to it would go unnoticed. One to our arrays always would."""
        if id(item) in self.before:
            return is_ours(type(item).__module__)
        return id(item) in self.unread

    def _is_whole(self, item: object) -> bool:
        return self._only[id(item)] is None

    def _matters(self, item: Any) -> bool:
        if type(item) is dict and "__spec__" in item and is_stable(item.get("__name__")):
            return False
        return not is_array(item) or self._is_whole(item) or type(item).__module__ == "numpy"

    def forget_memos(self, entry: Mapping[int, Contents], states: Sequence[dict[Any, Any]], code: CodeType) -> None:
        """Undoes, in these later states of a block of `code`, what looks like a function filling a memo of its own.

        No path can be told what another has remembered. So the kernel is traced as if the memos stayed empty, and
        `tracing` then demands the same code with them full.
        """
        for number, before in entry.items():
            for state in states:
                if (after := state.get(number)) is None or (after.keys == before.keys and number not in self._readers):
                    continue
                after = state[number] = _without_cached(before, after)
                readers = self._readers.get(number, {})
                codes = {
                    each for key in _gained(before, after) for at in (key, MISSING) for each in readers.get(at, ())
                }
                if len(codes) == 1 and (owner := codes.pop()) and owner.co_qualname != code.co_qualname:
                    self.memos.append((after, locate_user()))
                    state[number] = before

    def rewind(self) -> None:
        """Puts back all that can be, for another tracing."""
        for contents in self.before.values():
            if kind_of(type(contents.container)) in ("sequence", "mapping", "record"):
                contents.restore()

    def begin_call(self) -> None:
        """A kernel's function is called again for each group of threads that has a part of its own in it."""
        if self._is_called:
            self.rewind()
            for contents in self.before.values():
                if not contents.is_current():
                    kind = type(contents.container).__name__
                    raise CompileError(f"this kernel is traced twice, so it cannot change a {kind} from outside it")
        self._is_called = True

    def fill_memos(self) -> None:
        self.rewind()
        for memo, _ in self.memos:
            now = contents_of(memo.container, memo.only)
            assert now is not None
            held = dict(zip(now.keys, now.values, strict=True))
            held |= {key: value for key, value in zip(memo.keys, memo.values, strict=True) if held.get(key) is None}
            now._replace(keys=tuple(held), values=tuple(held.values())).restore()

    def check_large_arrays(self) -> None:
        if not all(each.is_current() for each in self._large):
            raise CompileError("a kernel cannot change a large host array that it also reads; fill it beforehand")

    def release(self) -> None:
        """A run-time value means nothing outside its kernel, so whatever was left holding one is put back."""
        for before in self.before.values():
            if before.values and not before.is_current():
                now = contents_of(before.container, before.only)
                if now is not None and _holds_run_time(now.values):
                    before.restore()


def _is_large(contents: Contents) -> bool:
    item = contents.container
    return is_array(item) and contents.only is None and math.prod(item.shape) > _LARGE


def _holds_run_time(items: Sequence[object]) -> bool:
    pending, seen = list(items), set()
    while pending:
        item = pending.pop()
        if isinstance(item, Traced):
            return True
        kind = kind_of(type(item))
        if id(item) not in seen and kind not in ("atom", "class", "native") and not callable(item):
            seen.add(id(item))
            pending += (*getattr(contents_of(item), "values", ()), *members(item, kind))
    return False


def _gained(before: Contents, after: Contents) -> list[object]:
    """The keys that are new or were None, if nothing else has changed and their values are known at compile time."""
    if kind_of(type(before.container)) not in ("mapping", "record"):
        return []
    old, new = (dict(zip(each.keys, each.values, strict=True)) for each in (before, after))
    gained = {key: value for key, value in new.items() if key not in old or (old[key] is None and value is not None)}
    kept = all(key in new and (value is None or new[key] is value) for key, value in old.items())
    return list(gained) if kept and not _holds_run_time(list(gained.values())) else []


def _without_cached(before: Contents, after: Contents) -> Contents:
    """Less the new values of cached properties that can just as well be computed again."""
    item = after.container
    if kind_of(type(item)) != "record":
        return after

    def is_derived(name: str, value: object) -> bool:
        member = class_member(type(item), name)
        if name in before.keys or not isinstance(member, cached_property):
            return False
        return _holds_run_time([value]) or fingerprint((member.func(item),)) == fingerprint((value,))

    kept = {name: value for name, value in zip(after.keys, after.values, strict=True) if not is_derived(name, value)}
    return after._replace(keys=tuple(kept), values=tuple(kept.values()))
