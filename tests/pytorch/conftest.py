import pytest
from support import DEVICES, NEEDS_GPU


@pytest.fixture(params=[name for name in ("cpu", "cuda") if name in DEVICES])
def where(request):
    """Each of PyTorch's devices in turn."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip(NEEDS_GPU)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def cuda():
    torch = pytest.importorskip("torch")
    if "cuda" not in DEVICES or not torch.cuda.is_available():
        pytest.skip(NEEDS_GPU)
    torch.manual_seed(0)
    return "cuda"


@pytest.fixture
def in_hoppers_order(monkeypatch):
    """Layers on any device lay their codes out as they do on that GPU."""
    import coopmat as cm

    monkeypatch.setattr("coopmat.torch.planes.target_of", lambda _: cm.target("sm_90a"))
