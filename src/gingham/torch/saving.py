"""Splitting a training step into forward and backward graphs, and choosing what is saved.

PyTorch would save the operands of its backward ops, in its own layouts. We save what the compiler
would have stored anyway had the step been one program: channels last, already padded, and with
views and cheap arithmetic left for the backward pass to do again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gingham.compiler.kernel.materialise import choose_materialised
from gingham.compiler.passes.accumulation import merge_terms
from gingham.compiler.passes.attention import fuse_attention
from gingham.compiler.passes.normalise import normalise
from gingham.compiler.passes.padding import frame_padded
from gingham.compiler.passes.simplify import fold_constants, simplify
from gingham.graph.calls import Result
from gingham.graph.coins import MOST_STORED_COINS, Coins
from gingham.graph.node import Constant, Graph, Node, ancestors

ANY_NUMBER_OF_BUFFERS = 1 << 30  # each half meets its device's limit when it is compiled


class SplitStep(NamedTuple):
    """A training step's two graphs, and the forward inputs that the backward one reads again."""

    forward: Graph  # its last outputs are the saved values
    backward: Graph  # (the saved values, the kept inputs, the tangents) -> the gradients
    kept: list[Node]


def split(
    forward: Graph,
    tangents: Sequence[Node],
    gradients: Sequence[Node],
    unchanging: Collection[Node],
    is_compiled: bool,
) -> SplitStep:
    """Split a step into a forward and a backward graph, at the values that are materialised.

    The `unchanging` inputs can be read again later. The caller may overwrite any other.
    """
    step = simplify(Graph((*forward.inputs, *tangents), (*forward.outputs, *gradients)))
    step = merge_terms(simplify(fuse_attention(step)))
    if is_compiled:  # the interpreter knows no frames
        step = frame_padded(simplify(normalise(step)))
    results, late = step.outputs[: len(forward.outputs)], step.outputs[len(forward.outputs) :]
    materialised = choose_materialised(step, ANY_NUMBER_OF_BUFFERS)
    early = {x for x in ancestors(results) if x in materialised and not isinstance(x.op, Constant)}
    early.update(forward.inputs)
    # A call runs once, even if only the backward pass reads one of its results.
    early.update([x for x in step.nodes if isinstance(x.op, Result) and x.inputs[0] in early])
    # A huge dropout mask, such as attention's, is drawn again.
    masks = [x for x in early if isinstance(x.op, Result) and isinstance(x.inputs[0].op, Coins)]
    early -= {y for x in masks if x.size > MOST_STORED_COINS for y in (x, *x.inputs)}

    read = [*[x for node in ancestors(late, stop=early) for x in node.inputs], *late]
    needed = [x for x in dict.fromkeys(read) if x in early]
    kept = [x for x in needed if x in unchanging]
    saved = [x for x in needed if x not in unchanging]
    backward = fold_constants(Graph((*saved, *kept, *tangents), late))  # on inputs of its own
    return SplitStep(Graph(forward.inputs, (*results, *saved)), backward, kept)
