"""`TimeDistributed` as one batch of steps. Keras would trace its layer once for each of them."""

import functools
from collections.abc import Callable
from typing import Any

from gingham import ops
from gingham.tracing import control, trace


def batched(wrapper: Any) -> Callable[..., Any]:
    """The wrapper's `call`, which then traces to the same nodes at every length."""
    unrolled = wrapper.call

    @functools.wraps(unrolled)
    def call(inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        mask_fits = mask is None or mask.shape[:2] == inputs.shape[:2]  # or Keras will say why not
        if not (trace.current() and mask_fits and _only_computes(wrapper.layer)):
            return unrolled(inputs, training, mask)

        def step(sliced: list[Any]) -> Any:
            x, *masks = (ops.expand_dims(x, 1) for x in sliced)
            return ops.squeeze(unrolled(x, training, *masks), 1)

        steps = [ops.swapaxes(x, 0, 1) for x in (inputs, mask) if x is not None]
        return ops.swapaxes(control.vectorized_map(step, steps), 0, 1)

    return call


def _only_computes(layer: Any) -> bool:
    """Whether a call is known to leave nothing behind in Python, as `add_loss` would."""
    return all(
        type(x).__module__.startswith("keras.") and not x.activity_regularizer
        for x in layer._flatten_layers()
    )
