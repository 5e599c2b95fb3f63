"""Calls Python functions as part of a kernel."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang import functions, printing
from coopmat.lang.context import builder, is_kernel_code
from coopmat.lang.trace import control, limits, operators, patterns, sums
from coopmat.lang.trace.control import Branch, Jumps, Range, RunTimeLoop, Scope, UnrolledLoop
from coopmat.lang.trace.diagnosis import on_host
from coopmat.lang.trace.merging import RESULT
from coopmat.lang.trace.objects import DISPATCHER, class_member
from coopmat.lang.trace.reads.uses import SUSPENDS
from coopmat.lang.trace.rewrite import FACTORY, rewrite
from coopmat.lang.trace.scripts import Scripted, ScriptedLoop
from coopmat.lang.trace.source import compile_definition, find_definition
from coopmat.lang.trace.state import State
from coopmat.lang.trace.stores import stored_to
from coopmat.lang.values import Traced, Value


def _extremum(python: Callable[..., Any], ours: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*operands: Any, **options: Any) -> Any:
        items = list(operands[0] if len(operands) == 1 else operands)
        if options or not any(isinstance(item, Traced) for item in items):
            return python(items, **options)
        return functools.reduce(ours, items)

    return choose


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(builtins.range): control.make_range,
    id(builtins.min): _extremum(min, functions.minimum),
    id(builtins.max): _extremum(max, functions.maximum),
    id(builtins.print): printing.print_,
    id(builtins.any): lambda items, /: operators.any_of(items, sys._getframe(1)),
    id(builtins.all): lambda items, /: operators.all_of(items, sys._getframe(1)),
    id(builtins.bool): lambda item=False, /: control.truth(item),
    id(operator.truth): control.truth,
    id(operator.not_): operators.negation,
    id(operator.is_): operators.is_,
    id(operator.is_not): operators.RELATIONS["IsNot"],
    **{id(each): on_host(each, each.__name__) for each in (float, int, round)},
}
# Their functions compute on the host, and most have a namesake in the language.
_HOST_PACKAGES = frozenset({"cmath", "cupy", "jax", "jaxlib", "math", "numpy", "scipy", "torch"})


def _host_name(function: Any) -> str | None:
    named = function if isinstance(function, type | FunctionType | BuiltinFunctionType | np.ufunc) else type(function)
    package = "numpy" if isinstance(function, np.ufunc) else str(named.__module__).partition(".")[0]
    return f"{package}.{getattr(function, '__name__', named.__name__)}" if package in _HOST_PACKAGES else None


def _dispatched(generic: Any) -> Callable[..., Any]:
    """For a function made by `functools.singledispatch`."""
    return lambda first, /, *rest, **keywords: traced(generic.dispatch(type(first)))(first, *rest, **keywords)


def traced(function: Any) -> Any:
    """The version of a callable in which `if`, `for` and `while` accept run-time values."""
    if isinstance(function, FunctionType):
        code = function.__code__
        if str(function.__globals__.get("__name__")).partition(".")[0] in _HOST_PACKAGES:
            return on_host(function, _host_name(function) or function.__name__)
        if code is DISPATCHER:
            return _dispatched(function)
        rewritten = _rewritten(code, code.co_filename) if is_kernel_code(code.co_filename) else None
        if rewritten is None:
            return function
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple(cells.get(name, _FACTORY_CELL) for name in rewritten.co_freevars)
        result = FunctionType(rewritten, function.__globals__, function.__name__, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
        return result
    if isinstance(function, MethodType):
        return MethodType(traced(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(traced(function.func), *function.args, **function.keywords)
    if id(function) in _BUILTINS:
        return _BUILTINS[id(function)]
    if type(function) is BuiltinFunctionType and function.__qualname__ in ("dict.get", "list.count", "tuple.count"):
        return operators.searching(function)
    if name := _host_name(function):
        return on_host(function, name)
    if isinstance(call := class_member(type(function), "__call__"), FunctionType):
        return MethodType(traced(call), function)
    return function


@functools.lru_cache(maxsize=4096)
def _rewritten(code: CodeType, file: str) -> CodeType | None:
    """`file` is part of the key because equal code objects may come from different files."""
    if code.co_flags & SUSPENDS or FACTORY in code.co_freevars:
        return None
    definition = find_definition(code)
    return compile_definition(rewrite(definition, file), code, [FACTORY]) if definition else None


class Activation:
    """One call of a rewritten function. Methods that return True ask it to rebind its names to `values`."""

    UNBOUND = object()

    callee = staticmethod(traced)
    paced = staticmethod(limits.paced)
    truth = staticmethod(control.truth)
    negation = staticmethod(operators.negation)
    accumulated = staticmethod(sums.accumulated)
    stored_to = staticmethod(stored_to)
    patterns = patterns

    def __init__(self) -> None:
        limits.count_call(sys._getframe(1))
        self.alive = True
        self.values: list[object] = []
        self._branches: list[Branch | bool] = []
        self._loops: list[tuple[RunTimeLoop | UnrolledLoop | ScriptedLoop, tuple[str, ...]]] = []
        self._rebinds = False

    def _adopt(self, state: State | None, names: Any) -> bool:
        self.alive = state is not None
        if state is None or state is control.UNCHANGED:
            return False
        self.values = [state.get(name, self.UNBOUND) for name in names]
        return True

    def begin_function(self) -> None:
        self._function = Scope(sys._getframe(1), ())

    def leave(self, result: object) -> None:
        self._function.leave(sys._getframe(1), {RESULT: result})
        for loop, _ in self._loops:
            if isinstance(loop, ScriptedLoop):
                loop.is_left_early = True
        self.alive = False

    def end_function(self) -> object:
        if self.alive:
            self._function.leave(sys._getframe(1), {RESULT: None})
        return (self._function.finish() or {}).get(RESULT)

    def begin_if(self, test: object, names: tuple[str, ...]) -> bool:
        condition = control.decide(test)
        self._branches.append(condition if isinstance(condition, bool) else Branch(condition, sys._getframe(1), names))
        return condition is not False

    def end_then(self) -> bool:
        branch = self._branches[-1]
        if isinstance(branch, bool):
            return False
        branch.end_arm(sys._getframe(1), self.alive)
        return self._adopt(branch.begin_otherwise(), branch.watch.names)

    def begin_else(self) -> bool:
        return self._branches[-1] is not True

    def end_if(self) -> bool:
        branch = self._branches.pop()
        if isinstance(branch, bool):
            return False
        branch.end_arm(sys._getframe(1), self.alive)
        return self._adopt(branch.finish(), branch.watch.names)

    def begin_for(self, iterable: Any, names: tuple[str, ...], targets: tuple[str, ...], jumps: Jumps) -> None:
        frame = sys._getframe(1)
        if isinstance(iterable, Scripted):
            self._loops.append((ScriptedLoop(iterable, [each for each in names if each not in targets], jumps), names))
        elif isinstance(iterable, range | Range):
            bounds = Range(iterable.start, iterable.stop, iterable.step)
            self._loops.append((RunTimeLoop(bounds, frame, [each for each in names if each not in targets]), names))
        else:
            self._loops.append((UnrolledLoop(iterable, frame, names, jumps), names))

    def begin_while(self, names: tuple[str, ...]) -> None:
        self._loops.append((RunTimeLoop(None, sys._getframe(1), names), names))

    def begin_pass(self) -> bool:
        loop, names = self._loops[-1]
        state = loop.begin_pass(sys._getframe(1))
        self._rebinds = self._adopt(state, names)
        return state is not None

    def rebinds(self) -> bool:
        return self._rebinds

    @property
    def item(self) -> object:
        return self._loops[-1][0].item

    def jump(self, repeats: bool) -> None:
        self._loops[-1][0].jump(sys._getframe(1), repeats)
        self.alive = False

    def end_pass(self) -> bool:
        loop, names = self._loops[-1]
        return self._adopt(loop.end_pass(sys._getframe(1), self.alive), names)

    def end_loop(self) -> bool:
        loop, names = self._loops.pop()
        return self._adopt(loop.finish(sys._getframe(1)), names)

    @staticmethod
    def choose(test: object, then: Callable[[], Any], otherwise: Callable[[], Any], depth: int = 1) -> Any:
        if not isinstance(test, Value):
            return then() if test else otherwise()
        return control.choose(test, then, otherwise, sys._getframe(depth))

    def both(self, left: object, right: Callable[[], Any]) -> Any:
        return self.choose(left, right, lambda: left, depth=2)

    def either(self, left: object, right: Callable[[], Any]) -> Any:
        return self.choose(left, lambda: left, right, depth=2)

    @staticmethod
    def compare(left: object, relation: str, right: object, *rest: Any) -> Any:
        """In a chain, `rest` holds each further relation, and a function that gives its right side."""
        return _chain(sys._getframe(1), left, relation, right, *rest)

    @staticmethod
    def summing(function: Any) -> Any:
        return sums.sum_ if function is builtins.sum else traced(function)

    @staticmethod
    def reduce(function: Any, version: Any, items: Any, terms: Callable[[Any], Any], *rest: Any, **named: Any) -> Any:
        """`function(terms(items))`, where `version` is what kernels call in its place."""
        frame = sys._getframe(1)
        if isinstance(items, Range) and function in (all, any, sum):
            return operators.reduce_in_loop(function, items, terms, frame, *rest, **named)
        if function is all or function is any:
            return (operators.all_of if function is all else operators.any_of)(terms(items), frame, *rest, **named)
        return version(terms(items), *rest, **named)

    @staticmethod
    def filter(test: object) -> bool:
        if not isinstance(decided := control.decide(test), bool):
            raise CompileError(
                "a comprehension's `if` needs a constant, since it decides how many items there are; "
                "write `item if condition else 0`, or a `for` statement"
            )
        return decided

    def check_raise(self) -> None:
        if any(isinstance(each, Branch) for each in self._branches):
            raise CompileError("a kernel cannot `raise` under a run-time condition; the simulator checks an `assert`")

    @staticmethod
    def assert_(test: object, message: Callable[[], object] | None = None) -> None:
        condition = control.decide(test)
        if condition is False:
            raise AssertionError(*([message()] if message else []))
        if condition is not True:
            builder().emit(ops.Assert(condition, _text(message)))


def _chain(frame: FrameType, left: object, relation: str, right: object, *rest: Any) -> Any:
    holds = operators.compare(left, relation, right, frame)
    if not rest:
        return holds
    return control.choose(holds, lambda: _chain(frame, right, rest[0], rest[1](), *rest[2:]), lambda: holds, frame)


def _text(message: Callable[[], object] | None) -> str:
    """An assertion's message, unless it needs run-time values. The error quotes the line in any case."""
    try:
        with builder().nested():
            text = message() if message else ""
    except CompileError:
        builder().leave()
        return ""
    return text if isinstance(text, str) else ""


_FACTORY_CELL = CellType(Activation)
