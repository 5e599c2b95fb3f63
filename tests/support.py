"""What the tests share: which devices to run on, and how to skip."""

import os
import shutil

import pytest

import coopmat as cm

# The only reason for a skip that CI accepts.
NEEDS_GPU = "needs a real GPU"

DEFAULT_DEVICES = "cpu,sim:sm_90a,sim:vulkan,vulkan,webgpu,cuda"
DEVICES = os.environ.get("COOPMAT_TEST_DEVICES", DEFAULT_DEVICES).split(",")


def open_device(name):
    """The device, or a skip that says why there is none."""
    try:
        return cm.device(name)
    except cm.UnavailableError as error:
        pytest.skip(f"{NEEDS_GPU}: {error}" if name.startswith("cuda") else str(error))


def with_target(device, target):
    """A second device on the same queue and memory. `copy.copy` would give the one that all tests share."""
    device.synchronize()  # opens the queue
    other = object.__new__(type(device))
    vars(other).update(vars(device), target=target)
    return other


def require_program(*names):
    """The path of the first of these programs that is installed, or a skip."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")
