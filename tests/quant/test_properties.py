"""Random schemes, shapes, orientations and strategies against float64."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st
from products import Framed, assert_product, poison, random
from quantized import SCHEMES, random_quantized

import coopmat as cm


def test_any_quantized_product_is_within_its_bound(device):
    slow = device.target.software or device.target.serial or device.name.startswith("sim")

    @settings(max_examples=int(os.environ.get("COOPMAT_TEST_EXAMPLES", 3 if slow else 25)))
    @given(
        scheme=st.sampled_from(SCHEMES),
        dtype=st.sampled_from(["bf16", "f16", "f32"]),
        sizes=st.tuples(
            st.sampled_from([1, 2, 7, 16, 19, 70]), st.integers(1, 80), st.integers(1, 400 if slow else 5000)
        ),
        flags=st.fixed_dictionaries(dict.fromkeys(("prepared", "first", "along_n", "by_columns"), st.booleans())),
        shift=st.sampled_from([0, 0, 1]),
        splits=st.sampled_from([None, None, 2]),
    )
    def check(scheme, dtype, sizes, flags, shift, splits):
        m, n, k = sizes
        weights, values = random_quantized((k, n) if flags["along_n"] else (n, k), scheme, device)
        weights = cm.prepare(weights) if flags["prepared"] else weights
        b, right = (weights, values) if flags["along_n"] else (weights.mT, values.T)
        left = random((m, k), dtype)
        a = Framed(device, left, by_columns=flags["by_columns"], shift=shift).array
        if flags["first"]:
            a, b, left, right = b.mT, a.mT, right.T, left.T
        out = Framed(device, poison((len(left), right.shape[1]), "f32"))
        strategy = cm.plan(a, b, out=out.array, target=device.target).strategy._with({"splits": splits})
        cm.matmul(a, b, out=out.array, strategy=strategy)
        assert_product(out.read(), left, right, factor_epsilon=max(cm.dtypes.as_dtype(dtype).epsilon / 2, 2**-20))

    check()
