"""A kernel's key holds all that its code reads and nothing else, and keeps nothing alive."""

import contextvars
import enum
import functools
import gc
import math
import operator
import types
import weakref
from dataclasses import astuple, dataclass
from fractions import Fraction

import numpy as np
import pytest
from language.kit import INPUTS, run

import coopmat as cm
from coopmat.lang import context
from coopmat.lang.trace import fingerprint as fingerprints
from coopmat.lang.trace.fingerprint import fingerprint

ONES = np.ones((2, 2), "f4")
FACTOR = 2
SCOPE = {"FACTOR": 2}


class Layer:
    def __init__(self):
        self.scale, self.calls, self.weights = 2, 0, np.zeros(1 << 10)
        self.bias, self.config = self.weights, {"scale": self.scale, "step": self.weights}

    def set(self, scale):
        self.scale = self.config["scale"] = scale

    def train(self):
        self.calls += 1
        self.weights += 1

    def __call__(self, y):
        return self.scaled(y)

    def scaled(self, y):
        return y * self.factor

    @property
    def factor(self):
        return self.scale


def scaled_by(layer, y, *, name="scale"):
    return y * getattr(layer, name)


def by_alias(layer):
    def function(y):
        config = layer.config
        return y * config["scale"] if layer.bias is not None else y

    return function


def by_loop(*layers):
    def function(y):
        for layer in layers:
            y = y * layer.scale
        return y

    return function


def without_source(layer):
    return eval("lambda y: y * layer.scale", {"layer": layer})


READERS = {
    "attribute": lambda layer: lambda y: y * layer.scale,
    "default": lambda layer: lambda y, layer=layer: y * layer.scale,
    "item": lambda layer: lambda y: y * layer.config["scale"],
    "get": lambda layer: lambda y: y * layer.config.get("scale", 1),
    "method": lambda layer: layer.scaled,
    "instance": lambda layer: layer,
    "helper": lambda layer: lambda y: scaled_by(layer, y),
    "keyword": lambda layer: lambda y: scaled_by(y=y, layer=layer),
    "partial": lambda layer: functools.partial(Layer.scaled, layer),
    "nested": lambda layer: lambda y: (lambda: y * layer.scale)(),
    "comprehension": lambda layer: (lambda layers: lambda y: y * sum(each.scale for each in layers))([layer]),
    "shape": lambda layer: lambda y: y * layer.scale * (layer.weights.shape[0] // 1024),
    "length": lambda layer: lambda y: y * layer.scale * len(layer.weights) * len(layer.config),
    "alias": by_alias,
    "loop": by_loop,
    "no source": without_source,
}


@pytest.fixture
def traces(monkeypatch):
    """Grows by one each time that a kernel is traced."""
    begun, begin = [], context.Trace.__init__
    monkeypatch.setattr(context.Trace, "__init__", lambda *arguments: begun.append(begin(*arguments)))
    return begun


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_only_what_is_read_is_in_the_key(read):
    layer, keys = Layer(), []
    for scale in (2, 2, 3, 2):
        layer.train()
        layer.set(scale)
        keys.append(fingerprint(read(layer)))
    assert keys[0] == keys[1] == keys[3] == fingerprint(read(Layer())) != keys[2]


@cm.kernel
def fill(out: cm.View, layer):
    out[0] = layer(1)


def captured(layer, out):
    @cm.kernel
    def function(out: cm.View):
        out[0] = layer.scale

    function.launch(out, grid=1, workgroup=1)
    return out[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, _: cm.matmul(ONES, ONES / 2, epilogue=lambda y: y * layer.scale, strategy="naive")[0, 0],
        lambda layer, _: cm.plan(ONES, ONES, epilogue=layer.scaled, strategy="naive")(ONES, ONES / 2)[0, 0],
        lambda layer, out: fill.launch(out, layer, grid=1, workgroup=1) or out[0],
        captured,
    ],
    ids=["epilogue", "plan", "argument", "capture"],
)
def test_a_module_compiles_once_and_is_not_kept_alive(call, traces):
    layer, out = Layer(), np.zeros(1, "f4")
    layer.set(41)
    for _ in range(3):
        layer.train()
        assert call(layer, out) == 41
    assert len(traces) == 1
    alive = [weakref.ref(each) for each in (layer, layer.weights)]
    del layer
    gc.collect()
    assert [each() for each in alive] == [None, None]


class Seeded:
    def __init__(self):
        self.scale, self.noise = 2, np.random.rand()


def test_a_constructor_counts_only_where_it_may_be_called():
    held = [Seeded()]
    readers = lambda: held[:][0].scale, lambda: type(held[:][0])().noise, lambda: Seeded().noise
    keys = list(map(fingerprint, readers))
    Seeded()
    assert list(map(operator.eq, keys, map(fingerprint, readers))) == [True, False, False]


def test_a_key_holds_no_copy_of_an_array():
    table = np.zeros(1 << 20)
    assert len(repr(fingerprint(lambda: table.sum()))) < 1000


def test_a_repeated_call_searches_nothing(monkeypatch):
    layer = Layer()
    functions = [read(layer) for read in READERS.values()]
    keys = list(map(fingerprint, functions))
    monkeypatch.setattr(fingerprints, "find_reads", None)
    layer.set(5)
    assert all(map(operator.ne, map(fingerprint, functions), keys))


class Mode(enum.Enum):
    SCALED = 1

    def factor(self):
        return FACTOR


class Cached:
    @functools.cached_property
    def factor(self):
        return 2


class Described:
    class Factor:
        def __get__(self, *_):
            return FACTOR

    factor = Factor()


class Forwarding:
    def __getattr__(self, name):
        return FACTOR


class Derived(Layer):
    def scaled(self, y):
        return super().scaled(y)


@dataclass
class Record:
    factor: int = 2


class Link:
    def __init__(self, factor, rest=None):
        self.factor, self.rest = factor, rest


def last_factor(link, steps=(1, 2)):
    for _ in steps:
        link = link.rest
    return link.factor


def set_global(_, factor):
    globals()["FACTOR"] = factor


def set_factor(held, factor):
    held.factor = factor


def chosen(held, pick=lambda _: 0):
    return pick(held)


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: Mode.SCALED, lambda held: held.factor(), set_global),
        (lambda: [Mode.SCALED], lambda held: held.copy()[0].factor(), set_global),
        (lambda: Mode, lambda held: held(1).factor(), set_global),
        (Cached, lambda held: held.factor, set_factor),
        (lambda: [Cached()], lambda held: held[:][0].factor, lambda held, factor: set_factor(held[0], factor)),
        (Described, lambda held: held.factor, set_global),
        (Forwarding, lambda held: held.factor, set_global),
        (lambda: None, lambda _: globals()["FACTOR"], set_global),
        (lambda: None, eval("lambda _: eval('FACTOR')", SCOPE), lambda _, factor: SCOPE.update(FACTOR=factor)),
        (lambda: contextvars.ContextVar("factor"), lambda held: held.get(2), contextvars.ContextVar.set),
        (Derived, lambda held: held(1), Layer.set),
        (Record, lambda held: astuple(held)[0], set_factor),
        (Record, lambda held: vars(held)["factor"], set_factor),
        (Record, operator.attrgetter("factor"), set_factor),
        (Record, lambda held: int(f"{held}"[-2]), set_factor),
        (Record, lambda held: getattr(held, "".join(["fac", "tor"])), set_factor),
        (Record, lambda held: chosen(held, lambda each: each.factor), set_factor),
        (Record, lambda held: (None if held is None else held).factor, set_factor),
        (Record, lambda held: max([held], key=id).factor, set_factor),
        (lambda: functools.cache(Record), lambda held: held().factor, lambda held, factor: set_factor(held(), factor)),
        (lambda: Link(0, Link(0, Link(2))), last_factor, lambda held, factor: set_factor(held.rest.rest, factor)),
        (lambda: [Fraction(2)], lambda held: int(max(held)), lambda held, factor: held.append(Fraction(factor))),
        (lambda: np.full(3, 2), lambda held: int(held[1]), lambda held, factor: held.fill(factor)),
        (lambda: np.full((3, 3), 2).T, lambda held: int(held.max()), lambda held, factor: held.fill(factor)),
        (
            lambda: cm.asarray([2], device="cpu"),
            lambda held: int(held.numpy()[0]),
            lambda x, n: np.from_dlpack(x).fill(n),
        ),
        (lambda: types.ModuleType("late"), lambda held: getattr(held, "factor", 2), set_factor),
        (lambda: type("Late", (), {})(), lambda held: getattr(held, "factor", 2), lambda x, n: set_factor(type(x), n)),
    ],
)
def test_whatever_is_read_may_change(make, read, change, monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 2)
    held = make()
    for factor in (2, 3):
        assert run(lambda x: x * read(held)) == (INPUTS * factor).tolist()
        change(held, 3)


def test_equal_values_in_two_places_change_apart():
    layers = Layer(), Layer()
    for layer, factor in zip(layers, (6, 9), strict=True):
        assert run(by_loop(*layers)) != (INPUTS * factor).tolist()
        layer.set(3)
        assert run(by_loop(*layers)) == (INPUTS * factor).tolist()


def test_an_item_that_the_kernel_moves_is_read():
    def function(x):
        history.append(0)
        return x * history[-2]

    for factor in (2, 3):
        history = [7, factor]
        assert run(function) == (INPUTS * factor).tolist()


def test_a_class_with_no_module_is_followed():
    exec("class Held:\n    def factor(self): return FACTOR", scope := {})
    held = [scope["Held"]()]
    for scope["FACTOR"] in (2, 3):
        assert run(lambda x: x * held.copy()[0].factor()) == (INPUTS * scope["FACTOR"]).tolist()


def test_objects_that_are_one_are_told_from_objects_that_are_equal():
    def comparing(first, second):
        return lambda x: x * (2 if first is second else 3)

    one, other = object(), object()
    for pair, factor in [((one, other), 3), ((one, one), 2), ((other, one), 3)] * 2:
        assert run(comparing(*pair)) == (INPUTS * factor).tolist()


def test_a_library_function_is_told_from_its_neighbours():
    functions = cm.relu, cm.silu, math.sqrt, math.exp, np.sqrt, np.exp, float, int, [].count, [0].count
    assert len({fingerprint(lambda function=function: function(1)) for function in functions}) == len(functions)
