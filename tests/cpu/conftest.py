import pytest

import coopmat as cm
from coopmat.runtime.cpu import CpuDevice
from coopmat.targets.cpu import runnable


@pytest.fixture(scope="session", params=runnable())
def cpu(request):
    """Each instruction set that this processor has, on a number of threads that divides nothing evenly."""
    return CpuDevice(cm.target(request.param).replace(processors=3))
