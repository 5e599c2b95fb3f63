"""Kernels that compile, but surely do not do what their authors meant."""

import inspect
import warnings

import pytest

import coopmat as cm


@cm.kernel
def multiply(a: cm.View, out: cm.View, mma, mistake: cm.Const[str]):
    acc = mma.acc.fill(0)
    for k in range(0, a.shape[1], mma.k):
        left, right = mma.a.load(a, 0, k), mma.b.load(a.mT, k, 0)
        if mistake == "dropped":
            cm.mul_add(left, right, acc)  # dropped
        elif mistake == "misnamed":
            _total = cm.mul_add(left, right, acc)  # misnamed
        else:
            acc = cm.mul_add(left, right, acc)  # never stored
    (mma.acc.fill(1) if mistake == "never stored" else acc.max(1)).store(out)


@pytest.mark.parametrize("target", ["gfx942", "vulkan", "webgpu"])
@pytest.mark.parametrize("mistake", ["dropped", "misnamed", "never stored", "none"])
def test_a_product_that_is_never_used(target, mistake):
    specs, (lines, first) = (
        (cm.Spec((16, 64), "f16"), cm.Spec((16, 16), "f32")),
        inspect.getsourcelines(multiply.__wrapped__),
    )
    mma = cm.target(target).find_mma("f16", shape=(8, 8, 8) if target == "webgpu" else None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        multiply.compile(*specs, mma, mistake, target=target)
    named = [(lines[each.lineno - first].partition("# ")[2].strip(), str(each.message)[:26]) for each in caught]
    assert named == ([] if mistake == "none" else [(mistake, "this product is never used")])


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", "e4m3"), ("sm_75", "bf16"), ("gfx942", "f64")])
def test_a_type_that_the_matrix_unit_lacks(target, dtype):
    with pytest.warns(UserWarning, match=f"{target}'s matrix unit has no {dtype} × {dtype}") as caught:
        assert cm.target(target).find_mma(dtype).emulated
    assert caught[0].filename == __file__


def test_no_warning_where_the_unit_has_the_type_or_there_is_no_unit():
    with warnings.catch_warnings(action="error"):
        assert not cm.target("sm_89").find_mma("e4m3").emulated and cm.target("cpu").find_mma("e4m3").emulated
