"""RNN, GRU and LSTM, each as a loop on the device."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gingham import ops
from gingham.onnx.operators import elementwise
from gingham.onnx.operators.table import lowers, one_of
from gingham.ops.creation import positions
from gingham.tracing.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
# (the direction, its activations, the projected input, the state) -> the new state
Cell = Callable[[int, Sequence[Activation], Tensor, list[Tensor]], list[Tensor]]


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return ops.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name.lower(): elementwise.UNARY[name]
        for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")
    },
    "leakyrelu": elementwise.leaky_relu,
    "thresholdedrelu": elementwise.thresholded_relu,
    "hardsigmoid": elementwise.hard_sigmoid,
    "elu": elementwise.elu,
    "hardswish": ops.nn.hard_silu,
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def named_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The named functions. Each takes the next alpha and beta, if it has any use for them."""
    left, found = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        function = one_of("activation", name.lower(), _ACTIVATIONS)
        takes = inspect.signature(function).parameters
        options = {key: values.pop(0) for key, values in left.items() if key in takes and values}
        found.append(functools.partial(function, **options))
    return found


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else ops.clip(x, -clip, clip)


def _run(
    cell: Cell,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    units: int,
    functions: Sequence[Activation],
    direction: str,
    layout: int,
) -> tuple[Tensor, ...]:
    """All outputs and each final state, of every direction. `bias` joins the projected input."""
    if layout:
        x, *initial = (None if y is None else ops.swapaxes(y, 0, 1) for y in (x, *initial))  # type: ignore[assignment]
    reversals = one_of("direction", direction, _REVERSALS)
    mask = None if lengths is None else positions(x.shape[:2], 0) < lengths
    each, runs = len(functions) // len(reversals), []
    for d, reverse in enumerate(reversals):

        def step(x: Tensor, state: list[Tensor], d: int = d) -> tuple[Tensor, list[Tensor]]:
            new = cell(d, functions[d * each : (d + 1) * each], x, state)
            return new[0], new

        projected = x @ weights[d].T if bias is None else x @ weights[d].T + bias[d]
        start = [ops.zeros((x.shape[1], units), x.dtype) if s is None else s[d] for s in initial]
        runs.append(ops.nn.recur(step, projected, start, mask, reverse=reverse, zero_masked=True))
    outputs = ops.stack([run.outputs for run in runs], 1)
    states = [ops.stack(parts, layout) for parts in zip(*[run.state for run in runs], strict=True)]
    return ops.transpose(outputs, (2, 0, 1, 3)) if layout else outputs, *states


def _summed(bias: Tensor | None) -> Tensor | None:
    """The sum of the input's bias and the recurrent one."""
    return None if bias is None else ops.add(*ops.split(bias, 2, axis=1))


@lowers("RNN", since=7)
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    def cell(d: int, f: Sequence[Activation], x: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [f[0](_clipped(x + state[0] @ kernels[d], clip))]

    kernels = [r.T for r in recurrent]
    functions = named_activations(
        activations or ["Tanh"] * len(weights), activation_alpha, activation_beta
    )
    units = recurrent.shape[2]
    return _run(
        cell, x, weights, _summed(bias), lengths, [hidden], units, functions, direction, layout
    )


@lowers("GRU", since=7)
def gru(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    units = recurrent.shape[2]
    bias = ops.zeros((len(weights), 6 * units), x.dtype) if bias is None else bias
    outer, inner = ops.split(bias, 2, axis=1)
    kernels = [ops.split(r.T, [2 * units], axis=1) for r in recurrent]
    biases = [ops.split(b, [2 * units]) for b in inner]

    def cell(d: int, f: Sequence[Activation], x: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h,), (for_gates, for_candidate) = state, kernels[d]
        gates = f[0](_clipped(x[:, : 2 * units] + h @ for_gates + biases[d][0], clip))
        keep, reset = ops.split(gates, 2, axis=1)
        if linear_before_reset:
            recalled = reset * (h @ for_candidate + biases[d][1])
        else:
            recalled = (reset * h) @ for_candidate + biases[d][1]
        return [keep * h + (1 - keep) * f[1](_clipped(x[:, 2 * units :] + recalled, clip))]

    names = activations or ["Sigmoid", "Tanh"] * len(weights)
    functions = named_activations(names, activation_alpha, activation_beta)
    return _run(cell, x, weights, outer, lengths, [hidden], units, functions, direction, layout)


@lowers("LSTM", since=7)
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    units, kernels = recurrent.shape[2], [r.T for r in recurrent]

    def cell(d: int, f: Sequence[Activation], x: Tensor, state: list[Tensor]) -> list[Tensor]:
        h, c = state
        gates = ops.split(x + h @ kernels[d], 4, axis=1)  # input, output, forget, candidate

        def gate(n: int, c: Tensor) -> Tensor:
            seen: Any = gates[n]
            if peepholes is not None:
                seen = seen + peepholes[d, n * units : (n + 1) * units] * c
            return f[0](_clipped(seen, clip))

        write = gate(0, c)
        c = (1 - write if input_forget else gate(2, c)) * c + write * f[1](_clipped(gates[3], clip))
        return [gate(1, c) * f[2](c), c]

    names = activations or ["Sigmoid", "Tanh", "Tanh"] * len(weights)
    functions = named_activations(names, activation_alpha, activation_beta)
    initial = [hidden, memory]
    return _run(
        cell, x, weights, _summed(bias), lengths, initial, units, functions, direction, layout
    )
