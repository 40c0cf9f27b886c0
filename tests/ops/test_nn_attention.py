import numpy as np
import pytest
from formulas import assert_close, assert_follows, normal
from scipy import special

from gingham.ops import nn


def attend(q, k, v, bias=0, visible=True, scale=0.5, cap=None):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    logits = np.einsum("nihd,njhd->nhij", q, k) * scale + bias
    logits = logits if cap is None else cap * np.tanh(logits / cap)
    return np.einsum("nhij,njhd->nihd", special.softmax(np.where(visible, logits, -1e30), -1), v)


@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_heads_may_share_keys(device, key_heads):
    operands = normal(2, 3, 4, 4), normal(2, 5, key_heads, 4), normal(2, 5, key_heads, 3)
    assert_follows(nn.dot_product_attention, attend, *operands)


def test_bias_masks_scale_and_cap(device):
    mask = normal(2, 1, 3, 5) > -0.5
    mask[0, 0, 1] = False  # a query that sees nothing
    assert_follows(
        lambda q, k, v, bias: nn.dot_product_attention(q, k, v, bias, mask, 0.3, True, 2.0),
        lambda q, k, v, bias: attend(q, k, v, bias, mask & np.tri(3, 5, dtype=bool), 0.3, 2.0),
        normal(2, 3, 2, 4),
        normal(2, 5, 2, 4),
        normal(2, 5, 2, 4, seed=4),
        normal(2, 3, 5),
    )


@pytest.mark.parametrize("shape", [(4, 1, 1), (3, 5)])
def test_the_scale_and_the_cap_may_be_tensors(shape):
    assert_follows(
        lambda q, k, v, scale, cap: nn.dot_product_attention(q, k, v, None, None, scale, True, cap),
        lambda q, k, v, scale, cap: attend(q, k, v, 0, np.tri(3, 5, dtype=bool), scale, cap),
        normal(2, 3, 4, 4),
        normal(2, 5, 2, 4),
        normal(2, 5, 2, 4, seed=4),
        normal(*shape),
        2 + normal(1) ** 2,
    )


def test_the_scores_of_halves_do_not_overflow(device):
    x = (300 * normal(1, 3, 1, 4)).astype("float16")
    y = nn.dot_product_attention(x, x, x)
    assert y.dtype == "float16"
    assert_close(y, attend(*[x.astype("float64")] * 3), tolerance=1e-3)


def test_refusals():
    x = normal(2, 3, 4, 5)
    with pytest.raises(ValueError, match="4D"):
        nn.dot_product_attention(x[0], x[0], x[0])
    with pytest.raises(ValueError, match="whole number of query heads"):
        nn.dot_product_attention(x, x[:, :, :3], x[:, :, :3])
    with pytest.raises(ValueError, match="a mask of shape"):
        nn.dot_product_attention(x, x, x, mask=np.ones((2, 3, 3), bool))
