"""PyTorch's attention reaches the fused routines, and gives eager PyTorch's results."""

from functools import partial

import pytest
import torch
from attention_cases import however_short  # noqa: F401
from torch.nn import functional
from torch.testing import assert_close

import gingham
from gingham.compiler.schedule.attention import expansion
from gingham.compiler.schedule.cpu import attention
from gingham.torch import saving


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


def test_a_row_that_a_huge_bias_hides_has_the_gradient_of_a_mean(fused):
    """Against the formula: the logsumexp that PyTorch saves is too coarse for such a row."""
    bias = torch.zeros(19, 23)
    bias[4] = torch.finfo(bias.dtype).min
    operands = q, k, v = [torch.randn(1, 2, n, 8, requires_grad=True) for n in (19, 23, 23)]
    attend = partial(functional.scaled_dot_product_attention, attn_mask=bias)
    found = torch.compile(lambda *x: attend(*x), backend="gingham")(q, k, v)
    expected = (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v
    gradients = [torch.autograd.grad(y.sin().sum(), operands) for y in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
    assert fused == ["Attention", "AttentionGradient"]


def by_hand(q, k, v):
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    hidden = torch.ones(20, 20).tril() == 0
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q * 0.5, k) + torch.arange(20) / 8
    return torch.einsum("bhij,bhje->bihe", functional.softmax(scores, -1), v)


def tampered(q, k, v):
    """Its gradient is not that of its values."""
    scores = q @ k.transpose(-2, -1)
    return Halved.apply(scores).softmax(-1) @ v


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1.5)
    backward = staticmethod(lambda context, upstream: upstream * 0.5)


@pytest.mark.parametrize(
    "function", [by_hand, *[pytest.param(x, marks=pytest.mark.slow) for x in (by_einsum, tampered)]]
)
def test_written_out_by_hand(fused, function):
    agree(function, *[torch.randn(2, 3, 20, 8, requires_grad=True) for _ in range(3)])
    assert fused == ([] if function is tampered else ["Attention", "AttentionGradient"])


@pytest.mark.slow
@pytest.mark.parametrize("most_stored", [0, 10_000])
def test_the_op_with_dropout(fused, most_stored, monkeypatch):
    """With the identity for values, the result is the weights, which show what was dropped."""
    for module in expansion, saving:
        monkeypatch.setattr(module, "MOST_STORED_COINS", most_stored)
    q, k = (torch.randn(2, 3, 20, 8, requires_grad=True) for _ in range(2))
    v = torch.eye(20).repeat(2, 3, 1, 1).requires_grad_()
    attend = partial(functional.scaled_dot_product_attention, dropout_p=0.25, is_causal=True)
    found = torch.compile(lambda *x: attend(*x), backend="gingham")(q, k, v)
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(20, 20).tril() == 0, -torch.inf)
    expected = (scores.softmax(-1) * (found != 0) / 0.75) @ v
    gradients = [torch.autograd.grad(y.sin().sum(), (q, k, v)) for y in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
    assert 0.7 < (found != 0).sum() / (6 * 210) < 0.8
    assert fused == ["Attention", "AttentionGradient"]
