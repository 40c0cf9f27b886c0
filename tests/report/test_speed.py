"""What is timed, and which of PyTorch's devices it is timed beside."""

from types import SimpleNamespace

import pytest

import gingham.keras
from gingham.report import pytorch, speed
from gingham.report.results import Target


def torch_with(cuda=(), xpu=(), hip=None, mps=False):
    def api(names):
        return SimpleNamespace(
            is_available=lambda: bool(names),
            device_count=lambda: len(names),
            get_device_name=lambda n: names[n],
        )

    backends = SimpleNamespace(mps=api(["Metal"] * mps))
    version = SimpleNamespace(hip=hip)
    return SimpleNamespace(cuda=api(cuda), xpu=api(xpu), backends=backends, version=version)


GEFORCES = ["NVIDIA GeForce RTX 3060", "NVIDIA GeForce GTX 1060"]


@pytest.mark.parametrize(
    ("name", "vendor_id", "torch", "id"),
    [
        ("GeForce GTX 1060", 0x10DE, torch_with(GEFORCES), "cuda:1"),
        ("GeForce GT 710", 0x10DE, torch_with(GEFORCES), None),
        ("Intel(R) UHD Graphics 630", 0x8086, torch_with(GEFORCES[:1]), None),
        ("gfx1030", 0x1002, torch_with(["AMD Radeon RX 6800"], hip="6.4"), "cuda:0"),
        ("Intel(R) Arc(TM) A770", 0x8086, torch_with(GEFORCES, ["Intel Arc A770"]), "xpu:0"),
        ("Apple M2", 0x1027F00, torch_with(mps=True), "mps"),
        ("AMD Radeon RX 580", 0x1002, torch_with(), None),
    ],
)
def test_pytorch_is_timed_only_on_the_same_card(name, vendor_id, torch, id):
    gpu = pytorch.matching(
        Target("opencl:0", name, "gpu", vendor_id=vendor_id), pytorch.gpus(torch)
    )
    assert (gpu and gpu.id) == id


def test_operations_are_those_of_four_layers():
    assert speed.Stack((1, 10, 10)).operations == 4 * 2 * 10**3
    assert speed.Stack((2, 5, 5, 8), 3).operations == 4 * 2 * (2 * 5 * 5 * 8) * (3 * 3 * 8)
    assert speed.Stack((2, 5, 5, 8), 3, True).operations == 4 * 2 * (2 * 5 * 5 * 8) * (3 * 3)


def test_every_stack_and_small_model_is_timed():
    gingham.keras.install_backend()
    from gingham.bench import networks

    assert sorted(speed.TASKS) == sorted([*speed.STACKS, *speed.OPERATIONS, *networks.SMALL])
