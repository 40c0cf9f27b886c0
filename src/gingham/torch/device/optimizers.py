"""The ops of optimizers and of the gradient scaler. Each takes lists, and is one queued step.

PyTorch runs a `foreach` op that is not here as one op for each tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from gingham.torch.aten import table
from gingham.torch.device.dispatch import Operator, submit
from gingham.torch.device.operators import defines, operator_for, run

aten = torch.ops.aten
Tensors = Sequence[Tensor]

# An op on one tensor, with the overloads of the `foreach` op that repeats it.
_FOREACH = {
    **{f"{name}.Tensor": "Scalar List ScalarList Tensor" for name in ("add", "mul", "div")},
    "sub.Tensor": "Scalar List ScalarList",
    "addcmul": "Scalar ScalarList",
    "addcdiv": "Scalar ScalarList",
    "lerp.Scalar": "Scalar ScalarList",
    "maximum": "List",
    **dict.fromkeys(["abs", "neg", "reciprocal", "sign", "sqrt"], "default"),
}


def overwrite_each(operator: Operator, targets: Tensors, /, *args: Any, **kwargs: Any) -> None:
    """An in-place `foreach` op. Unlike others, it must itself tell autograd of its writes."""
    submit(operator, targets, *args, **kwargs)
    torch._C._increment_version(targets)


def _for_each(op: OpOverload, writes: bool, *lists: Any, **options: Any) -> list[Tensor] | None:
    count = len(lists[0])
    columns = [x if isinstance(x, list) else [x] * count for x in lists]
    if not count or any(len(column) != count for column in columns):
        raise RuntimeError("Tensor lists must have the same number of tensors, and at least one.")
    positional = sum(not x.kwarg_only for x in op._schema.arguments)
    keywords = operator_for(op).names[positional:]
    results = []
    for row in zip(*columns, strict=True):
        named = dict(zip(keywords, row[positional:], strict=False))
        y = run(op, *row[:positional], **named, **options)
        if writes and (y.shape != row[0].shape or not torch.can_cast(y.dtype, row[0].dtype)):
            raise RuntimeError(f"The result of {op} does not fit the tensor that it overwrites.")
        results.append(row[0].copy_(y) if writes else y)
    return None if writes else results


for _name, _overloads in _FOREACH.items():
    _op, _packet = table.overload(_name), _name.partition(".")[0]
    _numbers = "scalar scalars alpha value weight"
    for _overload in _overloads.split():
        defines(f"_foreach_{_packet}.{_overload}", _numbers)(partial(_for_each, _op, False))
        defines(f"_foreach_{_packet}_.{_overload}", _numbers)(partial(_for_each, _op, True))


@defines("_foreach_norm.Scalar")
def norms(tensors: Tensors, order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


@defines("_foreach_zero_")
def zero(tensors: Tensors) -> None:
    for x in tensors:
        x.zero_()


class _Update:
    """What the fused optimizers share: unscaling, and skipping a step that has overflowed."""

    def __init__(
        self,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **numbers: Any,
    ) -> None:
        self._maximize, self._scale, self._skips = maximize, grad_scale, found_inf
        self._numbers = numbers

    def number(self, name: str, like: Tensor) -> Tensor:
        """An option as a tensor, so that a scheduler may change it without compiling."""
        x = self._numbers[name]
        if isinstance(x, Tensor):
            return x.to(like.dtype).reshape(())
        return run(aten.fill.Scalar, like.new_empty(()), x)  # type: ignore[no-any-return]

    def gradient(self, stored: Tensor) -> Tensor:
        g = _widened(stored)
        if self._scale is not None:
            g = g / self._scale.reshape(())
            self.assign(stored, g)
        return -g if self._maximize else g

    def assign(self, target: Tensor, new: Tensor) -> None:
        skips = self._skips
        target.copy_(new if skips is None else torch.where(skips.reshape(()) != 0, target, new))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _adam(is_decoupled: bool, *lists: Tensors, **options: Any) -> None:
    weights, gradients, means, squares, peaks, steps = lists
    beta1, beta2, decay, eps = (options[x] for x in ("beta1", "beta2", "weight_decay", "eps"))
    update = _Update(**options)
    for n, stored in enumerate(weights):
        weight, g = _widened(stored), update.gradient(gradients[n])
        rate, step = update.number("lr", weight), steps[n].to(weight.dtype)
        if decay and is_decoupled:
            weight = weight - rate * decay * weight
        elif decay:
            g = g + decay * weight
        mean = torch.lerp(_widened(means[n]), g, 1 - beta1)
        square = beta2 * _widened(squares[n]) + (1 - beta2) * g * g
        update.assign(means[n], mean)
        update.assign(squares[n], square)
        if options["amsgrad"]:
            square = torch.maximum(_widened(peaks[n]), square)
            update.assign(peaks[n], square)
        spread = square.sqrt() / _bias_correction(beta2, step).sqrt() + eps
        update.assign(stored, weight - rate / _bias_correction(beta1, step) * mean / spread)


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the cancellation that float32 would suffer."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


defines("_fused_adam_ _fused_adam_.tensor_lr", "lr")(partial(_adam, False))
defines("_fused_adamw_ _fused_adamw_.tensor_lr", "lr")(partial(_adam, True))


@defines("_fused_sgd_ _fused_sgd_.tensor_lr", "lr")
def sgd(weights: Tensors, gradients: Tensors, velocities: Tensors, **options: Any) -> None:
    update, momentum, decay = _Update(**options), options["momentum"], options["weight_decay"]
    for n, stored in enumerate(weights):
        weight, g = _widened(stored), update.gradient(gradients[n])
        g = g + decay * weight if decay else g
        if momentum:
            velocity = momentum * _widened(velocities[n]) + (1 - options["dampening"]) * g
            velocity = g if options["is_first_step"] else velocity
            update.assign(velocities[n], velocity)
            g = g + momentum * velocity if options["nesterov"] else velocity
        update.assign(stored, weight - update.number("lr", weight) * g)


@defines("_fused_adagrad_ _fused_adagrad_.tensor_lr", "lr")
def adagrad(*lists: Tensors, **options: Any) -> None:
    update, decay = _Update(**options), options["weight_decay"]
    for stored, gradient, total, step in zip(*lists, strict=True):
        weight, g = _widened(stored), update.gradient(gradient)
        g = g + decay * weight if decay else g
        rate = update.number("lr", weight) / (1 + (step - 1) * options["lr_decay"])
        squares = _widened(total) + g * g
        update.assign(total, squares)
        update.assign(stored, weight - rate * g / (squares.sqrt() + options["eps"]))


@defines("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for g in gradients:
        found_inf.copy_(torch.where(g.isfinite().all(), found_inf, 1.0))
        g.copy_(_widened(g) * inverse_scale.reshape(()))


@defines("_amp_update_scale_")
def update_scale(scale: Tensor, streak: Tensor, found_inf: Tensor, *policy: Any) -> Tensor:
    growth, backoff, interval = policy
    overflowed, is_due = found_inf.reshape(()) != 0, streak.reshape(()) + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(overflowed, scale * backoff, grown))
