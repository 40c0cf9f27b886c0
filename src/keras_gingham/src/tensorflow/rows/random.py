"""`tf.random`, and the other functions that draw numbers. A compiled step draws anew at each call.

The numbers have TensorFlow's distributions, but are not its numbers.
"""

from __future__ import annotations

import functools
import secrets
from typing import Any

import numpy as np
import tensorflow as tf

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import DType
from gingham.ops import random
from gingham.tracing import trace
from gingham.tracing.cell import Cell
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow import table
from keras_gingham.src.tensorflow.rows import image as images
from keras_gingham.src.tensorflow.table import Static, row

# The global seed, what is added to it for an op with no seed of its own, and the count of draws.
with trace.suspended():
    _state = Cell(np.zeros(3, "uint32"))
_their_set_seed = tf.random.set_seed


def _restart(seed: int | None) -> None:
    start = [0, secrets.randbits(32)] if seed is None else [int(seed) % 2**32, 0]
    _state.assign(np.array([*start, 0], "uint32"))


@functools.wraps(_their_set_seed)
def set_seed(seed: int | None) -> None:
    _their_set_seed(seed)
    _restart(seed)


table.replace({_their_set_seed: set_seed})
_restart(None)


def _next(seed: int | None) -> Tensor:
    """The seed for one draw."""
    state = _state.read()
    _state.assign(state + np.array([0, 0, 1], "uint32"))
    own = state[1] if seed is None else np.uint32(int(seed) * 0x9E3779B9 % 2**32)
    return ops.stack([state[0] + own, state[2]])


@row("random.normal", in_any_trace=True)
def normal(shape: Static, mean: Any, stddev: Any, dtype: DType, seed: Any) -> Tensor:
    return ops.add(random.normal(_next(seed), shape, dtype=dtype) * stddev, mean).astype(dtype)


@row("random.truncated_normal", in_any_trace=True)
def truncated_normal(shape: Static, mean: Any, stddev: Any, dtype: DType, seed: Any) -> Tensor:
    draws = random.truncated_normal(_next(seed), shape, dtype=dtype)
    return ops.add(draws * stddev, mean).astype(dtype)


@row("random.uniform", in_any_trace=True)
def uniform(shape: Static, minval: Any, maxval: Any, dtype: DType, seed: Any) -> Tensor:
    if dtypes.is_float(dtype):
        return random.uniform(_next(seed), shape, minval, 1 if maxval is None else maxval, dtype)
    if maxval is None:
        raise ValueError(f"tf.random.uniform needs a maxval for the dtype {dtype}.")
    return random.randint(_next(seed), shape, minval, maxval, dtype)


@row("random.gamma", in_any_trace=True)
def gamma(shape: Static, alpha: Tensor, beta: Tensor | None, dtype: DType, seed: Any) -> Tensor:
    each = np.broadcast_shapes(alpha.shape, () if beta is None else beta.shape)
    draws = random.gamma(_next(seed), [*shape, *each], alpha.astype(dtype), dtype)
    return draws if beta is None else draws / beta.astype(dtype)


@row("random.categorical", in_any_trace=True)
def categorical(logits: Tensor, num_samples: Static, dtype: DType | None, seed: Any) -> Tensor:
    return random.categorical(_next(seed), logits, num_samples).astype(dtype or "int64")


@row("random.shuffle", in_any_trace=True)
def shuffle(value: Tensor, seed: Any) -> Tensor:
    return random.shuffle(_next(seed), value)


@row("nn.dropout", in_any_trace=True)
def dropout(x: Tensor, rate: Any, noise_shape: Static, seed: Any) -> Tensor:
    sizes = zip(noise_shape or x.shape, x.shape[-len(noise_shape or x.shape) :], strict=True)
    shape = [whole if size is None else size for size, whole in sizes]
    return ops.where(random.uniform(_next(seed), shape) >= rate, x / (1 - rate), 0)


def _flipping(name: str, axis: int) -> None:
    @row(f"image.random_flip_{name}", in_any_trace=True)
    def flip(image: Tensor, seed: Any) -> Tensor:
        is_flipped = random.uniform(_next(seed), (*image.shape[:-3], 1, 1, 1)) < 0.5
        return ops.where(is_flipped, ops.flip(image, axis), image)


_flipping("left_right", -2)
_flipping("up_down", -3)


@row("image.random_crop", in_any_trace=True)
def random_crop(value: Tensor, size: Static, seed: Any) -> Tensor:
    room = [whole - part for whole, part in zip(value.shape, size, strict=True)]
    if min(room) < 0:
        raise ValueError(f"tf.image.random_crop: {size} does not fit inside {value.shape}.")
    corner = [random.randint(_next(seed), (), 0, spare + 1) if spare else 0 for spare in room]
    return ops.slice(value, corner, size)


@row("image.random_brightness", in_any_trace=True)
def random_brightness(image: Tensor, max_delta: float, seed: Any) -> Tensor:
    return images.adjust_brightness(image, random.uniform(_next(seed), (), -max_delta, max_delta))


@row("image.random_hue", in_any_trace=True)
def random_hue(image: Tensor, max_delta: float, seed: Any) -> Tensor:
    return images.adjust_hue(image, random.uniform(_next(seed), (), -max_delta, max_delta))


@row("image.random_contrast", in_any_trace=True)
def random_contrast(image: Tensor, lower: float, upper: float, seed: Any) -> Tensor:
    return images.adjust_contrast(image, random.uniform(_next(seed), (), lower, upper))


@row("image.random_saturation", in_any_trace=True)
def random_saturation(image: Tensor, lower: float, upper: float, seed: Any) -> Tensor:
    return images.adjust_saturation(image, random.uniform(_next(seed), (), lower, upper))
