"""What each expression of one function may stand for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING

from coopmat.lang.trace.reads import uses
from coopmat.lang.trace.reads.observer import Candidates, Known, exact, inexact
from coopmat.lang.trace.reads.uses import LOOPED_OVER, SUSPENDS, Expression, uses_of

if TYPE_CHECKING:
    from coopmat.lang.trace.reads.lookups import Lookups


def _without_repeats(candidates: Candidates) -> Candidates:
    return list({(each.slot, id(each.value)): each for each in candidates}.values())


class Scope:
    """One function's names, for one set of arguments. A function inside it has a scope of its own."""

    def __init__(
        self, reads: Lookups, function: Known, code: CodeType, bound: dict[str, Candidates], outer: Scope | None
    ) -> None:
        self._reads, self._function, self._code, self._bound, self._outer = reads, function, code, bound, outer
        self._uses = uses_of(code)
        self._values: dict[Expression, Candidates] = {}
        self._variables: dict[str, Candidates | None] = {}
        self._circular: set[str] = set()

    def run(self) -> Candidates:
        reads, found = self._reads, self._uses
        reads.running.append(self._code)
        reads.names.update(dict.fromkeys(found.names))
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
            looped = inexact(self._assigned(LOOPED_OVER)) if code.co_varnames[:1] == (LOOPED_OVER,) else []
            reads.use(Scope(reads, self._function, code, {LOOPED_OVER: looped}, self).run())
        if self._code.co_flags & SUSPENDS:  # its caller gets a generator
            reads.use(results)
            results = []
        reads.running.pop()
        return results if len(found.returned) == 1 else inexact(results)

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
        self._variables[name] = found = found if sources == 1 and name not in self._uses.shared else inexact(found)
        return found

    def _is_parameter(self, name: str) -> bool:
        named, variadic, keywords = inspect.getargs(self._code)
        return name in (*named, variadic, keywords)

    def _evaluate(self, expression: Expression) -> Candidates:
        if expression not in self._values:
            self._values[expression] = _without_repeats(self._candidates(expression))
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
                if exact(self._evaluate(owner)) is None:
                    reads.use(self._evaluate(index))
                return self._through(owner, lambda each: reads.item(each, self._evaluate(index)))
            case uses.Each(owner):
                return self._through(owner, reads.each)
            case uses.Call(uses.Global("globals"), []):
                return inexact([reads.globals_of(self._function)])
            case uses.Call(function, arguments, keywords):
                given, count = list(map(self._evaluate, arguments)), len(arguments) - len(keywords)
                named = dict(zip(keywords, given[count:], strict=True))
                return reads.call(self._evaluate(function), given[:count], named)
        return []

    def _through(self, owner: Expression, step: Callable[[Known], Candidates]) -> Candidates:
        owners = self._evaluate(owner)
        found = [each for known in owners for each in step(known)]
        return found if exact(owners) else inexact(found)
