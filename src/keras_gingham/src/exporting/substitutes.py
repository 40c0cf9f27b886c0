"""Entries of Keras's op tables that become one standard ONNX op while a model is exported.

Each is given the real entry's result, and then its arguments. It may return that result, to have
the op written as the primitives that it is made of.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
import numpy as np

from gingham import ops
from gingham.graph import dtypes
from gingham.onnx.export import standard
from gingham.onnx.export.model import USUAL_OPSET
from gingham.onnx.export.standard import int64, one
from gingham.ops.arguments import along, axes_of
from gingham.support.locks import Lock
from gingham.tracing import control, trace
from gingham.tracing.tensor import Tensor
from keras_gingham.src import random, rnn
from keras_gingham.src.ops import image, math, nn, numpy
from keras_gingham.src.ops.conversion import as_dtype, convert_to_tensor

Op = Callable[..., Any]
LAST = "channels_last"

_opset: ContextVar[int | None] = ContextVar("opset")  # set only in the thread that is exporting
_lock = Lock()


def _conv(
    y: Tensor,
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = LAST,
    dilation_rate: Any = 1,
) -> Tensor:
    if not dtypes.is_float(y.dtype):
        return y
    x, weights = map(convert_to_tensor, (inputs, kernel))
    return standard.conv(y, x, weights, strides, padding, data_format, dilation_rate)


def _depthwise_conv(y: Tensor, inputs: Any, kernel: Any, *args: Any, **options: Any) -> Tensor:
    weights = convert_to_tensor(kernel)
    return _conv(y, inputs, weights.reshape(*weights.shape[:-2], 1, -1), *args, **options)


def _separable_conv(
    y: Tensor,
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = LAST,
    dilation_rate: Any = 1,
) -> Tensor:
    geometry = strides, padding, data_format, dilation_rate
    spread = ops.nn.depthwise_conv(inputs, depthwise_kernel, *geometry)
    spread = _depthwise_conv(spread, inputs, depthwise_kernel, *geometry)
    return _conv(y, spread, pointwise_kernel, data_format=data_format)


def _conv_transpose(
    y: Tensor,
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str = LAST,
    dilation_rate: Any = 1,
) -> Tensor:
    x, weights = map(convert_to_tensor, (inputs, kernel))
    return standard.conv_transpose(y, x, weights, strides, data_format, dilation_rate)


def _pool(
    name: str,
    y: Tensor,
    inputs: Any,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str = LAST,
) -> Tensor:
    if not dtypes.is_float(y.dtype):
        return y
    x = convert_to_tensor(inputs, y.dtype)
    return standard.pool(name, y, x, pool_size, strides, padding, data_format)


def _batch_normalization(
    y: Tensor,
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    parameters = scale, offset, mean, variance
    is_usual = y.ndim > 1 and all(v is None or v.shape == (y.shape[axis],) for v in parameters)
    return (
        standard.batch_normalization(convert_to_tensor(x, y.dtype), axis, parameters, epsilon)
        if is_usual
        else y
    )


def _layer_normalization(
    y: Tensor, x: Any, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: float = 1e-7
) -> Tensor:
    first = y.ndim - len(axes := axes_of("layer_normalization", axis, y.ndim))
    shape = y.shape[first:]
    if min(axes) != first or any(v is not None and v.shape != shape for v in (gamma, beta)):
        return y
    scale = ops.ones(shape) if gamma is None else gamma
    inputs = [None if v is None else convert_to_tensor(v, y.dtype) for v in (x, scale, beta)]
    return one("LayerNormalization", y, *inputs, axis=first - y.ndim, epsilon=float(epsilon))


def _mean(y: Tensor, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    value = convert_to_tensor(x, y.dtype)
    return standard.mean(value, axes_of("mean", axis, value.ndim), keepdims)


def _moments(y: Any, x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False) -> Any:
    value = convert_to_tensor(x, dtypes.widened(y[0].dtype))
    mean = _mean(ops.mean(value, axes, True), value, axes, True)
    variance = _mean(mean, ops.square(value - mean), axes, True)
    return tuple(z.reshape(y[0].shape).astype(y[0].dtype) for z in (mean, variance))


def _along_axis(name: str, y: Tensor, x: Any, axis: int | None = -1) -> Tensor:
    return y if axis is None else one(name, y, convert_to_tensor(x, y.dtype), axis=axis)


def _activation(name: str, y: Tensor, x: Any, **attributes: Any) -> Tensor:
    return standard.pointwise(name, convert_to_tensor(x, y.dtype), **attributes)


def _clip(y: Tensor, x: Any, x_min: Any = 0, x_max: Any = 6) -> Tensor:
    if not dtypes.is_float(y.dtype) or any(v is None or np.ndim(v) for v in (x_min, x_max)):
        return y
    return standard.pointwise("Clip", convert_to_tensor(x, y.dtype), x_min, x_max)


def _gelu(y: Tensor, x: Any, approximate: bool = True) -> Tensor:
    if (_opset.get() or USUAL_OPSET) < 20:
        return y
    return _activation("Gelu", y, x, approximate="tanh" if approximate else "none")


def _leaky_relu(y: Tensor, x: Any, negative_slope: Any = 0.2) -> Tensor:
    is_number = isinstance(negative_slope, int | float | np.number)
    return _activation("LeakyRelu", y, x, alpha=float(negative_slope)) if is_number else y


def _elu(y: Tensor, x: Any, alpha: Any = 1.0) -> Tensor:
    return _activation("Elu", y, x, alpha=float(alpha)) if isinstance(alpha, int | float) else y


def _attention(
    y: Tensor,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: Any = None,
    attn_logits_soft_cap: Any = None,
) -> Tensor:
    if attn_logits_soft_cap is not None or isinstance(scale, Tensor):
        return y
    q, k, v = map(convert_to_tensor, (query, key, value))
    is_fused = (_opset.get() or standard.ATTENTION_OPSET) >= standard.ATTENTION_OPSET
    return standard.attention(y, q, k, v, bias, mask, scale, is_causal, is_fused)


def _take(y: Tensor, x: Any, indices: Any, axis: int | None = None) -> Tensor:
    value, axis = along("take", convert_to_tensor(x), axis)
    return one("Gather", y, value, convert_to_tensor(indices, dtypes.INT32), axis=axis)


def _cumsum(y: Tensor, x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    wide = dtypes.widened(y.dtype) if dtypes.is_float(y.dtype) else dtypes.INT32
    value, axis = along("cumsum", convert_to_tensor(x).astype(y.dtype).astype(wide), axis)
    return one("CumSum", value, value, int64(axis)).astype(y.dtype)


def _position(
    name: str, y: Tensor, x: Any, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    value, along_axis = along(name, convert_to_tensor(x), axis)
    like = y.reshape(()) if axis is None else y
    return standard.position(name, like, value, along_axis).reshape(y.shape)


def _sorted(part: int, y: Tensor, x: Any, axis: int | None = -1) -> Tensor:
    value, axis = along("sort", convert_to_tensor(x), axis)
    return standard.top_k(value, value.shape[axis], axis, largest=False)[part]


def _searchsorted(y: Tensor, sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    edges, x = convert_to_tensor(sorted_sequence), convert_to_tensor(values)[..., None]
    return ops.sum(~(edges >= x) if side == "left" else ~(edges > x), -1).astype(y.dtype)


def _digitize(y: Tensor, x: Any, bins: Any) -> Tensor:
    edges, value = convert_to_tensor(bins), convert_to_tensor(x)[..., None]
    return ops.sum(ops.where(edges[0] <= edges[-1], ~(edges > value), edges > value), -1).astype(
        y.dtype
    )


def _signbit(y: Tensor, x: Any) -> Tensor:
    value = convert_to_tensor(x, dtypes.FLOAT32)
    return ops.logical_or(value < 0, 1 / value < 0)


def _top_k(y: Any, x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> Any:
    return standard.top_k(convert_to_tensor(x), k, -1, largest=True)


def _resize(
    y: Tensor,
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: Any = None,
    fill_value: Any = None,
    data_format: str = LAST,
) -> Tensor:
    modes: dict[str, dict[str, Any]] = {
        "nearest": {"nearest_mode": "round_prefer_ceil"},
        "bilinear": {"mode": "linear"},
    }
    if interpolation not in modes or antialias or crop_to_aspect_ratio or pad_to_aspect_ratio:
        return y
    x, like = convert_to_tensor(images, y.dtype), y
    x, like = (ops.moveaxis(z, -1, -3) if data_format == LAST else z for z in (x, like))
    resized = one("Resize", like, x, None, None, int64(like.shape), **modes[interpolation])
    return ops.moveaxis(resized, -3, -1) if data_format == LAST else resized


def _recurrent(
    name: str,
    y: Any,
    inputs: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    gates: Sequence[int],
    functions: Sequence[Op],
    sequences: bool,
    backwards: bool,
    **attributes: Any,
) -> Any:
    activations = keras.activations
    known = {activations.sigmoid: "Sigmoid", activations.tanh: "Tanh", activations.relu: "Relu"}
    if not all(f in known for f in functions) or y[0].dtype != dtypes.FLOAT32:
        return y
    x = ops.swapaxes(convert_to_tensor(inputs, y[0].dtype), 0, 1)
    zeros = np.zeros(weights[0].shape[-1], x.dtype)
    outputs, final = standard.recurrent(
        name,
        x,
        [*map(convert_to_tensor, states)],
        [convert_to_tensor(zeros if w is None else w) for w in weights],
        gates,
        activations=tuple(known[f] for f in functions),
        direction="reverse" if backwards else "forward",
        **attributes,
    )
    outputs = (outputs[::-1] if backwards else outputs) if sequences else final[0][None]
    return final[0], ops.swapaxes(outputs, 0, 1), final


def _lstm(
    y: Any,
    inputs: Any,
    initial_state_h: Any,
    initial_state_c: Any,
    mask: None,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Op,
    recurrent_activation: Op,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
) -> Any:
    states, weights = (initial_state_h, initial_state_c), (kernel, recurrent_kernel, bias, None)
    functions = recurrent_activation, activation, activation
    return _recurrent(
        "LSTM", y, inputs, states, weights, (0, 3, 1, 2), functions, return_sequences, go_backwards
    )


def _gru(
    y: Any,
    inputs: Any,
    initial_state: Any,
    mask: None,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Op,
    recurrent_activation: Op,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
    reset_after: bool = True,
) -> Any:
    biases = ops.unstack(bias) if reset_after and bias is not None else (bias, None)
    weights, functions = (kernel, recurrent_kernel, *biases), (recurrent_activation, activation)
    order = return_sequences, go_backwards
    return _recurrent(
        "GRU",
        y,
        inputs,
        [initial_state],
        weights,
        (0, 1, 2),
        functions,
        *order,
        linear_before_reset=int(reset_after),
    )


def _normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    return ops.add(standard.draw("RandomNormalLike", shape, as_dtype(dtype)) * stddev, mean)


def _uniform(
    shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    unit = standard.draw("RandomUniformLike", shape, as_dtype(dtype))
    return ops.add(unit * (maxval - minval), minval)


def _time_distributed(self: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    """The inner layer on all steps at once, as one batch."""
    options = {"training": training} if self.layer._call_has_training_arg else {}
    if mask is not None and self.layer._call_has_mask_arg:
        options["mask"] = mask.reshape(-1, *mask.shape[2:])
    y = self.layer.call(inputs.reshape(-1, *inputs.shape[2:]), **options)
    return ops.reshape(y, (*inputs.shape[:2], *y.shape[1:]))


_SUBSTITUTES: dict[Any, dict[str, Op]] = {
    nn: {
        "average_pool": partial(_pool, "AveragePool"),
        "batch_normalization": _batch_normalization,
        "conv": _conv,
        "conv_transpose": _conv_transpose,
        "depthwise_conv": _depthwise_conv,
        "dot_product_attention": _attention,
        "elu": _elu,
        "gelu": _gelu,
        "hard_sigmoid": partial(_activation, "HardSigmoid", alpha=1 / 6, beta=0.5),
        "hard_silu": partial(_activation, "HardSwish"),
        "layer_normalization": _layer_normalization,
        "leaky_relu": _leaky_relu,
        "log_softmax": partial(_along_axis, "LogSoftmax"),
        "max_pool": partial(_pool, "MaxPool"),
        "moments": _moments,
        "relu6": _clip,
        "selu": partial(_activation, "Selu"),
        "separable_conv": _separable_conv,
        "softmax": partial(_along_axis, "Softmax"),
        "softplus": partial(_activation, "Softplus"),
    },
    numpy: {
        "argmax": partial(_position, "ArgMax"),
        "argmin": partial(_position, "ArgMin"),
        "argsort": partial(_sorted, 1),
        "clip": _clip,
        "cumsum": _cumsum,
        "digitize": _digitize,
        "mean": _mean,
        "searchsorted": _searchsorted,
        "signbit": _signbit,
        "sort": partial(_sorted, 0),
        "take": _take,
    },
    math: {"top_k": _top_k},
    image: {"resize": _resize},
    rnn: {"gru": _gru, "lstm": _lstm},
}
# These are called in place of the real ones, which have state, or choose their form by size.
_REPLACEMENTS: dict[Any, dict[str, Op]] = {
    random: {"normal": _normal, "uniform": _uniform},
    control: {"vectorized_map": lambda f, xs: control.scan(lambda _, x: ((), f(x)), (), xs)[1]},
}


def _switching(own: Op, substitute: Op, replaces: bool) -> Op:
    @functools.wraps(own)
    def entry(*args: Any, **options: Any) -> Any:
        if _opset.get(0) == 0 or not trace.current():  # another thread, or a layer being built
            return own(*args, **options)
        if replaces:
            return substitute(*args, **options)
        y = own(*args, **options)
        return substitute(y, *args, **options)

    return entry


@contextmanager
def in_place(model: Any, opset: int | None) -> Iterator[None]:
    """Inside the block, what this thread traces has ONNX's standard ops in it."""
    with _lock:
        wrappers = [x for x in model._flatten_layers() if type(x) is keras.layers.TimeDistributed]
        tables = _SUBSTITUTES | _REPLACEMENTS
        tables |= {x: {"call": partial(_time_distributed, x)} for x in wrappers}
        own = {(table, name): getattr(table, name) for table in tables for name in tables[table]}
        token = _opset.set(opset)
        try:
            for (table, name), op in own.items():
                setattr(table, name, _switching(op, tables[table][name], table not in _SUBSTITUTES))
            yield
        finally:
            _opset.reset(token)
            for (table, name), op in own.items():
                setattr(table, name, op)
