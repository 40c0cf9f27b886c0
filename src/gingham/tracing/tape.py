"""`GradientTape`: TensorFlow's way of asking for gradients.

A tape stores no ops. They go into the open trace, or into a `LazyTrace` if there is none, and the
tape notes only *when* it was recording and what it watched. A node's age then tells whether it
is on the tape. So a tape adds nothing to a compiled step, and an outer tape sees the nodes of an
inner tape's gradient like any others.
"""

from __future__ import annotations

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from gingham.graph import dtypes
from gingham.graph.contraction import broadcast, full
from gingham.graph.gradient import backpropagate, differentiable
from gingham.graph.node import Graph, Input, Node, Type, ancestors, descendants
from gingham.tracing import control, dispatch, layout, trace, trees
from gingham.tracing.cell import Cell, Variable
from gingham.tracing.conversion import as_tensor
from gingham.tracing.lazy import LazyTrace
from gingham.tracing.tensor import Tensor

Source = Cell | Node


class GradientTape:
    """Records the ops inside its `with` block, and gives their gradients afterwards.

    Trainable variables are watched unless `watch_accessed_variables` is false. Only a `persistent`
    tape can be asked more than once. Nest tapes for higher derivatives.

    >>> x = gingham.tensor(3.0)
    >>> with gingham.GradientTape() as tape:
    ...     tape.watch(x)
    ...     y = x * x
    >>> float(tape.gradient(y, x))
    6.0
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._is_persistent, self._watches_variables = persistent, watch_accessed_variables
        self._trace: trace.Trace | None = None
        self._switches: list[int] = []  # the ages at which recording started and stopped, in turn
        self._watched: dict[Source, int] = {}  # and since when
        self._is_spent = False

    def __enter__(self) -> Self:
        active = trace.current()
        if self._trace and self in self._trace.tapes:
            raise ValueError("This tape is still open, so it cannot be entered again.")
        if self._trace and self._trace is not active and (active or not self._trace.is_lazy):
            raise ValueError("This tape was begun in another function or tape. Make a new one.")
        self._trace = self._trace or active or LazyTrace()
        if not active:
            self._trace.__enter__()
        self._trace.tapes.append(self)
        self._is_spent = False
        self._switch(on=True)
        return self

    def __exit__(self, *error: Any) -> None:
        recording = self._recording()
        self._switch(on=False)
        recording.tapes.remove(self)
        if self._is_spent:
            self._forget()
        if isinstance(recording, LazyTrace) and not recording.tapes:
            recording.__exit__()
            recording.commit()

    def watch(self, tensor: Any) -> None:
        """Has later ops on these tensors or variables recorded. They may be nested."""
        for leaf in trees.leaves(tensor)[0]:
            self._watched.setdefault(self._source(leaf), _now())

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that were watched, or read while the tape was watching them."""
        reads = self._trace.taped_reads.items() if self._trace else ()
        cells = [cell for node, cell in reads if self._watches_read(node, cell)]
        cells += [x for x in self._watched if isinstance(x, Cell)]
        return tuple(cell.variable for cell in dict.fromkeys(cells))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """No gradient flows through the ops inside this block."""
        if not self._is_on(_now()):
            raise RuntimeError("stop_recording needs a tape that is recording.")
        self._switch(on=False)
        try:
            yield
        finally:
            self._switch(on=True)

    def reset(self) -> None:
        """Forgets all that was recorded and watched so far."""
        self._switches, self._watched = [_now()] if self._is_on(_now()) else [], {}

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        """The gradient of the sum of `target` by each of `sources`, in the same nesting.

        A source is a variable, a watched tensor, or a tensor computed from those on the tape. One
        that does not affect the target gets None, or zeros with `unconnected_gradients="zero"`.
        `output_gradients` weighs each element of the target.
        """
        if target is None:
            raise TypeError("The target of a gradient is a tensor, not None.")

        def differentiate(recording: trace.Trace, wanted: list[Source]) -> list[Tensor | None]:
            outputs = [recording.node(y) for y in trees.tensors(target)[0]]
            seeds: list[Any] = [None] * len(outputs)
            if output_gradients is not None:
                seeds = trees.leaves(output_gradients, none_is_leaf=True)[0]
            if len(seeds) != len(outputs):
                raise ValueError(
                    f"There are {len(seeds)} output_gradients for {len(outputs)} targets."
                )
            upstream = [
                full(y.type, 1)
                if g is None
                else broadcast(recording.node(as_tensor(g, y.dtype)), y.shape)
                for y, g in zip(outputs, seeds, strict=True)
            ]
            found = self._backpropagate(outputs, upstream, wanted)
            return [
                None if g is None else recording.wrap(g)
                for g in _filled(found, wanted, unconnected_gradients)
            ]

        return self._for_each_source(sources, differentiate)

    def jacobian(
        self, target: Any, sources: Any, unconnected_gradients: Any = "none", **hints: Any
    ) -> Any:
        """Each element of `target` differentiated by each source: the two shapes, joined."""
        y = as_tensor(target)

        def differentiate(recording: trace.Trace, wanted: list[Source]) -> list[Tensor | None]:
            seeds = np.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
            rows = self._rows(recording.node(y), seeds, wanted, unconnected_gradients)
            return [None if g is None else g.reshape((*y.shape, *g.shape[1:])) for g in rows]

        return self._for_each_source(sources, differentiate)

    def batch_jacobian(
        self, target: Any, source: Any, unconnected_gradients: Any = "none", **hints: Any
    ) -> Any:
        """The Jacobian of each `target[i]` by `source[i]`, where rows do not affect each other."""
        y, shape = as_tensor(target), tuple(source.shape)
        if min(y.ndim, len(shape)) < 2 or y.shape[0] != shape[0]:
            raise ValueError(
                f"batch_jacobian needs two batches of one size, not {y.shape} and {shape}."
            )

        def differentiate(recording: trace.Trace, wanted: list[Source]) -> list[Tensor | None]:
            count = math.prod(y.shape[1:])
            seeds = np.eye(count, dtype=y.dtype).reshape(count, 1, *y.shape[1:])
            (g,) = self._rows(recording.node(y), seeds, wanted, unconnected_gradients)
            if g is None:
                return [None]
            return [layout.transpose(g, [1, 0, *range(2, g.ndim)]).reshape((*y.shape, *shape[1:]))]

        return self._for_each_source(source, differentiate)

    def carries_gradient(self, node: Node) -> bool:
        """Whether `node` is watched, or was computed on the tape from something that is."""
        return node in self._tracked(ancestors([node]))[0]

    def _for_each_source(
        self,
        sources: Any,
        differentiate: Callable[[trace.Trace, list[Source]], list[Tensor | None]],
    ) -> Any:
        """The results of `differentiate`, called in the tape's trace, nested as `sources` are."""
        if self._is_spent:
            raise RuntimeError(
                "This tape has given its gradients. To ask again, make it with persistent=True."
            )
        recording = self._recording()
        leaves, structure = trees.leaves(sources)

        def found() -> list[Tensor | None]:
            if not self._is_persistent:
                self._switch(on=False)
            return differentiate(recording, [self._source(x) for x in leaves])

        @trace.closing
        def found_now(lazy: LazyTrace) -> list[Tensor | None]:
            with lazy:
                gradients = found()
            lazy.settle()
            return gradients

        if recording is trace.current():
            gradients = found()
        elif isinstance(recording, LazyTrace) and not recording.is_open:
            gradients = found_now(recording)
        else:
            raise ValueError(
                "A tape's gradient must be taken in the function that opened the tape, not in a "
                "branch or loop body within it, nor after a compiled function has returned."
            )
        self._is_spent = not self._is_persistent
        if self._is_spent and self not in recording.tapes:
            self._forget()
        return structure.unflatten(gradients)

    def _rows(
        self, output: Node, seeds: dtypes.Array, sources: list[Source], unconnected: Any
    ) -> list[Tensor | None]:
        """For each source, its gradients for all `seeds` of the output's, stacked."""
        seed = Input(Type(seeds.shape[1:], output.dtype))()
        found = self._backpropagate([output], [broadcast(seed, output.shape)], sources)
        found = _filled(found, sources, unconnected)
        gradients = tuple(g for g in found if g is not None)
        varying = descendants([seed], nodes := ancestors(gradients))
        read = [*gradients, *[x for node in nodes if node in varying for x in node.inputs]]
        fixed = list(dict.fromkeys(x for x in read if x not in varying))
        backward = Graph((seed, *fixed), gradients)
        operands = [self._recording().wrap(x) for x in fixed]

        def row(direction: Tensor) -> list[Tensor]:
            return dispatch.build(lambda *x: backward.inline(x), direction, *operands)

        rows = iter(control.vectorized_map(row, seeds) if gradients else ())
        return [None if g is None else next(rows) for g in found]

    def _backpropagate(
        self, outputs: list[Node], upstream: Sequence[Node], sources: list[Source]
    ) -> list[Node | None]:
        """Each source's gradient. A variable's is the sum over all the times that it was read."""
        tracked, recorded = self._tracked(nodes := ancestors(outputs))
        places: dict[Source, list[Node]] = defaultdict(list)
        for node in filter(tracked.__contains__, nodes):
            places[node].append(node)
            if (cell := self._recording().taped_reads.get(node)) is not None:
                places[cell].append(node)
        inputs = list(dict.fromkeys(x for source in sources for x in places[source]))
        active = differentiable(inputs, recorded)
        through = [node for node in recorded if not active.isdisjoint(node.inputs)]
        found = dict(zip(inputs, backpropagate(outputs, upstream, inputs, through), strict=True))
        terms = [[g for x in places[source] if (g := found[x]) is not None] for source in sources]
        return [functools.reduce(operator.add, reversed(x)) if x else None for x in terms]

    def _tracked(self, nodes: list[Node]) -> tuple[set[Node], list[Node]]:
        """Those of `nodes` that may have a gradient, and those whose op is on the tape."""
        reads, since, recorded = self._recording().taped_reads, dict[Node, int](), []
        for node in nodes:
            if node in reads:  # no gradient flows on through an earlier assignment
                if self._watches_read(node, reads[node]):
                    since[node] = node.age
            elif self._is_on(node.age) and any(
                since.get(x, node.age) < node.age for x in node.inputs
            ):
                since[node] = node.age
                recorded.append(node)
            if node in self._watched:
                since.setdefault(node, self._watched[node])
        watched = [node for node in since if node in reads or node in self._watched]
        return differentiable(watched, recorded), recorded

    def _watches_read(self, node: Node, cell: Cell) -> bool:
        """Whether the tape was watching `cell` when `node` was read from it."""
        is_watched = self._watched.get(cell, node.age) < node.age
        return self._is_on(node.age) and (
            is_watched or (self._watches_variables and cell.is_trainable)
        )

    def _source(self, leaf: Any) -> Source:
        """What stands for a tensor or a variable on the tape."""
        if isinstance(leaf, Variable):
            return leaf.cell
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"A tape follows tensors and variables, not a {type(leaf).__name__}. Make it a "
                "tensor with gingham.tensor, and then watch and use that."
            )
        return self._recording().node(leaf)

    def _recording(self) -> trace.Trace:
        if self._trace is None:
            raise RuntimeError("This tape has recorded nothing. Use it in a `with` block first.")
        return self._trace

    def _is_on(self, age: int) -> bool:
        """Whether the tape was recording when the node of this age was made."""
        return bool(bisect.bisect(self._switches, age) % 2)

    def _switch(self, *, on: bool) -> None:
        if on != len(self._switches) % 2:
            self._switches.append(_now())

    def _forget(self) -> None:
        """Lets go of the trace, and so of the values that it keeps."""
        self._trace, self._switches, self._watched = None, [], {}


def _now() -> int:
    """An age between that of every node so far and that of the next."""
    return Input(Type((), dtypes.BOOL))().age


def _filled(found: list[Node | None], sources: list[Source], unconnected: Any) -> list[Node | None]:
    """The gradients, with what `unconnected_gradients` asks for in place of None."""
    policy = getattr(unconnected, "value", unconnected)  # TensorFlow's enum, or its name
    if policy not in ("none", "zero"):
        raise ValueError(f"unconnected_gradients is 'none' or 'zero', not {unconnected!r}.")
    pairs = zip(found, sources, strict=True)
    return [full(x.type) if g is None and policy == "zero" else g for g, x in pairs]
