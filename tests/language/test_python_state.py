"""Python's objects and syntax under run-time control: each case agrees with Python, or is refused."""

import collections
import functools
import itertools
import types
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
from language.kit import INPUTS, agrees_with_python, refused, run

import coopmat as cm


@dataclass(frozen=True)
class Cursor:
    position: int
    label: str = "cursor"

    def advanced(self, distance):
        return replace(self, position=self.position + distance) if distance > 0 else self


class Pair(NamedTuple):
    first: int
    second: int


@dataclass(slots=True)
class Slotted:
    count: int = 0

    def __call__(self, x):
        for _ in range(x):
            self.count += 2


class Base:
    def value(self, x):
        return x if x > 2 else -x


class Derived(Base):
    __scale = 3

    def value(self, x):
        return super().value(x) * self.__scale


class Settings:
    count = 0


def frozen_objects(x):
    cursor, pair = Cursor(1), Pair(0, 1)
    for i in range(4):
        cursor, pair = cursor.advanced(x - i), Pair(pair.second, pair.first + x)
    return cursor.position * 100 + pair.first


@dataclass(frozen=True)
class Square:
    side: int
    area = 0

    def __post_init__(self):
        object.__setattr__(self, "area", self.side * self.side)


def attributes_that_are_not_fields(x):
    square = Square(2) if x > 2 else Square(3)
    for _ in range(x % 3):
        square = Square(square.area % 7)
    return square.area


class Scaled(tuple):
    scale = 1


def attributes_of_a_tuple(x):
    first, second = Scaled([1]), Scaled([2])
    first.scale = second.scale = 5
    chosen = first if x > 2 else second
    return chosen[0] * chosen.scale


def keywords_of_a_partial(x):
    give = functools.partial(lambda number: number, number=1)
    if x > 2:
        give.keywords["number"] = 4
    return give()


def slots(x):
    counter = Slotted()
    counter(x)
    return counter.count


def inheritance(x):
    return Derived().value(x)


def other_containers(x):
    queue, space, table = collections.deque([1, 2, 3]), types.SimpleNamespace(total=0), collections.Counter(a=1)
    for i in range(x):
        queue.rotate(1)
        space.total += queue[0] * i
        table["a"] *= 2
    return space.total + table["a"]


def dict_changed_while_a_loop_goes_over_it(x):
    table, total = {"a": 1, "b": 2, "c": 3}, 0
    for key, item in table.items():
        if x > item:
            table[key] = item + 10
        total = total * 3 + table[key]
    for key in table:
        for i in range(x):
            table[key] += i
        total = total * 3 + table[key]
    return total


def other_containers_changed_while_a_loop_goes_over_them(x):
    queue, table, total = collections.deque([1, 2, 3]), collections.OrderedDict(a=1, b=2), 0
    for item in queue:
        if x > item:
            queue[2] = 7
        total += item
    for key in table:
        if x > 2:
            table[key] += total
    return table["a"] * 100 + table["b"]


class Doubling(dict):
    def __setitem__(self, key, item):
        super().__setitem__(key, 2 * item)


class CountedFromOne(list):
    def __setitem__(self, position, item):
        super().__setitem__(position - 1, item)


def containers_that_store_in_their_own_way(x):
    table, items = Doubling(a=1), CountedFromOne([1, 2])
    if x > 2:
        table["a"], items[1] = x, x
    return table["a"] * 100 + items[0] * 10 + items[1]


def growth_on_both_paths(x):
    items = []
    if x > 2:
        items.append(x)
    else:
        items.append(7)
    return items[0]


def list_returned_early(x):
    def make():
        items = [0, 0]
        if x > 3:
            return items
        items[0] = 5
        return items

    return make()[0]


def aliases(x):
    first = second = [0]
    if x > 0:
        inner = outer = [x]
    else:
        inner = outer = [1]
    for _ in range(x):
        first[0] += 1
    return second[0] + 10 * inner[0] + 100 * outer[0]


def dead_list_of_two_lengths(x):
    total = 0
    for limit in (1, 4):
        scratch = []
        if x > limit:
            continue
        scratch.append(x)
        total += scratch[0]
    return total


def set_changed_at_compile_time(x):
    def note(seen, item):
        if item in seen:
            return 0
        seen.add(item)
        return item

    seen = set()
    return x * sum(note(seen, item) for item in (1, 2, 1))


def closures_and_partials(x):
    def scaled(factor, value):
        return total * factor if value > 1 else value

    total, triple = 0, functools.partial(scaled, 3)
    for i in range(x):
        total += triple(i) % 7
    return total


def walrus_and_match(x):
    match ("add", 4):
        case ("add", amount):
            if (moved := x + amount) > 6:
                return moved
    return -moved


def walrus_in_a_comprehension_and_a_default(x):
    last = bound = 0
    if x > 2:
        [each for each in (1, 2) if (last := each * 2) > 2]
        (lambda limit=(bound := 5): limit)()
    return last * 10 + bound


def walrus_in_what_a_loop_goes_over(x):
    last = 0
    for each in (last := item for item in (1, 2, 4)):
        if each > x:
            break
    return last


def walrus_in_a_search_of_constants(x):
    return x + last if any((last := each) > 1 for each in (1, 2, 4)) else x


def widening(x):
    total = 0
    for i in range(x):
        total += i / 2
    return total * 2


def compile_time_recursion(x):
    def power(exponent):
        if exponent == 0:
            return 1
        return power(exponent - 1) * x

    return power(3)


AGREEING = (
    frozen_objects, slots, inheritance, other_containers, growth_on_both_paths, list_returned_early, aliases,
    dead_list_of_two_lengths, set_changed_at_compile_time, closures_and_partials, walrus_and_match, widening,
    compile_time_recursion, dict_changed_while_a_loop_goes_over_it,
    other_containers_changed_while_a_loop_goes_over_them, containers_that_store_in_their_own_way,
    walrus_in_a_comprehension_and_a_default, walrus_in_what_a_loop_goes_over, walrus_in_a_search_of_constants,
    attributes_that_are_not_fields, attributes_of_a_tuple, keywords_of_a_partial,
)  # fmt: skip


@pytest.mark.parametrize("function", AGREEING, ids=lambda each: each.__name__)
def test_it_agrees_with_python(function):
    agrees_with_python(function)


def appends(x):
    items = []
    for i in range(x):  # here
        items.append(i)


def adds_to_a_set(x):
    seen = set()
    if x > 0:  # here
        seen.add(1)


def writes_to_numpy(x):
    table = np.zeros(2)
    for _ in range(3):  # here
        table[0] += 1


def advances_a_counter(x):
    counter = itertools.count()
    for _ in range(3):  # here
        x += next(counter)


def advances_a_generator(x):
    numbers = (each for each in (1, 2, 3))
    if x > 0:  # here
        x += next(numbers)


def sets_a_class_attribute(x):
    if x > 0:  # here
        Settings.count += 1


def changes_a_chosen_list(x):
    first, second = [1], [2]
    chosen = first if x > 0 else second  # here
    chosen[0] = 9
    return first[0]


def changes_a_list_that_may_have_been_chosen(x):
    first = chosen = [1]
    for _ in range(x):  # here
        chosen = [2]
    first[0] = 9
    return chosen[0]


def changes_a_list_in_an_expression(x):
    items = [1, 2]
    return items.pop() if x > 0 else 0  # here


def changes_a_name_through_a_generator(x):
    def bump():
        nonlocal total
        total += 1
        yield total

    total = 0
    for _ in range(x):  # here
        next(bump())
    return total


def keeps_the_witness_of_any(x):
    if any((witness := each) > x for each in (1, 2, 4)):  # here
        return witness


def keeps_the_witness_of_in(x):
    if x in (witness := each for each in (1, 2, 4)):  # here
        return witness


REFUSED = (
    appends, adds_to_a_set, writes_to_numpy, advances_a_counter, advances_a_generator, sets_a_class_attribute,
    changes_a_chosen_list, changes_a_list_that_may_have_been_chosen, changes_a_list_in_an_expression,
    changes_a_name_through_a_generator, keeps_the_witness_of_any, keeps_the_witness_of_in,
)  # fmt: skip


@pytest.mark.parametrize("function", REFUSED, ids=lambda each: each.__name__)
def test_a_change_that_cannot_be_carried_is_refused(function):
    with refused("changed under run-time control|can be changed in place", function):
        run(function)


@pytest.mark.parametrize("base", [tuple, list, dict, collections.defaultdict])
def test_containers_that_differ_beside_their_items_cannot_be_chosen_between(base):
    kind = type("Labelled", (base,), {})

    def labelled(label):
        if base is collections.defaultdict:
            return base(label)
        container = kind()
        container.label = label
        return container

    def choose(x, second):
        first, second = labelled(int), labelled(second)
        return len(first if x > 2 else second)  # here

    agrees_with_python(functools.partial(choose, second=int))
    with refused("no one type", choose):
        run(functools.partial(choose, second=float))


def test_lambdas_that_share_a_line_are_told_apart():
    first, second, nested = lambda x: 1 if x > 0 else 2, lambda x: 3 if x > 0 else 4, lambda y: lambda x: x or y
    for function in (first, second, nested(5)):
        agrees_with_python(function)


def test_a_kernel_calls_another_as_a_helper():
    @cm.kernel
    def inner(out, i, scale):
        if i % 2:
            out[i] = i * scale

    @cm.kernel
    def outer(out: cm.View, *, scale: cm.Const[int] = 3):
        inner(out, cm.local_id(0), scale)

    out = np.zeros(4, np.int32)
    outer.launch(out, grid=1, workgroup=4, device="cpu")
    assert out.tolist() == [0, 3, 0, 9]


def test_a_view_chosen_at_run_time_keeps_its_own_corner_and_shape():
    def function(x):
        table = cm.private(8, cm.int32)
        for i in range(8):
            table[i] = i * i
        part = table[1:3] if x > 2 else table[4:]
        for _ in range(x % 2):
            part = part[1:]
        return part[0] * 10 + part.shape[0]

    starts = [((1, 2) if x > 2 else (4, 4), x % 2) for x in INPUTS.tolist()]
    assert run(function) == [(start + odd) ** 2 * 10 + size - odd for (start, size), odd in starts]
