"""Python's operators that ask for a truth value on their own, made to take run-time ones.

`x in (1, 3)` and `(x, y) == (1, 2)` compare their items inside Python, which cannot branch on the outcome. `is` cannot
be overloaded at all, and would silently be false.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from enum import IntEnum, IntFlag
from types import FrameType, SimpleNamespace
from typing import Any, cast

from coopmat.dtypes import bool_
from coopmat.errors import CompileError
from coopmat.lang.context import current
from coopmat.lang.functions import where
from coopmat.lang.trace import control, limits
from coopmat.lang.trace.control import Range, truth
from coopmat.lang.trace.state import is_number, same
from coopmat.lang.values import NotConstantError, Value, as_node, simplify

_SEQUENCES = (tuple, list, deque)
_END = object()


def negation(item: object) -> object:
    return ~item.astype(bool) if isinstance(item, Value) else not item


def _search(items: Iterable[object], wanted: bool, frame: FrameType | None) -> Any:
    """Whether any item has this truth value. As in Python, none is computed after the first that does."""
    remaining, is_lazy = iter(items), not isinstance(items, (*_SEQUENCES, Value))
    found: Any = False
    ended, count = False, 0

    def step() -> object:
        nonlocal ended
        ended = (item := next(remaining, _END)) is _END
        return not ended and (truth(item) if wanted else negation(item))

    while not ended and found is not True:
        if found is False:
            found = simplify(step())
            continue
        limits.count_pass(count := count + 1)
        if is_lazy:
            before = _shared_names(frame)
            found = simplify(control.choose(found, lambda: True, step, frame))
            _check_unassigned(before, _shared_names(frame))
        else:
            found = simplify(found | step())
    return found


def _shared_names(frame: FrameType | None) -> dict[str, object]:
    """Its names that a generator expression could assign with `:=`."""
    if frame is None:
        return {}
    local, code = frame.f_locals, frame.f_code
    return {name: local.get(name) for name in (*code.co_cellvars, *code.co_freevars)}


def _check_unassigned(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    for name in before:
        if not same(before[name], after[name]):
            raise CompileError(
                f"`{name}` changed under run-time control inside a generator expression, which cannot carry it out; "
                "write a `for` statement with a `break`"
            )


def any_of(items: Iterable[object], frame: FrameType | None = None) -> Any:
    return _search(items, True, frame)


def all_of(items: Iterable[object], frame: FrameType | None = None) -> Any:
    return negation(_search(items, False, frame))


def reduce_in_loop(
    function: Callable[..., Any], bounds: Range, terms: Callable[[Any], Any], frame: FrameType, start: Any = 0
) -> Any:
    """`sum`, `any` or `all` of a generator expression over a range whose bounds are known only at run time."""
    first = start if function is sum else False
    # The loop carries what is in this list, as it does the rest of the frame's objects.
    held = [Value(as_node(first)) if is_number(first) else first]
    scope = cast(FrameType, SimpleNamespace(f_locals={**frame.f_locals, "the total": held}, f_code=frame.f_code))
    loop = control.RunTimeLoop(bounds, scope, ())

    def term() -> Any:
        (item,) = terms([loop.item])
        return item if function is sum else truth(item) if function is any else negation(item)

    while loop.begin_pass(scope) is not None:
        held[0] = held[0] + term() if function is sum else control.choose(held[0], lambda: True, term, scope)
        loop.end_pass(scope, alive=True)
    loop.finish(scope)
    return negation(held[0]) if function is all else held[0]


def _is_flag(item: object) -> bool:
    return isinstance(item, bool) or (isinstance(item, Value) and item.dtype is bool_ and len(item) == 1)


def _check_identity(left: object, right: object) -> None:
    """One of several objects that is chosen at run time is a copy, and so is none of them."""
    copies = current().copies
    if copies and left is not right and type(left) is type(right) and (id(left) in copies or id(right) in copies):
        raise CompileError(
            f"which {type(left).__name__} this is is known only at run time, so it has no identity to compare; "
            "keep the condition that chose it"
        )


def _equals_only_itself(item: Any) -> bool:
    kind: Any = type(item)
    return kind.__eq__ is object.__eq__


def searching(method: Any) -> Callable[..., Any]:
    """For `dict.get` and `list.count`, which would silently miss a copy."""

    def search(item: object, *rest: object) -> Any:
        for each in method.__self__ if current().copies and _equals_only_itself(item) else ():
            _check_identity(item, each)
        return method(item, *rest)

    return search


def is_(left: Any, right: Any) -> Any:
    # Where paths meet, the members of an `IntEnum` become run-time integers.
    is_member = isinstance(left, Value) and isinstance(right, IntEnum | IntFlag)
    is_member |= isinstance(right, Value) and isinstance(left, IntEnum | IntFlag)
    if is_member or (left is not right and _is_flag(left) and _is_flag(right)):
        return left == right
    _check_identity(left, right)
    return left is right


def _fields(item: Any, method: str) -> tuple[object, ...] | None:
    """What a dataclass compares, if it has not written that method itself."""
    code = getattr(getattr(type(item), method), "__code__", None)
    if not dataclasses.is_dataclass(item) or code is None or not code.co_filename.startswith("<string"):
        return None
    return tuple(getattr(item, each.name) for each in dataclasses.fields(item) if each.compare)


def _as_sequences(left: Any, right: Any, method: str) -> tuple[Any, Any] | None:
    if any(isinstance(left, kind) and isinstance(right, kind) for kind in _SEQUENCES):
        return left, right
    if isinstance(left, dict) and isinstance(right, dict):
        return (list(left.values()), [right[key] for key in left]) if left.keys() == right.keys() else ([], [None])
    pair = _fields(left, method), _fields(right, method)
    return None if pair[0] is None or pair[1] is None else pair


def equal(left: Any, right: Any) -> Any:
    if _equals_only_itself(left):
        _check_identity(left, right)
    try:
        return left == right
    except NotConstantError:
        if (pair := _as_sequences(left, right, "__eq__")) is None:
            raise
    return len(pair[0]) == len(pair[1]) and all_of(list(map(same_item, *pair)))


def same_item(left: object, right: object) -> Any:
    if isinstance(left, Value) != isinstance(right, Value) and any(map(_is_never_a_number, (left, right))):
        return False
    return left is right or equal(left, right)


def _is_never_a_number(item: object) -> bool:
    return item is None or isinstance(item, (str, bytes, *_SEQUENCES))


def not_equal(left: Any, right: Any) -> Any:
    if _equals_only_itself(left):
        _check_identity(left, right)
    try:
        return left != right
    except NotConstantError:
        return negation(equal(left, right))


def _ordering(relation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare(left: Any, right: Any) -> Any:
        try:
            return relation(left, right)
        except NotConstantError:
            if (pair := _as_sequences(left, right, f"__{relation.__name__}__")) is None:
                raise
        # The first items that differ decide, and the lengths if none do.
        result = relation(*map(len, pair))
        for first, second in reversed(list(zip(*pair, strict=False))):
            if (tied := simplify(same_item(first, second))) is not True:
                result = compare(first, second) if tied is False else where(tied, result, compare(first, second))
        return result

    return compare


def _in_range(item: Any, bounds: range | Range) -> Any:
    start, stop, step = bounds.start, bounds.stop, bounds.step
    if isinstance(item, Value) and not item.dtype.is_float and item.dtype.bits < 32:
        item = item.astype("i32")
    inside = control.choose(step > 0, lambda: (start <= item) & (item < stop), lambda: (stop < item) & (item <= start))
    return inside & (item % step == start % step)


def contains(item: Any, container: Any, frame: FrameType | None = None) -> Any:
    if isinstance(container, Range) or (isinstance(container, range) and isinstance(item, Value)):
        return _in_range(item, container)
    if isinstance(container, Iterator):
        return any_of((same_item(each, item) for each in container), frame)
    is_builtin = isinstance(container, (*_SEQUENCES, Set, Mapping, ValuesView))
    if is_builtin and _equals_only_itself(item) and current().copies:
        for each in container:
            _check_identity(item, each)
    try:
        if not (is_builtin and isinstance(item, Value)):
            return item in container
    except NotConstantError:
        if not is_builtin and not isinstance(container, Value):
            raise
    members = sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    return any_of([same_item(each, item) for each in members])


# By the names that `ast` gives them.
RELATIONS: dict[str, Callable[..., Any]] = {
    "Eq": equal,
    "NotEq": not_equal,
    "Lt": _ordering(operator.lt),
    "LtE": _ordering(operator.le),
    "Gt": _ordering(operator.gt),
    "GtE": _ordering(operator.ge),
    "Is": is_,
    "IsNot": lambda left, right: negation(is_(left, right)),
}


def compare(left: Any, relation: str, right: Any, frame: FrameType) -> Any:
    if relation in RELATIONS:
        return RELATIONS[relation](left, right)
    found = contains(left, right, frame)
    return found if relation == "In" else negation(found)
