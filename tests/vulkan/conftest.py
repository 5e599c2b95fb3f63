import copy

import pytest
from support import open_device

from coopmat.targets import vulkan


@pytest.fixture(scope="session")
def device():
    return open_device("vulkan")


@pytest.fixture(scope="session")
def lacking(device):
    """Makes a device that has lost the features whose names contain any of these words."""
    device.synchronize()  # so that the copies share its queue

    def make(*words):
        other = copy.copy(device)
        kept = {name for name in device.target.extensions if not any(word in name for word in words)}
        other.target = vulkan.with_features(device.target, kept)
        return other

    return make
