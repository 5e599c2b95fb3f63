"""NumPy's own tests of `matmul`, run on ours. Each difference is one that the manual states."""

import contextlib
import os

import numpy as np
import pytest

import coopmat as cm


def matmul(a, b, *, out=None):
    dtypes = [each.dtype for each in (a, b, out) if each is not None]
    if any(each.char in "?gFDGO" for each in dtypes):
        with pytest.raises((TypeError, ValueError)):
            cm.matmul(a, b, out=out)
        return np.matmul(a, b, out=out)
    are_bytes = a.itemsize == b.itemsize == 1
    return cm.matmul(a, b, out=out, out_dtype=np.result_type(a, b) if are_bytes else None, device="cpu")


class NumPyWithOurProduct:
    matmul = staticmethod(matmul)

    def __getattr__(self, name):
        return getattr(np, name)


# Where ours differs on purpose, and how each of those tests then ends.
DIFFERENT = {"test_out_arg": "takes 2 positional arguments", "test_empty_out": "out has shape"}


@pytest.mark.slow
def test_numpys_own_tests_pass(monkeypatch, request):
    for marker in ("leaks_references", "slow_pypy", "thread_unsafe", "valgrind_error"):
        request.config.addinivalue_line("markers", marker)
    from numpy._core.tests import test_multiarray as theirs

    monkeypatch.setattr(theirs, "np", NumPyWithOurProduct())
    # Each type compiles a dozen kernels, so one of each kind stands for the rest unless more examples are asked for.
    types = theirs.TestMatmul.types if "COOPMAT_TEST_EXAMPLES" in os.environ else "?bqedgFO"
    suite = type("Ours", (theirs.TestMatmul,), {"matmul": staticmethod(matmul), "types": types})()
    tests = {name: getattr(suite, name) for name in dir(suite) if name.startswith("test_")}
    assert len(tests) >= 18
    for name, test in tests.items():
        cases = [
            [each] for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize" for each in mark.args[1]
        ]
        for arguments in cases or [[]]:
            with pytest.raises(Exception, match=DIFFERENT[name]) if name in DIFFERENT else contextlib.nullcontext():
                test(*arguments)


def test_the_third_argument_is_c_and_out_may_be_of_a_narrower_kind():
    a, b, c = np.ones((5, 2)), np.array([[1.5, 3], [5, 7]]), np.ones((5, 2))
    options = {"strategy": "naive", "device": "sim:sm_80"}
    assert (cm.matmul(a, b, c, **options) == a @ b + 1).all() and (c == 1).all()
    assert cm.matmul(a, b, out=np.zeros((5, 2), np.int32), **options).tolist() == [[6, 10]] * 5
