"""Random shapes, strides, types and strategies against float64."""

import os

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from products import Framed, assert_product, poison, random

import coopmat as cm

# Operands, result, sum, precision, and how much of each product the matrix unit may lose.
TYPES = [
    ("f16", "f16", "f16", "f32", "full", 0),
    ("bf16", "bf16", "f32", "f32", "full", 0),
    ("f32", "f32", "f32", "f32", "full", 0),
    ("f32", "f32", "f32", "f32", "fast", 2**-9),
    ("f64", "f64", "f64", "f64", "full", 0),
    ("e4m3", "e5m2", "f32", "f32", "full", 2**-10),
    ("e4m3", "bf16", "bf16", "f32", "full", 0),
    ("i8", "u8", "i32", "f32", "full", 0),
    ("u8", "u8", "u32", "f32", "full", 0),
    ("i16", "i32", "i32", "f32", "full", 0),
]
LAYOUTS = st.fixed_dictionaries(
    {"by_columns": st.booleans(), "shift": st.sampled_from([0, 0, 1, 2, 4]), "step": st.sampled_from([1, 1, 1, 2, -1])}
)
SIZES = st.one_of(st.integers(1, 20), st.integers(30, 70), st.sampled_from([16, 64, 72]))
BATCHES = st.sampled_from([((), ()), ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (2,))])


def test_any_product_is_within_its_bound(device):
    slow = device.target.software or device.target.serial or device.name.startswith("sim")
    examples = int(os.environ.get("COOPMAT_TEST_EXAMPLES", 8 if slow else 30))
    names = [name for name in cm.strategies() if "vecmat" not in name or not slow]

    @settings(max_examples=examples)
    @given(st.data(), st.sampled_from(TYPES), BATCHES, st.tuples(SIZES, SIZES, SIZES), st.tuples(*[LAYOUTS] * 3))
    def check(data, types, batches, sizes, layouts):
        (left, right, result, total, precision, loss), (m, n, k) = types, sizes
        assume(device.target.holds(cm.dtypes.as_dtype(left)))
        a, b = random((*batches[0], m, k), left), random((*batches[1], k, n), right, 1)
        out = poison((*np.broadcast_shapes(*batches), m, n), result)
        framed = [Framed(device, each, **layout) for each, layout in zip((a, b, out), layouts, strict=True)]
        arguments = {"a": framed[0].array, "b": framed[1].array, "out": framed[2].array, "precision": precision}
        strategy = data.draw(
            st.sampled_from([name for name in names if _runs(name, arguments, device)]) | st.just("auto")
        )
        if strategy != "auto":
            strategy = cm.Strategy(strategy, splits=data.draw(st.sampled_from([None, None, 2])))
        cm.matmul(**arguments, strategy=strategy)
        assert_product(framed[2].read(), a, b, total=total, factor_epsilon=loss)

    check()


def _runs(name, arguments, device):
    try:
        cm.plan(**arguments, strategy=name, target=device.target)
    except cm.UnavailableError:
        return False
    return True
