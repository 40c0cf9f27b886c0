"""The ops into which ONNX Runtime's optimiser fuses an activation."""

from __future__ import annotations

from collections.abc import Sequence

from gingham import ops
from gingham.onnx.operators import convolution, recurrent, reductions
from gingham.onnx.operators.convolution import Sizes
from gingham.onnx.operators.table import MICROSOFT, lowers
from gingham.tracing.tensor import Tensor


@lowers("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    y = convolution.conv(
        x,
        kernel,
        bias,
        group=group,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    y = y if residual is None else y + residual
    if activation == "Clip":
        return ops.clip(y, *activation_params)
    return _activated(y, activation, activation_params[:1], activation_params[1:])


@lowers("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = reductions.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    alphas, betas = ([] if x is None else [x] for x in (activation_alpha, activation_beta))
    return _activated(y, activation, alphas, betas)


def _activated(x: Tensor, name: str, alphas: Sequence[float], betas: Sequence[float]) -> Tensor:
    return recurrent.named_activations([name], alphas, betas)[0](x) if name else x
