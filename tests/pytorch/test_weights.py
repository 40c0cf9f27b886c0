"""Quantized and frozen weights under `torch.compile`, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.testing import assert_close

import gingham

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def on_cpu():
    with gingham.device("cpu"), torch.no_grad():
        yield


def agrees(function, *arguments):
    with gingham.record() as record:
        result = torch.compile(function, backend="gingham", fullgraph=True)(*arguments)
    assert not record.host_ops
    expected = function(*arguments)
    assert_close(result, expected, atol=1e-5 * expected.abs().max().item(), rtol=0)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def test_int8_products():
    agrees(lambda a, b: aten._int_mm(a, b.T), codes(17, 64), codes(24, 64))
    for rows in 1, 5:
        x, scales = torch.randn(rows, 64), torch.rand(40)
        agrees(lambda *xs: aten._weight_int8pack_mm(*xs), x, codes(40, 64), scales)


@pytest.mark.parametrize("rows", [1, 5])
def test_int4_products_in_whole_and_short_panels(rows):
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (144, 96)).int(), 1)

    def product(x, packed, tables):
        return aten._weight_int4pack_mm_for_cpu(x, packed, 32, tables)

    agrees(product, torch.randn(rows, 96), packed, torch.randn(3, 144, 2))


def launches(model, x):
    with gingham.record() as record:
        result = model(x)
    assert_close(result, model._orig_mod(x))
    return record.launches["cpu"]


def test_a_weight_may_be_written_behind_pytorchs_back():
    model, x = torch.compile(nn.Linear(256, 320), backend="gingham"), torch.randn(12, 256)
    for _ in range(3):
        model.weight.detach().numpy()[:] *= 0.5
        launches(model, x)


def test_frozen_weights_are_packed_once_for_each_version():
    model, x = torch.compile(nn.Linear(256, 320), backend="gingham"), torch.randn(12, 256)
    with config.patch(freezing=True):
        assert [launches(model, x) for _ in range(2)] == [2, 1]
        model._orig_mod.load_state_dict(nn.Linear(256, 320).state_dict())
        assert [launches(model, x) for _ in range(2)] == [2, 1]
        model.weight.data = torch.randn(320, 256) / 16
        assert [launches(model, x) for _ in range(2)] == [2, 1]
