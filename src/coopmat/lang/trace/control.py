"""Branches and loops, as the calls that `rewrite` puts in place of Python's statements."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

from coopmat.dtypes import bool_, integer
from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.ir.facts import Facts
from coopmat.lang.context import builder, current, is_kernel_code, locate
from coopmat.lang.trace import jumps, limits
from coopmat.lang.trace.containers import cannot_change
from coopmat.lang.trace.jumps import Exit
from coopmat.lang.trace.merging import RESULT, Carried, end_path, join
from coopmat.lang.trace.source import leaves_with_early
from coopmat.lang.trace.state import State, Watch, common_type, is_number, restore, same
from coopmat.lang.values import Index, Traced, Value, as_condition, as_index, as_node, simplify, unify

# Beyond this many early exits, turning them into `else` branches would nest too deep.
_MAX_NESTED_EXITS = 8

T = TypeVar("T")
# Which of "break" and "continue" a loop's body contains.
Jumps = tuple[str, ...]


def decide(test: object) -> bool | ops.Value:
    """A condition's outcome, if it is known at compile time."""
    if not isinstance(test, Value):
        return bool(test)
    node = as_condition(test)
    return bool(node.value) if isinstance(node, ops.Constant) else node


def choose(test: object, then: Callable[[], T], otherwise: Callable[[], T], frame: FrameType | None = None) -> T:
    """`then() if test else otherwise()`. Only with the `frame` that they are in may they change Python state."""
    condition, build = decide(test), builder()
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    watch = None if frame is None else Watch(frame, ())
    arms, exits, has_changed = [], [], False
    for arm in (then, otherwise):
        with build.nested() as block:
            state: State = {RESULT: arm()}
            if watch is not None and frame is not None and watch.has_changed():
                state = watch.capture(frame, {RESULT: state[RESULT]})
                watch.forget_memos([state])
                restore(state)
                has_changed |= watch.has_changed()
                restore(dict(watch.outer.items()))
            exits.append(end_path(state))
        arms.append(block)
    if has_changed and watch is not None:
        for exit in exits:
            exit.state = dict([*watch.outer.items(), *exit.state.items()])
        build.emit(ops.If(condition, *arms))
        return cast(T, (_meet(watch, exits) or {})[RESULT])
    results: list[Any] = [exit.state[RESULT] for exit in exits]
    if all(map(is_number, results)) and all(isinstance(each, ops.Pure) for arm in arms for each in arm[:-1]):
        # Nothing in either arm can fault, so compute both.
        for exit in exits:
            exit.region.inlined = True
            build.region.block += exit.region.block[:-1]
        type = common_type(results)
        return cast(T, Value(build.select(condition, *(as_node(result, type) for result in results))))
    build.emit(ops.If(condition, *arms))
    return cast(T, join(exits)[RESULT])


class Branch:
    """An `if` on a run-time condition."""

    def __init__(self, condition: ops.Value, frame: FrameType, names: Sequence[str]) -> None:
        self.watch = Watch(frame, names)
        self.entry = self.watch.capture(frame)
        self._operation = builder().emit(ops.If(condition, [], []))
        self._exits: list[Exit] = []
        self._operation.then = builder().enter().block

    def end_arm(self, frame: FrameType, alive: bool) -> None:
        if alive:
            self._exits.append(end_path(self.watch.capture(frame)))
        builder().leave()

    def begin_otherwise(self) -> State:
        self._operation.otherwise = builder().enter().block
        restore(self.entry)
        return self.entry

    def finish(self) -> State | None:
        return _meet(self.watch, self._exits)


def _meet(watch: Watch, exits: Sequence[Exit]) -> State | None:
    """The state where these paths meet; None if there are none."""
    if not exits:
        return None
    watch.forget_memos([exit.state for exit in exits])
    state = join(exits, watch.outer)
    restore(state)
    return state


class Scope:
    """Straight-line code that can be left early: a function, an unrolled loop, or one pass of it."""

    def __init__(self, frame: FrameType, names: Sequence[str]) -> None:
        self._watch = Watch(frame, names)
        self._loop = ops.Loop([])
        self._exits: list[Exit] = []
        builder().enter()

    def leave(self, frame: FrameType, extra: dict[str, object] | None = None) -> None:
        self._exits.append(end_path(self._watch.capture(frame, extra), self._loop))

    def finish(self) -> State | None:
        build = builder()
        exits = [exit for exit in self._exits if not exit.abandoned]
        block = build.region.block
        if not exits or (len(exits) == 1 and block[-1] is exits[0]):
            build.leave(inline=True)
            for exit in exits:
                exit.loop = None
            return exits[0].state if exits else None
        build.leave()
        if len(exits) <= _MAX_NESTED_EXITS:
            jumps.fall_out(block, self._loop)
        if any(exit.loop for exit in exits):
            self._loop.body = [*block, ops.Break()]
            build.emit(self._loop)
        else:
            build.region.block += block
        return _meet(self._watch, exits)


@dataclass(frozen=True, eq=False)
class Range(Traced):
    """A `range` whose bounds may be run-time values."""

    start: Index
    stop: Index
    step: Index

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "this range's bounds are known only at run time, so only a `for` statement can take it, or `sum`, `any` "
            "or `all` of a plain generator expression; comprehensions, `enumerate`, `zip` and `len` need constants"
        )

    __len__ = __iter__

    def __reversed__(self) -> Range:
        start, stop, step = (Value(as_index(each)) for each in (self.start, self.stop, self.step))
        toward = choose(step > 0, lambda: 1, lambda: -1)
        # An empty range may end so far from its start that the distance overflows.
        is_empty = choose(step > 0, lambda: stop <= start, lambda: stop >= start)
        last = choose(is_empty, lambda: start - toward, lambda: stop - toward - (stop - toward - start) % step)
        return Range(simplify(last), simplify(start - toward), simplify(-step))

    def begin(self) -> tuple[ops.For, Callable[[], Value]]:
        """The loop, with no body yet, and a function that computes Python's loop variable inside it."""
        start, stop, _ = unify(*(Value(as_index(each)) for each in (self.start, self.stop, self.step)))
        dtype, step = start.type.dtype, simplify(self.step)
        if isinstance(step, int) and step > 0 and stop.facts.high - 1 + step <= dtype.bounds[1]:
            low, divisor = start.facts.low, min(start.facts.divisor, step & -step)
            facts = Facts(low, max(stop.facts.high - 1, low + divisor), divisor).wrapped(dtype)
            index = ops.BlockArgument(start.type, facts=facts)
            return ops.For(index, start, stop, step, []), lambda: Value(index)
        # Count the iterations first. The distance is unsigned, so that it cannot overflow.
        first, last, stride = Value(start), Value(stop), Value(as_index(step, dtype))
        unsigned = integer(dtype.bits, signed=False)
        distance = choose(stride > 0, lambda: last - first, lambda: first - last).astype(unsigned)
        runs = ((stride > 0) & (first < last)) | ((stride < 0) & (first > last))
        count = (((distance - 1) // abs(stride).astype(unsigned) + 1) * runs).astype(dtype)
        loop, counter = Range(0, count, 1).begin()

        def variable() -> Value:
            value = first + counter() * stride
            if not isinstance(value._node, ops.Leaf) and (upward := decide(stride >= 0)) in (True, False):
                low, high = (start.facts.low, stop.facts.high - 1) if upward else (stop.facts.low + 1, start.facts.high)
                value._node.facts = Facts(low, max(low + 1, high), value._node.facts.divisor).wrapped(dtype)
            return value

        return loop, variable


class RunTimeLoop:
    """A `for` over a range, or a `while`."""

    def __init__(self, iterable: Range | None, frame: FrameType, names: Sequence[str]) -> None:
        self._watch = Watch(frame, names)
        self._carried = Carried(self._watch.capture(frame))
        self._operation: ops.For | ops.Loop
        self._variable: Callable[[], Value] | None
        self._operation, self._variable = iterable.begin() if iterable is not None else (ops.Loop([]), None)
        self._location = locate()
        self._settled = False
        self.item: object = None

    def begin_pass(self, frame: FrameType) -> State | None:
        if self._settled:
            return None
        trace = current()
        self._before = len(trace.exits), trace.shared_bytes, dict(trace.scratch), dict(trace.sealed)
        self._repeats: list[Exit] = []
        self._breaks: list[Exit] = []
        index = [self._operation.index] if isinstance(self._operation, ops.For) else []
        trace.builder.enter(*index).repeats = True
        self.item = self._variable() if self._variable else None
        return self._read()

    def _read(self) -> State:
        state = self._carried.read()
        restore(state)
        return state

    def jump(self, frame: FrameType, repeats: bool) -> None:
        exit = end_path(self._watch.capture(frame), self._operation, repeats=repeats)
        # A `for` also ends without a break, so everything leaves it through the carried variables.
        (self._repeats if repeats or self._variable else self._breaks).append(exit)

    def end_pass(self, frame: FrameType, alive: bool) -> None:
        trace = current()
        if alive:
            self._repeats.append(end_path(self._watch.capture(frame)))
        self._operation.body = trace.builder.leave()
        exits = [exit for exit in self._repeats if not exit.abandoned]
        self._watch.forget_memos([exit.state for exit in exits])
        self._settled = self._carried.write_back(exits)
        if not self._settled:
            first_exit, trace.shared_bytes, trace.scratch, trace.sealed = self._before
            for exit in trace.exits[first_exit:]:
                exit.abandoned = True

    def finish(self, frame: FrameType) -> State | None:
        self._carried.initialize()
        builder().emit(self._operation).location = self._location
        if self._variable is None:
            return _meet(self._watch, [exit for exit in self._breaks if not exit.abandoned])
        return self._read()


class UnrolledLoop:
    """A `for` over anything but a range."""

    def __init__(self, iterable: Iterable[object], frame: FrameType, names: Sequence[str], jumps: Jumps) -> None:
        self._items = iter(iterable)
        self._pace = limits.Pace(iterable, may_stop="break" in jumps)
        self._names = names
        self._whole = Scope(frame, names) if jumps else None
        self._pass: Scope | None = None
        self._alive = True
        self.item: object = None

    def begin_pass(self, frame: FrameType) -> State | None:
        self.item = next(self._items, self) if self._alive else self
        if self.item is self:
            return None
        self._pace.begin_pass()
        limits.count_pass(self._pace.begun)
        self._pass = Scope(frame, self._names) if self._whole else None
        return UNCHANGED

    def jump(self, frame: FrameType, repeats: bool) -> None:
        scope = self._pass if repeats else self._whole
        assert scope is not None
        scope.leave(frame)
        if not repeats:  # if any pass follows, this `break` was a run-time one, which spares no tracing
            self._pace.may_stop = False

    def end_pass(self, frame: FrameType, alive: bool) -> State | None:
        state = _close(self._pass, frame, alive)
        self._alive = state is not None
        return state

    def finish(self, frame: FrameType) -> State | None:
        self._pace.finish()
        return _close(self._whole, frame, self._alive)


# Stands for a state in which no name needs rebinding.
UNCHANGED: State = {}


def _close(scope: Scope | None, frame: FrameType, alive: bool) -> State | None:
    if scope is None:
        return UNCHANGED if alive else None
    if alive:
        scope.leave(frame)
    return scope.finish()


def unroll(*bounds: Any) -> tuple[int, ...]:
    """Takes what `range` does, but the loop runs in Python, so its variable is a constant."""
    values = range(*map(simplify, bounds))
    limits.check_passes(len(values[: limits.MAX_PASSES + 1]))
    return tuple(values)


def make_range(*bounds: Any) -> range | Range:
    bounds = tuple(map(simplify, bounds))
    if not any(isinstance(bound, Traced) for bound in bounds):
        return range(*bounds)
    placeholder = range(*(1 if isinstance(bound, Traced) else bound for bound in bounds))  # Python's own checks
    return Range(*(*bounds, placeholder.step)[:3]) if len(bounds) > 1 else Range(0, bounds[0], 1)


@contextmanager
def unchanged(watch: Watch, frame: FrameType) -> Iterator[None]:
    """Guards conditional code that has no way to carry a change out."""
    before = watch.capture(frame)
    yield
    after = watch.capture(frame)
    watch.forget_memos([after])
    restore(after)
    for place, item in before.items():
        if isinstance(place, int):
            if not item.is_current():
                raise cannot_change(item.container)
        elif not same(item, after.get(place)) and (not isinstance(item, Value) or builder().visible(item._node)):
            raise CompileError(f"`{place}` cannot change here; use an `if` or `for` statement, or `coopmat.private`")


@contextmanager
def _block(frame: FrameType, *arguments: ops.BlockArgument) -> Iterator[ops.Block]:
    with unchanged(Watch(frame, tuple(frame.f_locals)), frame), builder().nested(*arguments) as block:
        yield block
    if is_kernel_code(frame.f_code.co_filename) and leaves_with_early(frame):
        raise CompileError("leaving a `with` block early is not supported in a kernel")


@contextmanager
def when(condition: object) -> Iterator[None]:
    """`if`, for code with no source file. It cannot change a name that is bound outside it."""
    with _block(sys._getframe(2)) as block:  # past the context manager
        yield
    builder().emit(ops.If(as_condition(condition), block, []))


@contextmanager
def loop(*bounds: Index) -> Iterator[Value]:
    """`for … in range(…)`, for code with no source file. It cannot change a name that is bound outside it."""
    bounded = make_range(*bounds)
    operation, variable = Range(bounded.start, bounded.stop, bounded.step).begin()
    with _block(sys._getframe(2), operation.index) as operation.body:
        yield variable()
    builder().emit(operation)


def truth(item: object) -> bool | Value:
    return item.astype(bool_) if isinstance(item, Value) else bool(item)
