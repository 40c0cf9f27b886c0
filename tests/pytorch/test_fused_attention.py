"""PyTorch's attention reaches the fused routines, and gives eager PyTorch's results."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import gingham
from gingham.compiler.schedule.cpu import attention


@pytest.fixture
def fused(monkeypatch):
    """The names of the composites that became routines."""
    names, expand = [], attention.expand

    def noting(op, inputs):
        results = expand(op, inputs)
        names.extend([type(op).__name__] * bool(results))
        return results

    monkeypatch.setattr(attention, "expand", noting)
    with gingham.device("cpu"):
        yield names


def agree(function, *operands):
    def observe(run):
        y = run(*operands)
        return y, torch.autograd.grad(y.sin().sum(), operands) if y.requires_grad else ()

    found = observe(torch.compile(function, backend="gingham"))
    assert_close(found, observe(function), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_causal", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_op_forward_and_backward(fused, is_causal):
    mask = torch.rand(2, 1, 19, 23) < 0.6
    mask[0, 0, 4] = False  # a query that sees nothing gives zeros

    def attend(q, k, v):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        options = {"is_causal": True} if is_causal else {"attn_mask": mask}
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    shapes = (2, 19, 4, 8), (2, 23, 2, 8), (2, 2, 23, 8)
    agree(attend, *[torch.randn(shape, requires_grad=True) for shape in shapes])
    assert fused == ["Attention", "AttentionGradient"]


def by_hand(q, k, v):
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    hidden = torch.ones(20, 20).tril() == 0
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def test_written_out_by_hand(fused):
    agree(by_hand, *torch.randn(3, 2, 3, 20, 8))
    assert fused == ["Attention"]
