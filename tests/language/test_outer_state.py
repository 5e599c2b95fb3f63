"""Objects from outside a kernel that it changes under run-time control: followed, or refused, or never read."""

import argparse
import array
import collections
import contextvars
import functools
import io
import itertools
import logging
import queue
import random
import sys
import threading
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from language.kit import INPUTS, agrees_with_python, load_module, refused, run

import coopmat as cm

TURNS = [max(x, 0) for x in INPUTS.tolist()]


class Shelf:
    counts = [0]  # noqa: RUF012

    def bump(self):
        self.counts[0] += 1
        return self.counts[0]


class Fields(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Tally(list):
    count = 0

    def __init__(self):
        self.count = 0


class Guarded:
    _count = 0

    def __init__(self):
        self._count = 0

    @property
    def count(self):
        return self._count

    @count.setter
    def count(self, count):
        self._count = count


class Counting:
    def __getattr__(self, name):
        HELD["count"] += 1


@dataclass(frozen=True)
class Thawed:
    count: int = 0


def bump_by_a_hook(by, counting=Counting()):  # noqa: B008
    if by:
        counting.anything  # noqa: B018
    return HELD["count"]


def bump_a_frozen_field(by):
    object.__setattr__(HELD, "count", HELD.count + by)
    return HELD.count


def local_data():
    data = threading.local()
    data.count = 0
    return data


HELD = None


def bump_item(by):
    HELD["count"] += by
    return HELD["count"]


def bump_attribute(by):
    HELD.count += by
    return HELD.count


def bump_default(by, counts=[0]):  # noqa: B006
    counts[0] += by
    return counts[0]


def bump_keyword_default(by, *, held={"count": 0}):  # noqa: B006
    held["count"] += by
    return held["count"]


def bump_class_list(by):
    return Shelf().bump() if by else Shelf.counts[0]


def bump_itself(by):
    bump_itself.count += by
    return bump_itself.count


def bump_each(by):
    for each in HELD:
        each.count += by
    return HELD[0].count


def bump_in_a_generator(by):
    def steps():
        global HELD
        HELD += by
        yield HELD

    return next(steps())


bump_itself.count = 0


def counting(bump):
    def function(x):
        for _ in range(x):  # here
            bump(1)
        return bump(0)

    return function


@pytest.mark.parametrize(
    ("bump", "make"),
    [
        (bump_item, lambda: {"count": 0}),
        (bump_item, lambda: collections.defaultdict(int, count=0)),
        (bump_item, lambda: collections.OrderedDict(count=0)),
        (bump_item, lambda: collections.UserDict(count=0)),
        (bump_item, lambda: collections.ChainMap({"count": 0})),
        (bump_attribute, lambda: argparse.Namespace(count=0)),
        (bump_attribute, lambda: types.SimpleNamespace(count=0)),
        (bump_attribute, lambda: Fields(count=0)),
        (bump_attribute, Tally),
        (bump_attribute, Guarded),
        (bump_attribute, lambda: (module := types.ModuleType("counts"), setattr(module, "count", 0))[0]),
        (bump_attribute, lambda held=Guarded(): weakref.proxy(held)),  # noqa: B008
        (bump_by_a_hook, lambda: {"count": 0}),
        (bump_a_frozen_field, Thawed),
        (bump_each, lambda: [Guarded(), Guarded()]),
        (bump_in_a_generator, int),
        (bump_default, int),
        (bump_keyword_default, int),
        (bump_class_list, int),
        (bump_itself, int),
    ],
)
def test_a_number_that_a_helper_changes_is_carried_and_then_put_back(bump, make, monkeypatch):
    monkeypatch.setitem(globals(), "HELD", make())
    assert run(counting(bump)) == TURNS
    assert bump(0) == 0


def step(_):
    return HELD[1](HELD[0])


def add_one(table):
    table[0] += 1
    return int(table[0])


def set_next(variable):
    variable.set(variable.get() + 1)
    return variable.get()


def count_on(holder):
    holder.count += 1
    return holder.count


def filled_queue():
    items = queue.Queue()
    for item in range(99):
        items.put(item)
    return items


def closure():
    count = 0

    def steps():
        nonlocal count
        count += 1
        yield count

    return lambda: next(steps())


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: itertools.cycle([1, 5]), next),
        (lambda: (cycle := itertools.cycle([1, 1, 5]), list(itertools.islice(cycle, 7)))[0], next),
        (lambda: itertools.chain([1], itertools.count()), next),
        (lambda: itertools.tee(range(99))[0], next),
        (lambda: itertools.accumulate(itertools.repeat(1)), next),
        (lambda: map(abs, range(99)), next),
        (lambda: enumerate(itertools.repeat(0)), lambda items: next(items)[0]),
        (lambda: (each for each in range(99)), next),
        (lambda: iter({1: 2, 3: 4}), next),
        (lambda: random.Random(0), lambda generator: generator.randrange(9)),
        (lambda: np.random.default_rng(0), lambda generator: int(generator.integers(9))),
        (lambda: None, lambda _: int(random.random() * 9)),
        (lambda: None, lambda _: int(np.random.rand() * 9)),
        (lambda: io.StringIO("123"), lambda text: int(text.read(1))),
        (lambda: io.BytesIO(b"123"), lambda data: data.read(1)[0]),
        (lambda: array.array("i", [0]), add_one),
        (lambda: bytearray(1), add_one),
        (lambda: np.zeros(1), add_one),
        (lambda: np.zeros(1 << 16), add_one),
        (lambda: contextvars.ContextVar("count", default=0), set_next),
        (lambda: type("Holder", (), {"count": 0}), count_on),
        (local_data, count_on),
        (filled_queue, queue.Queue.get),
        (lambda: {1, 2, 3}, set.pop),
        (list, lambda items: items.append(0) or len(items)),
        (dict, lambda table: table.setdefault(len(table), len(table))),
        (closure, lambda function: function()),
    ],
)
def test_a_change_that_cannot_be_carried_is_refused(make, advance, monkeypatch):
    def function(x):
        for _ in range(x):  # here
            x += step(0)
        return x

    monkeypatch.setitem(globals(), "HELD", (make(), advance))
    with refused("changed under run-time control", function):
        run(function)


def test_an_iterator_that_the_kernel_makes_is_watched_too():
    def function(x):
        steps = itertools.cycle([1, 5])
        for _ in range(x):  # here
            x += next(steps)
        return x

    with refused("a Python iterator changed under run-time control", function):
        run(function)


def test_a_class_and_a_default_that_the_kernel_makes_are_followed():
    def function(x):
        class Local:
            counts = [0]  # noqa: RUF012

        def bump(item, by, calls=[0]):  # noqa: B006
            calls[0] += by
            item.counts[0] += 2 * by
            return calls[0] + item.counts[0]

        item = Local()
        del Local
        for _ in range(x):
            bump(item, 1)
        return bump(item, 0)

    agrees_with_python(function)


def test_a_module_that_is_first_imported_by_the_kernel_is_watched(tmp_path, monkeypatch):
    def function(x):
        import late_counts

        for _ in range(x):
            late_counts.bump()
        return late_counts.COUNTS[0]

    (tmp_path / "late_counts.py").write_text("COUNTS = [0]\ndef bump(): COUNTS[0] += 1")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert run(function) == TURNS
    finally:
        del sys.modules["late_counts"]


def test_a_large_array_is_checked_once():
    def function(x):
        if x > 0:
            table.fill(1)
        return int(table.sum())

    table = np.zeros(1 << 16)
    with pytest.raises(cm.CompileError, match="cannot change a large host array"):
        run(function)


def test_an_epilogue_is_under_the_librarys_run_time_control(monkeypatch):
    monkeypatch.setitem(globals(), "HELD", (itertools.cycle([1, 5]), next))
    with pytest.raises(cm.CompileError, match="iterator changed") as caught:
        cm.matmul(np.ones((4, 4), "f4"), np.ones((4, 4), "f4"), epilogue=lambda y: y * step(0), strategy="naive")
    assert caught.value.location.file == __file__


MEMOS = """
import functools, logging

SQUARES, CALLS, logger = {}, [], logging.getLogger("kernels")

def by_dictionary(n):
    if n not in SQUARES:
        SQUARES[n] = n * n
    return SQUARES[n]

by_decorator = functools.lru_cache(lambda n: n * n)

class Lazy:
    def __init__(self):
        self._table = None

    def square(self, n):
        if self._table is None:
            self._table = [each * each for each in (0, 1, 2, 3)]
        return self._table[n]

    @functools.cached_property
    def table(self):
        return [0, 1, 4, 9]

lazy = Lazy()
by_method = lambda n: lazy.square(n)
by_property = lambda n: lazy.table[n]
by_a_property_of_any = lambda n: max([lazy], key=id).table[n]

def with_a_log(n):
    CALLS.append(n)
    logger.info("tracing %s", n)
    return n * n
"""


@pytest.mark.parametrize(
    "name", ["by_dictionary", "by_decorator", "by_method", "by_property", "by_a_property_of_any", "with_a_log"]
)
def test_a_helper_may_keep_a_memo_or_a_log(name, tmp_path, caplog):
    def function(x):
        total = square(1) if x > 4 else 0
        for _ in range(x):
            total += square(2)
            if total > 9:
                total -= square(3)
        return total

    caplog.set_level(logging.INFO)
    square = getattr(load_module(tmp_path / "memos.py", MEMOS), name)
    agrees_with_python(function)


def test_what_only_looks_like_a_memo_is_refused():
    def first(value, seen={}):  # noqa: B006
        return seen.setdefault("first", value)

    def function(x):
        if x > 0:  # here
            first(1)
        return first(2)

    with refused("a Python dict changed under run-time control", function):
        run(function)


def test_a_failed_kernel_leaves_no_run_time_value_behind():
    def function(x):
        counts[0] += x
        raise ValueError

    counts = [7]
    with pytest.raises(cm.CompileError):
        run(function)
    assert counts == [7]


def test_a_singledispatch_helper_may_branch():
    @functools.singledispatch
    def size(x):
        return x if x > 0 else -x

    size.register(str, len)
    agrees_with_python(lambda x: size(x) + size("four"))
