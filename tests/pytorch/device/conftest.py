"""The device, once installed, stays for the rest of the process. It leaves cpu tensors alone."""

import pytest

import gingham


@pytest.fixture(autouse=True)
def installed():
    """Runs the test on `reference`, which compiles nothing, unless it asks for another device."""
    import gingham.torch

    gingham.torch.install_device()
    with gingham.device("reference"):
        yield


@pytest.fixture
def cpu(installed):
    with gingham.device("cpu") as device:
        yield device


@pytest.fixture
def strict(installed, opencl, monkeypatch):
    monkeypatch.setenv("GINGHAM_STRICT", "1")
    return opencl
