"""PyTorch's own samples for its products, run on ours."""

import pytest
from tensors import assert_near, cmt, torch

import coopmat as cm

pytestmark = pytest.mark.slow

PLAIN = ("matmul", "mm", "bmm", "mv", "dot", "__rmatmul__")
ADDING = ("addmm", "addmv", "baddbmm")
LINEAR = "nn.functional.linear"


def find(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return next(each for each in op_db if each.name == name and not each.variant_test_name)


def operands(name, sample):
    """`a`, `b` and `c`."""
    first, *others = sample.input, *sample.args
    if name == LINEAR:
        return first, others[0].t(), (*others, None)[1]
    return (*others, first) if name in ADDING else (*(first, *others)[:: -1 if name == "__rmatmul__" else 1], None)


def widened(sample):
    return sample.transform(lambda each: each.detach().double() if isinstance(each, torch.Tensor) else each)


def check(result, exact, dtype):
    assert result.dtype == dtype
    if dtype.is_floating_point and exact.numel():
        assert_near(result, exact)
    else:
        assert torch.equal(result.double(), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("name", [*PLAIN, *ADDING, LINEAR])
def test_matmul_gives_what_pytorch_does(name, dtype, where):
    info = find(name)
    samples = list(info.sample_inputs(where, dtype))
    assert samples
    for sample in samples + [each.noncontiguous() for each in samples] * (dtype is torch.float32):
        wide = widened(sample)
        exact = info(wide.input, *wide.args, **wide.kwargs)
        if not dtype.is_floating_point and sample.kwargs.get("alpha", 1) % 1 + sample.kwargs.get("beta", 1) % 1:
            with pytest.raises(ValueError, match="not a whole number"):
                cm.matmul(*operands(name, sample), **sample.kwargs)
        else:
            check(cm.matmul(*operands(name, sample), **sample.kwargs), exact, dtype)


@pytest.mark.parametrize("name", [*PLAIN, "addmm", LINEAR])
def test_the_operator_has_pytorchs_gradients(name, where):
    info = find(name)
    for sample in info.sample_inputs(where, torch.float64, requires_grad=True):
        given = operands(name, sample)
        leaves = [each for each in (sample.input, *sample.args) if each is not None]
        result, exact = cmt.matmul(*given), info(sample.input, *sample.args)
        weights = torch.randn_like(exact)
        found, expected = ((each, *torch.autograd.grad(each, leaves, weights)) for each in (result, exact))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["mm", "mv", "dot", "matmul", "bmm"])
def test_what_pytorch_refuses_is_refused_or_documented(name):
    """Ours has NumPy's shapes and mixes types, so it takes whatever `torch.matmul` does on f64."""
    info = find(name)
    for case in info.error_inputs("cpu") if info.error_inputs_func else ():
        a, b, _ = operands(name, case.sample_input)
        try:
            exact = a.double() @ b.double()
        except RuntimeError:
            with pytest.raises(ValueError):
                cm.matmul(a, b)
        else:
            assert_near(cm.matmul(a, b), exact)
