"""Python that a newcomer writes without thinking."""

import numpy as np
from language.kit import INPUTS, agrees_with_python, run

import coopmat as cm


def test_a_vector_from_a_generator():
    assert run(lambda x: sum(cm.vector(x + lane for lane in cm.unroll(4)))) == (4 * INPUTS + 6).tolist()


def test_a_literal_word_in_a_packed_dot():
    def sum_of_bytes(x):
        return cm.packed_dot(cm.bitcast(x, cm.uint32), 0x81010101, factors=("i8", "u8"))

    assert run(sum_of_bytes) == (INPUTS.view(np.int8).reshape(-1, 4) @ [1, 1, 1, 0x81]).tolist()


def test_a_numpy_scalar_on_the_left():
    agrees_with_python(lambda x: np.int32(3) * x + (np.int32(2) < x))
