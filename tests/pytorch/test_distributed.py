"""Several processes, joined by gloo on the loopback interface, get what one gets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensors

HERE = Path(__file__).parent
CHECKS = [
    "parallel_layers",
    "dense_rules",
    "quantized_rules",
    "more_parallel_layers",
    "uneven_and_impossible_shards",
    "the_first_ranks_weights_count",
    "data_parallel_layers",
    "distributed_data_parallel",
    "checkpoints",
    "compiled_layers",
]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "checks"), [(2, CHECKS), (4, ["two_axes"])], ids=["two", "two by two"])
def test_ranks_match_one_process(size, checks, tmp_path):
    environment = tensors.on_loopback() | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    ranks = [
        subprocess.Popen(
            [sys.executable, HERE / "ranks.py", str(rank), str(size), tmp_path, *checks],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        assert [(each.communicate(timeout=600)[0].split(), each.returncode) for each in ranks] == [(checks, 0)] * size
    finally:
        for each in ranks:
            each.kill()
