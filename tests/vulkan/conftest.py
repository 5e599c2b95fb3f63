import pytest
from support import open_device, with_target

from coopmat.targets import vulkan


@pytest.fixture(scope="session")
def device():
    return open_device("vulkan")


@pytest.fixture(scope="session")
def lacking(device):
    """Makes a device that has lost the features whose names contain any of these words."""

    def make(*words):
        kept = {name for name in device.target.extensions if not any(word in name for word in words)}
        return with_target(device, vulkan.with_features(device.target, kept))

    return make
