"""Traced control flow: `scan`, `vectorized_map`, `cond` and `while_loop`.

A cell that a body assigns is carried like any other value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from gingham.graph import dtypes
from gingham.graph.batching import vmap
from gingham.graph.control import Cond, Scan, While, all_nodes
from gingham.graph.node import Graph, Input, Node, Type
from gingham.runtime import choice
from gingham.tracing import dispatch, trace, trees
from gingham.tracing.cell import Cell
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor

# A batch's temporaries may have this many elements each, or as many as its operands and results.
LARGEST_BATCHED_TEMPORARY = 1 << 24
# On the host, a loop over values of this many elements costs nothing, and keeps them in cache.
SMALLEST_LOOPED_ON_HOST = 1 << 12
MOST_PASSES = 2**31 - 1  # of a bounded while_loop, which counts in int32


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """The last carry and the stacked `y` of `carry, y = f(carry, x)`, for each slice `x` of `xs`.

    `init` is the first carry, whose shapes and dtypes `f` must keep. `xs` is sliced along its first
    axis; without it, give `length`. With `reverse` the last slice goes first, and each `y` still
    lands beside its `x`. All values may be nested. `f` is traced once, whatever the length.
    """
    return _scan(f, init, xs, length, reverse, lambda loop: loop.unpack)


def vectorized_map(f: Callable[[Any], Any], xs: Any) -> Any:
    """The stacked `f(x)` for each slice `x` of `xs` along its first axis, computed as one batch.

    It is a scan instead if `f` assigns a cell, as drawing from a seed generator does, since each
    element then depends on the one before, or if the batch would be too large or slower.
    """
    return _scan(lambda _, x: ((), f(x)), (), xs, None, False, _all_steps_at_once)[1]


def _all_steps_at_once(loop: Scan) -> Callable[..., Sequence[Node]]:
    """A function with the scan's operands and results, and with no loop where none is needed."""
    if loop.carries or not loop.length:
        return loop.unpack
    batch = vmap(loop.body, [n < loop.sequences for n in range(len(loop.body.inputs))], loop.length)
    if not _is_worth_batching(loop, batch):
        return loop.unpack
    return lambda *operands: batch.inline(operands)


def _is_worth_batching(loop: Scan, batch: Graph) -> bool:
    """Whether `batch` is to be preferred to the loop that it equals, on the current device."""
    largest = max((x.size for x in (*batch.nodes, *all_nodes(batch))), default=0)
    if largest > max(LARGEST_BATCHED_TEMPORARY, *[x.size for x in (*batch.inputs, *batch.outputs)]):
        return False
    if not choice.place().shares_host_memory:
        return True  # a GPU pays for each launch, and waits for the host at each branch
    # In a batch, every element pays for both sides of a branch and for the longest loop.
    may_diverge = any(isinstance(x.op, Cond | While) for x in all_nodes(loop.body))
    return not may_diverge and largest < SMALLEST_LOOPED_ON_HOST * loop.length


@trace.closing
def _scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    lower: Callable[[Scan], Callable[..., Sequence[Node]]],
) -> tuple[Any, Any]:
    """As `scan`. `lower` turns the traced loop into a function from its operands to its results."""
    carries, carry_structure = trees.tensors(init)
    sequences, slice_structure = trees.tensors(xs)
    steps = _length(sequences, length)
    with trace.Trace() as body:
        carried = [body.parameter(x.type) for x in carries]
        slices = [body.parameter(Type(x.shape[1:], x.dtype)) for x in sequences]
        carry, y = f(carry_structure.unflatten(carried), slice_structure.unflatten(slices))
        new_carries = _same_types("scan", carry, carries, carry_structure)
        outputs, output_structure = trees.tensors(y)
        results = [*body.writes.values(), *map(body.node, (*new_carries, *outputs))]

    written, invariants = list(body.writes), invariants_of(body)
    inputs = (*map(body.on_entry, written), *map(body.node, (*carried, *slices)), *invariants)
    count = len(written) + len(carries)
    loop = Scan(Graph(inputs, tuple(results)), steps, count, len(sequences), reverse)
    operands = (*[cell.read() for cell in written], *carries, *sequences, *invariants.values())
    values = assign_first(written, dispatch.build(lower(loop), *operands))
    last, stacks = values[: len(carries)], values[len(carries) :]
    return carry_structure.unflatten(last), output_structure.unflatten(stacks)


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    """The number of steps, on which the sequences and `length` must agree."""
    lengths = {len(x) for x in sequences} | ({int(length)} if length is not None else set())
    if len(lengths) != 1:
        found = sorted(lengths) or "none"
        raise ValueError(f"scan needs one length, from `xs` or `length`; it was given {found}.")
    return lengths.pop()


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`. Only the chosen branch runs.

    `pred` is a single boolean. In a trace both functions are traced, and must return the same
    nesting, shapes and dtypes.
    """
    if not trace.current() or not isinstance(pred, trees.ARRAYS):
        return true_fn(*operands) if pred else false_fn(*operands)
    predicate = _predicate("cond", pred)
    with trace.Trace() as yes:
        returned, structure = trees.leaves(true_fn(*operands))
        results = [as_tensor(y) for y in returned]
    with trace.Trace() as no:
        other = false_fn(*operands)
    with yes:  # a Python number takes its dtype from the other branch
        if trees.leaves(other)[1] == structure:
            pairs = zip(returned, results, trees.leaves(other)[0], strict=True)
            results = [_like(y, b) if isinstance(b, Tensor) else a for y, a, b in pairs]
        if_true = [yes.node(y) for y in results]
    with no:
        if_false = [no.node(y) for y in _same_types("cond", other, results, structure)]

    written = list(yes.writes | no.writes)
    cells = list(yes.reads | no.reads | yes.writes | no.writes)

    def close(branch: trace.Trace, outputs: list[Node]) -> Graph:
        captured = [x if t is branch else Input(x.type)() for t in (yes, no) for x in t.captured]
        inputs = (*map(branch.on_entry, cells), *captured)
        return Graph(inputs, (*map(branch.read, written), *outputs))

    branches = Cond(close(yes, if_true), close(no, if_false))
    arguments = (*[cell.read() for cell in cells], *yes.captured.values(), *no.captured.values())
    values = assign_first(written, dispatch.build(branches.unpack, predicate, *arguments))
    return structure.unflatten(values)


def while_loop(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init: Any,
    maximum_iterations: Any = None,
) -> Any:
    """The last carry of `carry = body_fn(carry)`, repeated from `init` while `cond_fn(carry)`.

    The carry may be nested, and must keep its shapes and dtypes. The loop ends after
    `maximum_iterations` at the latest, and has a gradient only if that is a Python integer.
    """
    carries, structure = trees.tensors(init)
    carry = structure.unflatten(carries)
    if not trace.current():
        count = 0
        while (maximum_iterations is None or count < maximum_iterations) and cond_fn(carry):
            carry, count = body_fn(carry), count + 1
        return carry
    if maximum_iterations is None:
        return _while(cond_fn, body_fn, carry, None)
    bound = None
    if isinstance(maximum_iterations, int | np.integer):
        maximum_iterations = bound = min(max(int(maximum_iterations), 0), MOST_PASSES)
    return _while(
        lambda state: (state[0] < maximum_iterations) & _predicate("while_loop", cond_fn(state[1])),
        lambda state: (state[0] + 1, _same_tree("while_loop", body_fn(state[1]), carry)),
        (0, carry),
        bound,
    )[1]


def _while(
    cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any, bound: int | None
) -> Any:
    """A traced `while_loop`, whose `cond_fn` is known to fail within `bound` passes, if given."""
    carries, structure = trees.tensors(init)
    first = _predicate("while_loop", cond_fn(structure.unflatten(carries)))
    with trace.Trace() as body:
        carried = [body.parameter(x.type) for x in (first, *carries)]
        new = _same_types(
            "while_loop", body_fn(structure.unflatten(carried[1:])), carries, structure
        )
        again = _predicate("while_loop", cond_fn(structure.unflatten(new)))
        outputs = (*map(body.node, (again, *new)), *body.writes.values())
    written, invariants = list(body.writes), invariants_of(body)
    inputs = (*map(body.node, carried), *map(body.on_entry, written), *invariants)
    loop = While(Graph(inputs, outputs), bound)
    operands = (first, *carries, *[cell.read() for cell in written], *invariants.values())
    values = dispatch.build(loop.unpack, *operands)[1:]
    assign_first(written, values[len(carries) :])
    return structure.unflatten(values[: len(carries)])


def invariants_of(body: trace.Trace) -> dict[Node, Tensor]:
    """What a finished inner trace reads from outside and does not change."""
    cells = {node: cell.read() for cell, node in body.reads.items() if cell not in body.writes}
    return body.captured | cells


def assign_first(cells: Sequence[Cell], values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Assign the first values to the cells, and return the rest."""
    for cell, value in zip(cells, values, strict=False):
        cell.assign(value)
    return values[len(cells) :]


def _predicate(name: str, value: Any) -> Tensor:
    """`value` as a boolean scalar. `name` is the op to blame if it has several elements."""
    flag = as_tensor(value, dtypes.BOOL)
    if flag.size != 1:
        raise ValueError(f"{name} needs a single true or false, not shape {flag.shape}.")
    return flag.reshape(())


def _like(value: Any, model: Tensor) -> Tensor:
    """`value` as a tensor. A Python number takes the dtype of `model` if it is of that kind."""
    adapts = type(value) is int or (type(value) is float and dtypes.is_float(model.dtype))
    return as_tensor(value, model.dtype if adapts else None)


def _same_tree(name: str, tree: Any, model: Any) -> Any:
    """`tree` with tensors as its leaves. It must have the nesting and the types of `model`."""
    models, structure = trees.tensors(model)
    return structure.unflatten(_same_types(name, tree, models, structure))


def _same_types(
    name: str, tree: Any, models: Sequence[Tensor], structure: optree.PyTreeSpec
) -> list[Tensor]:
    """The leaves of `tree` as tensors, which must match `structure` and the models' types."""
    found, found_structure = trees.leaves(tree)
    expected = [x.type for x in models]
    if found_structure.paths() != structure.paths():
        raise TypeError(f"{name} needs the same nesting, not {structure} and {found_structure}.")
    values = [_like(x, model) for x, model in zip(found, models, strict=True)]
    for path, value, contents in zip(structure.paths(), values, expected, strict=True):
        if value.type != contents:
            where = "".join(f"[{key!r}]" for key in path)
            raise TypeError(
                f"{name} needs one shape and dtype for its value{where}, "
                f"but it is {contents} and then {value.type}."
            )
    return values
