"""Rewrites on loading: ops that an exporter spelt out, and the layout of kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, MutableMapping, Sequence

import numpy as np

from gingham.graph.dtypes import Array
from gingham.onnx.graphs import NOTHING, Id, Step, Subgraph, all_steps
from gingham.onnx.operators import attention, normalization, reductions, table
from gingham.onnx.weights import aligned

_ATTENTION = table.operator(attention.spelt_out)
_LOG_SUM_EXP = table.operator(reductions.reduction(reductions.REDUCTIONS["ReduceLogSumExp"]))


class _Matcher:
    """Walks from a value back to the steps that made it."""

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[Id], constant: Callable[[Id], Array | None]
    ) -> None:
        self._makers = {y: step for step in steps for y in step.outputs}
        self._readers = Counter([*outputs, *[x for step in steps for x in step.reads]])
        self._constant = constant

    def made_by(self, value: Id, *op_types: str, readers: int = 1) -> Step | None:
        """The step that makes the value, if it is of such a type and nothing else needs it."""
        step = self._makers.get(value)
        fits = step and step.op_type in op_types and self._readers[value] == readers
        return step if fits else None

    def number(self, value: Id) -> float | None:
        array = self._constant(value)
        return float(array.item()) if array is not None and array.size == 1 >= array.ndim else None

    def unscaled(self, value: Id) -> tuple[Id, float]:
        """The value before it was multiplied or divided by a constant, and the factor."""
        if (step := self.made_by(value, "Mul", "Div")) and (factor := self.number(step.inputs[1])):
            return step.inputs[0], factor if step.op_type == "Mul" else 1 / factor
        return value, 1.0

    def unguarded(self, value: Id) -> Id | None:
        """`x`, if the value is `where(isnan(x), 0, x)`."""
        if (step := self.made_by(value, "Where")) and self.number(step.inputs[1]) == 0:
            test = self.made_by(step.inputs[0], "IsNaN")
            return step.inputs[2] if test and test.inputs[0] == step.inputs[2] else None
        return None

    def log_sum_exp(self, last: Step) -> Step | None:
        """One step for `log(sum(exp(x)))`, which neither overflows nor rounds small terms away."""
        total = self.made_by(last.inputs[0], "ReduceSum")
        if not total or not (powers := self.made_by(total.inputs[0], "Exp")):
            return None
        inputs = powers.inputs[0], *total.inputs[1:]
        return Step("Log", last.name, _LOG_SUM_EXP, inputs, last.outputs, total.attributes)

    def attention(self, last: Step) -> Step | None:
        """One step for `softmax(scale * (q @ k) + bias) @ v`, if `last` is its second product."""
        guarded = self.unguarded(last.inputs[0])
        softmax = self.made_by(guarded or last.inputs[0], "Softmax", readers=2 if guarded else 1)
        if not softmax:
            return None
        addition = self.made_by(softmax.inputs[0], "Add")
        sums = (
            [addition.inputs, addition.inputs[::-1]] if addition else [(*softmax.inputs, NOTHING)]
        )
        for scores, bias in sums:
            product, scale = self.unscaled(scores)
            if first := self.made_by(product, "MatMul"):
                (q, of_q), (k, of_k) = map(self.unscaled, first.inputs)
                is_old = softmax.operator.function is not normalization.softmax
                options = {
                    "scale": scale * of_q * of_k,
                    "axis": softmax.attributes.get("axis", 1 if is_old else -1),
                    "flattens": is_old,
                    "is_guarded": bool(guarded),
                }
                inputs = q, k, last.inputs[1], bias
                return Step("MatMul", last.name, _ATTENTION, inputs, last.outputs, options)
        return None


def fuse(
    steps: Sequence[Step], outputs: Sequence[Id], constant: Callable[[Id], Array | None]
) -> list[Step]:
    """The steps, with the last step of each pattern standing for all of it."""
    matcher = _Matcher(steps, outputs, constant)
    rules = {"MatMul": matcher.attention, "Log": matcher.log_sum_exp}
    return [(x.op_type in rules and rules[x.op_type](x)) or x for x in steps]


def lay_out_kernels(graph: Subgraph, constants: MutableMapping[Id, Array]) -> None:
    """Stores each convolution's kernel with its filters innermost. Its shape stays the same."""
    kernels = {x.inputs[1]: x.op_type for x in all_steps(graph) if x.op_type in _FILTER_AXIS}
    for id, op_type in kernels.items():
        if id in constants and (kernel := constants[id]).ndim > 2:
            filters = _FILTER_AXIS[op_type]
            order = [*range(2, kernel.ndim), 1 - filters, filters]
            constants[id] = aligned(kernel.transpose(order)).transpose(np.argsort(order))


_FILTER_AXIS = {"Conv": 0, "FusedConv": 0, "ConvTranspose": 1}
