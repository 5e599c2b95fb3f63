"""The patterns of `match`, for a subject whose shape is known at compile time and whose numbers may not be.

`rewrite` turns each pattern into calls of the functions here, which make a function of the subject.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from coopmat.lang.context import warn
from coopmat.lang.trace import control, operators
from coopmat.lang.values import Value, simplify

# A class pattern gives these the subject itself, as in `case int(n)`.
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class Outcome(NamedTuple):
    # A bool, or a run-time one.
    holds: Any
    captures: dict[str, object]


Pattern = Callable[[Any], Outcome]

_NO = Outcome(False, {})


def _every(outcomes: Iterable[Outcome]) -> Outcome:
    holds = True
    captures: dict[str, object] = {}
    for outcome in outcomes:
        if (holds := simplify(holds & outcome.holds)) is False:
            return _NO
        captures |= outcome.captures
    return Outcome(holds, captures)


def value(get: Callable[[], object]) -> Pattern:
    return lambda subject: Outcome(control.truth(operators.same_item(subject, get())), {})


def singleton(constant: object) -> Pattern:
    return lambda subject: Outcome(operators.is_(subject, constant), {})


def capture(name: str | None, pattern: Pattern | None = None) -> Pattern:
    def match(subject: object) -> Outcome:
        own = Outcome(True, {name: subject} if name else {})
        return _every([pattern(subject), own]) if pattern else own

    return match


def either(*patterns: Pattern) -> Pattern:
    def match(subject: object) -> Outcome:
        possible = []
        for pattern in patterns:
            if (outcome := pattern(subject)).holds is not False:
                possible.append(outcome)
            if outcome.holds is True:
                break
        return functools.reduce(_first_of, possible) if possible else _NO

    return match


def _first_of(first: Outcome, second: Outcome) -> Outcome:
    names = list(first.captures)
    chosen = control.choose(
        first.holds, lambda: tuple(map(first.captures.get, names)), lambda: tuple(map(second.captures.get, names))
    )
    holds = True if second.holds is True else simplify(first.holds | second.holds)
    return Outcome(holds, dict(zip(names, chosen, strict=True)))


def sequence(star: int | None, *patterns: Pattern) -> Pattern:
    """`star` is the position of the pattern that takes the rest."""

    def match(subject: Any) -> Outcome:
        is_sequence = isinstance(subject, Sequence) and not isinstance(subject, str | bytes | bytearray)
        if not is_sequence and not (isinstance(subject, Value) and len(subject) > 1):
            return _NO
        items: list[object] = list(subject)
        if star is not None and len(items) >= len(patterns) - 1:
            rest = slice(star, len(items) - (len(patterns) - 1 - star))
            items[rest] = [items[rest]]
        if len(items) != len(patterns):
            return _NO
        return _every(pattern(item) for pattern, item in zip(patterns, items, strict=True))

    return match


def mapping(rest: str | None, keys: Sequence[object], *patterns: Pattern) -> Pattern:
    def match(subject: Any) -> Outcome:
        if not isinstance(subject, Mapping) or not all(key in subject for key in keys):
            return _NO
        others = capture(rest)({key: subject[key] for key in subject if key not in keys} if rest else None)
        return _every([*(pattern(subject[key]) for key, pattern in zip(keys, patterns, strict=True)), others])

    return match


def instance(get: Callable[[], Any], keywords: Sequence[str], *patterns: Pattern) -> Pattern:
    """The last of `patterns` belong to `keywords`."""

    def match(subject: Any) -> Outcome:
        kind, count = get(), len(patterns) - len(keywords)
        if isinstance(subject, Value) and kind in (bool, int, float):
            warn(f"`case {kind.__name__}()` never matches a run-time value; put `case coopmat.Value()` first")
        if not isinstance(subject, kind):
            return _NO
        itself = issubclass(kind, _SELF_MATCHING) and not hasattr(kind, "__match_args__")
        positional = ("",) if itself else getattr(kind, "__match_args__", ())
        if count > len(positional):
            raise TypeError(f"{kind.__name__}() accepts {len(positional)} positional sub-patterns ({count} given)")
        names = *positional[:count], *keywords
        if not all(hasattr(subject, name) for name in names if name):
            return _NO
        parts = (getattr(subject, name) if name else subject for name in names)
        return _every(pattern(part) for pattern, part in zip(patterns, parts, strict=True))

    return match
