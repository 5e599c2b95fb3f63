"""Machines that the CUDA runtime must cope with: old drivers, old cards, and no memory pools."""

import pytest
from cuda_fake import Driver, api

import coopmat as cm
from coopmat.codegen.cuda import nvrtc
from coopmat.runtime import registry


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(registry, "_found", found := {})
    monkeypatch.setattr(registry, "BACK_ENDS", ("cuda", "cpu"))
    yield Driver(monkeypatch)
    for device in found.get("cuda", ()):
        device._context.usable = False  # so that nothing of it is ever handed to a real driver


def test_an_old_driver_is_named_and_the_next_device_is_used(driver):
    major = api.CUDA_VERSION // 1000 - 1
    driver.version = major * 1000 + 40
    cure = r"580 or later.*\.\[cuda12\]" if major == 12 else "525 or later$"
    with pytest.raises(cm.UnavailableError, match=rf"too old: it is for CUDA {major}\.4.*{cure}"):
        cm.device("cuda")
    with pytest.warns(UserWarning, match="passing over cuda.*too old"):
        assert cm.device().name == "cpu"


def test_a_driver_of_an_earlier_minor_version_serves(driver):
    driver.version = api.CUDA_VERSION // 1000 * 1000
    assert cm.device().name == "cuda:0"


def test_a_card_that_is_too_old_does_not_shift_the_others(driver):
    driver.capabilities = [(6, 1), (8, 6), (9, 0)]
    assert [cm.device(name).target.name for name in ("cuda", "cuda:1", "cuda:2")] == ["sm_86", "sm_86", "sm_90a"]
    with pytest.raises(cm.UnavailableError, match="no cuda:0 that coopmat can use; this machine has cuda:1, cuda:2"):
        cm.device("cuda:0")


@pytest.mark.parametrize(("capability", "reason"), [((6, 1), r"sm_61.*Turing"), ((12, 0), "sm_120.*a later NVRTC")])
def test_a_card_that_cannot_be_used_is_named(driver, monkeypatch, capability, reason):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    driver.capabilities = [capability]
    with pytest.raises(cm.UnavailableError, match=reason):
        cm.device("cuda")


def test_a_card_newer_than_the_compiler_runs_its_familys_code(driver, monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [90, 100, 120])
    driver.capabilities = [(12, 1)]
    assert cm.device("cuda").target.name == "sm_120"


def test_a_gpu_with_no_memory_pools_allocates_and_frees(driver):
    driver.has_pools = False
    a = cm.empty((64, 64), "f16", device="cuda")
    result = cm.matmul(a, a, strategy="naive")
    assert len(driver.launches) == 1 and result._tensor.address in driver.live
    del a, result
    assert not driver.live
