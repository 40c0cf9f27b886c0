"""Ops that are written as one of ONNX's, and not as the primitives that they are made of.

Other engines have kernels for Conv, LSTM or Attention, and would not find them again in a heap of
gathers and products. While a function is traced for export, its front end calls these in place of
`gingham.ops`. Layouts are Keras's. Each is told the types of its results by running the real op,
whose nodes nothing then reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.affine import Affine, each_index
from gingham.graph.calls import Call
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import Array
from gingham.graph.node import Elementwise, Type
from gingham.onnx.export.writer import ExportError, Writer, code_of
from gingham.ops.creation import positions
from gingham.ops.nn.windows import Sizes, is_same, per_axis, span
from gingham.tracing import dispatch
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor

ATTENTION_OPSET = 23


@dataclass(frozen=True)
class Standard(Call):
    """One ONNX node. It has no value, so it can only be exported."""

    name: str
    attributes: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]
    is_given: tuple[bool, ...]  # for each of ONNX's inputs, whether it is among this node's

    def results(self, *inputs: Type) -> Sequence[Type]:
        return self.types

    def written(
        self, write: Writer, probes: Sequence[Standard], inputs: Sequence[str]
    ) -> list[str]:
        """The node's outputs. "Same" padding is spelt out unless it depends on a free size."""
        attributes, others = dict(self.attributes), [dict(x.attributes) for x in probes]
        if "same_for" in attributes:
            spaces = {x.pop("same_for") for x in others}
            del attributes["same_for"]
            if len(spaces) > 1:
                axes = zip(attributes["strides"], attributes["kernel_shape"], strict=True)
                if self.name != "Conv" and any(step > taps for step, taps in axes):
                    # ONNX Runtime would pad by a negative amount, and shift the windows.
                    raise ExportError(
                        '"same" pooling has a stride beyond its window on a free size'
                    )
                for each in attributes, *others:
                    del each["pads"]
                    each["auto_pad"] = "SAME_UPPER"
        if any(x != attributes for x in others):
            raise ExportError(f"the options of {self.name} depend on a free size")
        given = iter(inputs)
        names = [next(given) if is_given else "" for is_given in self.is_given]
        return write.several(self.name, names, len(self.types), **attributes)


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """An ONNX op on each element of its first input, so that transposes may sink past it."""

    attributes: tuple[tuple[str, Any], ...] = ()

    def infer(self, *inputs: Type) -> Type:
        return inputs[0]


@dataclass(frozen=True, repr=False)
class Mean(Contraction):
    """A sum along axes that is divided by its length, to be written as ReduceMean."""

    def evaluate(self, *inputs: Array) -> Array:
        total = super().evaluate(*inputs)
        return np.asarray(total / (inputs[0].size // max(1, total.size)), total.dtype)


def pointwise(name: str, x: Tensor, *numbers: Any, **attributes: Any) -> Tensor:
    operands = [as_tensor(number, x.dtype) for number in numbers]
    return dispatch.apply(Pointwise(name, tuple(attributes.items())), x, *operands)


def mean(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    at = each_index(x.ndim)
    kept = [n for n in range(x.ndim) if keepdims or n not in axes]
    shape = tuple(1 if n in axes else x.shape[n] for n in kept)
    output = tuple(Affine() if n in axes else at[n] for n in kept)
    return dispatch.apply(Mean(x.shape, shape, output, (at,)), x)


def several(name: str, types: Sequence[Type], *inputs: Any, **attributes: Any) -> list[Tensor]:
    """The results of an ONNX op, which have these types. An input of None is omitted."""
    call = Standard(
        name, tuple(attributes.items()), tuple(types), tuple(x is not None for x in inputs)
    )
    return dispatch.build(call.unpack, *[as_tensor(x) for x in inputs if x is not None])


def one(name: str, like: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
    """The result of an ONNX op, which has the type of `like`."""
    return several(name, [like.type], *inputs, **attributes)[0]


def int64(values: Any) -> Tensor:
    return as_tensor(np.array(values, np.int64))


def _first(x: Tensor, data_format: str) -> Tensor:
    return ops.moveaxis(x, -1, 1) if data_format == "channels_last" else x


def _on_channels_first(
    name: str, like: Tensor, data_format: str, x: Tensor, *more: Any, **attributes: Any
) -> Tensor:
    y = one(name, _first(like, data_format), _first(x, data_format), *more, **attributes)
    return ops.moveaxis(y, 1, -1) if data_format == "channels_last" else y


def _geometry(
    x: Tensor, window: Sizes, strides: Sizes, padding: str, data_format: str, dilation: Sizes = 1
) -> dict[str, Any]:
    space = _first(x, data_format).shape[2:]
    taps, steps, gaps = (
        per_axis("export", "a size", n, len(space)) for n in (window, strides, dilation)
    )
    found: dict[str, Any] = {"kernel_shape": taps, "strides": steps} | (
        {"dilations": gaps} if max(gaps) > 1 else {}
    )
    if is_same("export", padding) and max(taps) > 1:
        axes = zip(space, map(span, taps, gaps), steps, strict=True)
        totals = [max(0, reach - (size % step or step)) for size, reach, step in axes]
        found["pads"] = (*[n // 2 for n in totals], *[n - n // 2 for n in totals])
        if max(steps) > 1:
            found["same_for"] = tuple(
                size for size, step in zip(space, steps, strict=True) if step > 1
            )
    return found


def conv(
    like: Tensor,
    x: Tensor,
    kernel: Tensor,
    strides: Sizes,
    padding: str,
    data_format: str,
    dilation: Sizes,
) -> Tensor:
    """`kernel` is (*window, channels in a group, filters)."""
    options = _geometry(x, kernel.shape[:-2], strides, padding, data_format, dilation)
    group = _first(x, data_format).shape[1] // kernel.shape[-2]
    weights = ops.moveaxis(kernel, (-1, -2), (0, 1)).astype(like.dtype)
    return _on_channels_first(
        "Conv", like, data_format, x.astype(like.dtype), weights, group=group, **options
    )


def conv_transpose(
    like: Tensor, x: Tensor, kernel: Tensor, strides: Sizes, data_format: str, dilation: Sizes
) -> Tensor:
    """`kernel` is (*window, filters, channels). The padding follows from the result's shape."""
    options = _geometry(x, kernel.shape[:-2], strides, "valid", data_format, dilation)
    reaches = map(span, options["kernel_shape"], options.get("dilations", [1] * x.ndim))
    before, after = (_first(y, data_format).shape[2:] for y in (x, like))
    axes = zip(before, options["strides"], reaches, after, strict=True)
    cuts = [(size - 1) * step + reach - new for size, step, reach, new in axes]
    options["pads"] = (*[max(0, n) // 2 for n in cuts], *[max(0, n - n // 2) for n in cuts])
    options["output_padding"] = tuple(max(0, -n) for n in cuts)
    weights = ops.moveaxis(kernel, (-1, -2), (0, 1)).astype(like.dtype)
    return _on_channels_first(
        "ConvTranspose", like, data_format, x.astype(like.dtype), weights, **options
    )


def pool(
    name: str,
    like: Tensor,
    x: Tensor,
    window: Sizes,
    strides: Sizes | None,
    padding: str,
    data_format: str,
) -> Tensor:
    options = _geometry(x, window, window if strides is None else strides, padding, data_format)
    return _on_channels_first(name, like, data_format, x, **options)


def batch_normalization(x: Tensor, axis: int, parameters: Sequence[Any], epsilon: float) -> Tensor:
    """`parameters` are the scale, offset, mean and variance. The first two may be None."""
    first = ops.moveaxis(x, axis, 1)
    defaults = zip(parameters, (1, 0, 0, 1), strict=True)
    vectors = [
        np.full(first.shape[1], n, x.dtype) if v is None else as_tensor(v, x.dtype).reshape(-1)
        for v, n in defaults
    ]
    return ops.moveaxis(
        one("BatchNormalization", first, first, *vectors, epsilon=float(epsilon)), 1, axis
    )


def attention(
    like: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Any,
    mask: Any,
    scale: float | None,
    is_causal: bool,
    is_fused: bool,
) -> Tensor:
    """As `ops.nn.dot_product_attention`. Unless it `is_fused`, two MatMuls around a Softmax."""
    q, k, v = (ops.swapaxes(x.astype(like.dtype), 1, 2) for x in (q, k, v))
    lengths, scale = (
        (q.shape[2], k.shape[2]),
        float(1 / math.sqrt(q.shape[3]) if scale is None else scale),
    )
    bias = None if bias is None else as_tensor(bias, like.dtype)
    if is_causal and not (is_fused and bias is None and mask is None):
        causal = positions(lengths, 1) <= positions(lengths, 0)
        mask, is_causal = causal if mask is None else ops.logical_and(mask, causal), False
    if (
        mask is not None
    ):  # as a finite bias, so that a query with no key gets the mean of the values
        lowest = as_tensor(-3e4 if like.dtype == dtypes.FLOAT16 else -1e38, like.dtype)
        bias = ops.where(mask, 0 if bias is None else bias, lowest)
    if is_fused:
        if bias is not None:
            lead = (1, 1, 1, 1, *bias.shape)[-4:-2]
            bias = ops.broadcast_to(bias, (*lead, *lengths))
        y = one(
            "Attention",
            ops.swapaxes(like, 1, 2),
            q,
            k,
            v,
            bias,
            scale=scale,
            is_causal=int(is_causal),
        )
    else:
        if (sharing := q.shape[1] // k.shape[1]) > 1:
            k, v = (ops.repeat(x, sharing, 1) for x in (k, v))
        scores = q @ ops.swapaxes(k, 2, 3) * scale
        y = one("Softmax", scores, scores if bias is None else scores + bias, axis=-1) @ v
    return ops.swapaxes(y, 1, 2)


def recurrent(
    name: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    gates: Sequence[int],
    **attributes: Any,
) -> tuple[Tensor, list[Tensor]]:
    """The outputs and final states of an LSTM or a GRU over (time, batch, features).

    `weights` are the kernel, the recurrent kernel and their two biases, each with its gates along
    the last axis. `gates` puts those in ONNX's order.
    """

    def reordered(w: Tensor) -> Tensor:
        parts = ops.split(w.astype(x.dtype), len(gates), axis=-1)
        return ops.concatenate([parts[n] for n in gates], -1).T[None]

    kernel, inner, *biases = map(reordered, weights)
    initial = [state.astype(x.dtype)[None] for state in states]
    types = [Type((len(x), *initial[0].shape), x.dtype), *[state.type for state in initial]]
    inputs = x, kernel, inner, ops.concatenate(biases, 1), None, *initial
    outputs, *final = several(name, types, *inputs, hidden_size=inner.shape[2], **attributes)
    return ops.squeeze(outputs, 1), [ops.squeeze(state, 0) for state in final]


def top_k(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    shape[axis] = k
    types = Type(tuple(shape), x.dtype), Type(tuple(shape), dtypes.INT64)
    values, places = several("TopK", types, x, int64([k]), axis=axis, largest=int(largest))
    return values, places.astype(dtypes.INT32)


def position(name: str, like: Tensor, x: Tensor, axis: int) -> Tensor:
    """ArgMax or ArgMin."""
    x = x.astype(dtypes.INT32) if x.dtype == dtypes.BOOL else x
    kept = int(like.ndim == x.ndim)
    return one(name, like.astype(dtypes.INT64), x, axis=axis, keepdims=kept).astype(like.dtype)


def draw(name: str, shape: Sequence[int], dtype: Any) -> Tensor:
    """RandomNormalLike or RandomUniformLike, with their standard parameters."""
    like = ops.zeros(shape, dtype)
    return one(name, like, like, dtype=code_of(like.dtype))
