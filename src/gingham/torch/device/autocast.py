"""The rules of `torch.autocast("gingham")`: which ops take 16-bit floats, and which float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from gingham.torch.aten import table
from gingham.torch.device.buffers import NAME

_NARROW = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention
"""
# Sums of many terms, losses, and functions whose range a 16-bit float cannot hold.
_WIDE = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_vector_norm log
    log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss nll_loss nll_loss2d pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor prod prod.dim_int reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss
    soft_margin_loss softmax.int softplus sum sum.dim_IntList tan triplet_margin_loss
"""
# These refuse operands of different dtypes.
_WIDEST = "bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def _is_eligible(x: Any) -> bool:
    is_float = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return is_float and x.device.type == NAME


def _widest(args: Any) -> torch.dtype:
    found = [x.dtype for x in pytree.tree_leaves(args) if _is_eligible(x)]
    return reduce(torch.promote_types, found) if found else torch.float32


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list):
        return [_cast(y, dtype) for y in x]
    return x.to(dtype) if _is_eligible(x) else x


def _run(op: OpOverload, choose: Callable[[Any], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return op(*[_cast(x, dtype) for x in args], **kwargs)


def kernels() -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    rules: dict[str, Callable[[Any], torch.dtype]] = {
        _NARROW: lambda _: torch.get_autocast_dtype(NAME),
        _WIDE: lambda _: torch.float32,
        _WIDEST: _widest,
    }
    for names, choose in rules.items():
        for op in map(table.overload, names.split()):
            yield op, partial(_run, op, choose)
