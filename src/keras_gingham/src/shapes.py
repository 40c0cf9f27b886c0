"""Shape inference: trace the function and look at the results' types. Nothing is computed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from gingham.graph.node import Type
from gingham.tracing import trace
from gingham.tracing.conversion import TensorLike, as_tensor
from gingham.tracing.tensor import Tensor
from keras_gingham.src.ops.conversion import as_dtype
from keras_gingham.src.tensorflow import pipelines

# Unknown sizes are traced as several of these, and a result's size is known if it is the same each
# time. A function may work for only some: a window needs a long input, and a table of positions a
# short one. Many numbers divide them, so a reshape or a U-Net's halving comes out even.
USUAL = 192
SMALLER = (2, 12, 24, 48, 64, 96)  # not 1, which broadcasts
LARGER = (3072, 768, 384)
AWKWARD = (1120, 2240, 3360, 193, 385)  # for patches of 14, frames of 160, or a class token
# Only if nothing shorter works, since a layer may make a table of the length's square in NumPy.
LONG = (24_576, 49_152, 196_608, 393_216)


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    symbols = [x for x in tree.flatten((args, kwargs)) if isinstance(x, KerasTensor)]
    with pipelines.at_once(), StatelessScope(), SymbolicScope():
        attempt = partial(_trace_with, fn=fn, args=args, kwargs=kwargs)
        is_known = not any(None in x.shape for x in symbols)
        results = [attempt(USUAL)] if is_known else _trace_with_stand_ins(attempt)
    specs = map(partial(_spec, is_known=is_known), *map(tree.flatten, results))
    return tree.pack_sequence_as(results[0], list(specs))


def _trace_with_stand_ins(attempt: Callable[[int], Any]) -> list[Any]:
    """The results for a usual, a small and a large size, or else for any two sizes that work."""
    results: dict[int, Any] = {}
    errors: list[Exception] = []
    tried: set[int] = set()

    def try_until_one_works(sizes: Sequence[int]) -> None:
        for size in (size for size in sizes if size not in tried):
            tried.add(size)
            try:
                result = attempt(size)
            except Exception as error:
                errors.append(error)
            else:
                if all(_ranks(result) == _ranks(x) for x in results.values()):
                    results[size] = result
                    return

    for sizes in [USUAL], SMALLER, LARGER:  # the usual first, since it builds the inner layers
        try_until_one_works(sizes)
    for _ in range(2 - len(results)):
        try_until_one_works((*SMALLER, *LARGER, *AWKWARD))
    for _ in range(2 - len(results)):
        try_until_one_works(LONG if min(results, default=LONG[0]) >= LARGER[0] else ())
    if len(results) < 2 and errors:
        raise errors[0]
    if len(results) < 2:
        raise ValueError("The number or the ranks of its outputs depend on a size that is unknown.")
    return [*results.values()]


def _ranks(result: Any) -> list[int | None]:
    return [y.ndim if isinstance(y, Tensor) else None for y in tree.flatten(result)]


def _trace_with(unknown: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # The scope of its own keeps what this trace assigns, such as a seed, from the next one.
    with StatelessScope(), trace.Trace() as recording:

        def stand_in(x: Any) -> Any:
            if not isinstance(x, KerasTensor):
                return x
            shape = tuple(unknown if size is None else size for size in x.shape)
            if x.dtype == "string" and pipelines.tf:
                return pipelines.tf.fill(shape, "")
            return recording.parameter(Type(shape, as_dtype(x.dtype)))

        args, kwargs = tree.map_structure(stand_in, (args, kwargs))
        result = fn(*args, **kwargs)
        return tree.map_structure(lambda y: as_tensor(y) if _is_array(y) else y, result)


def _is_array(value: Any) -> bool:
    if pipelines.is_text(value):
        return False
    is_number = isinstance(value, int | float | TensorLike)
    return is_number or (hasattr(value, "__array__") and not isinstance(value, KerasTensor))


def _spec(first: Any, *others: Any, is_known: bool) -> Any:
    if not isinstance(first, Tensor) and not (hasattr(first, "shape") and pipelines.is_text(first)):
        return first
    axes = zip(first.shape, *[y.shape for y in others], strict=True)
    # An axis is empty each time if a slice starts past the end of all that were tried.
    shape = [x[0] if len(set(x)) == 1 and (x[0] or is_known) else None for x in axes]
    return KerasTensor(tuple(shape), first.dtype.name)  # given a list, Keras imports TensorFlow
