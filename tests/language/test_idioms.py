"""Python that a newcomer writes without thinking."""

import enum
import operator
import types
from dataclasses import dataclass

import numpy as np
import pytest
from language.kit import INPUTS, agrees_with_python, marked_line, refused, run

import coopmat as cm


def test_a_vector_from_a_generator():
    assert run(lambda x: sum(cm.vector(x + lane for lane in cm.unroll(4)))) == (4 * INPUTS + 6).tolist()


def test_a_literal_word_in_a_packed_dot():
    def sum_of_bytes(x):
        return cm.packed_dot(cm.bitcast(x, cm.uint32), 0x81010101, factors=("i8", "u8"))

    assert run(sum_of_bytes) == (INPUTS.view(np.int8).reshape(-1, 4) @ [1, 1, 1, 0x81]).tolist()


def test_a_numpy_scalar_on_the_left():
    agrees_with_python(lambda x: np.int32(3) * x + (np.int32(2) < x))


@dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int


class Pair:
    def __init__(self, x, y=0):
        self.x, self.y = x, y


class Base:
    def value(self, x):
        return x * 2


class Derived(Base):
    def value(self, x):
        return super().value(x) if x > 2 else x < 0 and super().value(-x)


class Limits:
    LOW, HIGH = 1, 6


def matches_flags(x):
    match (x > 1, x % 2 == 0):
        case (True, True):
            result = 1
        case (True, _) | (_, True):
            result = 2
        case _:
            result = 3
    return result


def matches_numbers(x):
    match x:
        case 0 | -1 as small:
            return small - 10
        case Limits.HIGH:
            return 60
        case "text" | None:
            return 99
        case other if other > 3:
            return other * 2
    return -x


def matches_structure(x):
    match {"point": Point(x % 3, x), "rest": [x % 2, 5, x], "more": 7}:
        case {"point": Point(0, y), **others}:
            return y + others["more"]
        case {"point": Point(x=1), "rest": [1, *_, last] | [0, last, _]}:
            return last * 100
        case {"absent": _} | [_]:
            return 99
    return 1


def keeps_what_a_failed_guard_bound(x):
    first = second = -9
    match (x % 2, x):
        case (0, first) if first > 4:
            pass
        case (1, second):
            pass
    return first * 100 + second


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


def uses_is_on_members(x):
    return ((Level.LOW if x > 1 else Level.HIGH) is Level.LOW) + 2 * operator.is_(x > 4, True)


def uses_is(x):
    flag = x > 1
    return (flag is True) + 2 * (flag is not False) + 4 * (flag is (x > 4)) + 8 * (x is True) + 16 * (False is flag)


def uses_in(x):
    places = (1, 3), [x - 1, 4], {2, 5}, {6: 0}, {0: 7}.values(), range(-2, 9, 3), range(7, 0, -2), (None, "a", 8), ()
    found = [x in place for place in places] + [x not in (1, 3), 2 in (x, -x), x in iter([2, 4]), 4 in range(0, x, 2)]
    return sum(each << place for place, each in enumerate([*found, (x, 1) in [(2, 1), (3, 2)]]))


def compares_containers(x):
    pair, other = (x % 3, x), (1, 4)
    found = [pair == other, pair != other, pair < other, pair <= other, pair > other, pair >= other, pair < (*other, 0)]
    found += [[x, [x]] == [2, [2]], {"a": x} == {"a": 3}, Point(*pair) == Point(*other), Point(*pair) < Point(*other)]
    return sum(each << place for place, each in enumerate([*found, (0, 0) < pair < other]))


def stops_early(x):
    def note(limit):
        calls[0] += 1
        return x > limit

    calls = [0]
    found = any(note(limit) for limit in (6, 3, 0)), all(note(limit) for limit in (0, 3, 6))
    return calls[0] * 100 + sum(found) + 4 * any([x, 0]) + 8 * all((x, x - 1)) + 16 * any([]) + 32 * bool(x)


def has_effects_in_expressions(x):
    def bump():
        calls[0] = calls[0] * 2 + 1
        return 6

    calls = [0]
    found = (1 < x < bump()) + (x > 4 and bump() > x) + (bump() if x % 2 else 0)
    return calls[0] * 100 + found


def counts_down(x):
    total = 0
    for start, step in [(0, 1), (-2, 3), (5, -2), (1, x % 3 + 1)]:
        for i in reversed(range(start, x, step)):
            total = (total * 7 + i) % 1009
    return total


def reduces_over_a_run_time_range(x):
    def note(i):
        calls[0] += 1
        return i

    calls = [0]
    found = any(note(i) > 3 for i in range(x)), all(note(i) % 5 for i in reversed(range(x)))
    total = sum(sum(j * i for j in range(i)) for i in range(x)) + sum((i / 2 for i in range(1, x)), 0.5) * 2
    return total * 1000 + calls[0] * 10 + found[0] + 2 * found[1] + 4 * any(i == x for i in range(3))


def calls_super(x):
    return Derived().value(x)


def rebinds_a_plain_object(x):
    pair, space = Pair(0), types.SimpleNamespace(total=1)
    for i in range(x):
        pair, space = Pair(pair.x + 1, pair.y + i), types.SimpleNamespace(total=space.total * 2)
    chosen = pair if x > 3 else Pair(-1, -2)
    return chosen.x * 1000 + chosen.y + space.total


def reuses_a_name_for_objects_that_go_on_changing(x):
    first, second = Pair(0), Pair(0)
    current = first
    if x > 2:
        current = second
        current.x += 5
    first.x += 1
    return first.x * 10 + second.x


def asserts_what_holds(x):
    assert -4 < x < 9 and x != 20, f"{x} is out of range"
    return x


def updates_in_place(x):
    def index():
        calls.append(0)
        return 1

    items, calls = [0, x], []
    alias = items
    items[index()] += 2
    items[0:1] *= 1
    items += [3]
    return alias[1] + alias[2] * 10 + len(calls) * 100


@pytest.mark.parametrize(
    "function",
    [
        matches_flags, matches_numbers, matches_structure, keeps_what_a_failed_guard_bound, uses_is,
        uses_in, compares_containers, stops_early, has_effects_in_expressions, counts_down, calls_super,
        rebinds_a_plain_object, reuses_a_name_for_objects_that_go_on_changing, asserts_what_holds, updates_in_place,
        uses_is_on_members, reduces_over_a_run_time_range,
    ],
)  # fmt: skip
def test_it_gives_what_python_does(function):
    agrees_with_python(function)


def test_any_guards_the_loads_that_follow():
    def function(x):
        table = cm.private(4, cm.int32)
        table[2] = 1
        return any(i >= 4 or table[i] > 0 for i in (abs(x), abs(x) + 1))

    assert run(function) == [abs(x) > 0 for x in INPUTS]


def compares_a_chosen_object(x):
    first, second = Pair(1), Pair(2)
    chosen = first if x > 0 else second
    return chosen is first  # here


def looks_for_a_chosen_record(x):
    first = Point(1, 1)
    return (first if x > 0 else Point(2, 2)) is not first  # here


def looks_up_a_chosen_object(x):
    first, second = Pair(1), Pair(2)
    return {first: 1}.get(first if x > 0 else second, 0)  # here


def changes_a_chosen_object(x):
    first = Pair(1)
    chosen = first if x > 0 else Pair(2)  # here
    first.x = 9
    return chosen.x


@pytest.mark.parametrize(
    "function", [compares_a_chosen_object, looks_for_a_chosen_record, looks_up_a_chosen_object, changes_a_chosen_object]
)
def test_an_object_that_is_chosen_at_run_time_is_a_copy(function):
    with refused("known only at run time", function):
        run(function)


def test_the_simulator_checks_an_assertion_and_devices_skip_it():
    def function(x):
        if x % 2:
            assert x < 6, "too large"  # here
        return x

    with refused("failed assertion.*lane 10.*too large", function, cm.SimulationError):
        run(function)
    assert run(function, "cpu") == INPUTS.tolist()


def test_an_assertion_on_constants_fails_at_compile_time():
    def function(x):
        assert x.dtype is cm.float32, "floats only"  # here

    with refused("AssertionError: floats only", function):
        run(function)


def test_a_class_pattern_that_cannot_match_is_warned_of():
    def function(x):
        match x:
            case int():
                return 1
        return 0

    with pytest.warns(UserWarning, match="never matches a run-time value"):
        run(function)


def adds(x):
    total = 0
    for _ in cm.unroll(3):
        total += x.astype(cm.uint8)  # here
    return total


def spells_it_out(x):
    total = 1
    for _ in cm.unroll(3):
        total = total * 31 + x.astype(cm.int16)  # here
    return total


def adds_to_an_item(x):
    totals = [0.0]
    totals[0] += x.astype(cm.float16)  # here
    return totals[0]


def calls_sum(x):
    return sum(x.astype(cm.uint8) for _ in cm.unroll(3))  # here


@pytest.mark.parametrize("function", [adds, spells_it_out, adds_to_an_item, calls_sum])
def test_a_sum_that_takes_a_narrow_type_unasked_is_warned_of(function):
    with pytest.warns(UserWarning, match=r"starts as a Python number.*coopmat\.cast") as caught:
        run(function)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, marked_line(function))]


@pytest.mark.filterwarnings("error")
def test_a_sum_whose_type_is_given_or_wide_is_not():
    def function(x):
        byte = cm.cast(100, cm.uint8) + x.astype(cm.uint8) * 0
        narrow, wide, looped = cm.cast(0, cm.uint8), cm.cast(0, cm.int32), 0
        for _ in cm.unroll(3):
            narrow, wide = narrow + byte, wide + byte
        for _ in range(3):
            looped += byte
        return narrow + wide * 100 + looped * 100_000 + sum(byte for _ in range(abs(x))) - 100 * abs(x)

    assert set(run(function)) == {300_300_44}
