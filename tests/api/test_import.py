"""`import coopmat` loads next to nothing, and nobody can tell."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import coopmat as cm


def run(program, data=b""):
    result = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()


def test_the_import_loads_no_library_and_dir_lists_every_name():
    run(
        "import sys, coopmat\n"
        "assert not {'numpy', 'coopmat.lang', 'coopmat.api'} & set(sys.modules)\n"
        "assert {'matmul', 'barrier', 'float16'} <= set(dir(coopmat)) >= set(coopmat.__all__)\n"
        "from coopmat import *\n"
        "assert matmul is coopmat.matmul and not {'torch', 'jax', 'llvmlite', 'ml_dtypes'} & set(sys.modules)\n"
    )


def test_matmul_is_the_function_even_if_the_package_was_imported_first():
    run("import coopmat.matmul.strategy, coopmat; assert callable(coopmat.matmul)")


def test_an_array_works_in_a_process_that_only_unpickles_it():
    data = pickle.dumps(cm.asarray(np.ones((2, 3), "f4"), device="cpu"))
    run("import pickle, sys; a = pickle.load(sys.stdin.buffer); assert ((a @ a.mT).numpy() == 3).all()", data)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'matmull'"):
        cm.matmull  # noqa: B018
