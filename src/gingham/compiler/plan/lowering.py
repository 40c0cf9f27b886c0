"""Graph -> steps: each fused kernel gets its buffers, and each loop and branch its body."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from gingham.compiler.kernel.fusion import Task, fuse
from gingham.compiler.kernel.ir import LARGEST_TENSOR
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.plan import launches
from gingham.compiler.plan.order import order
from gingham.compiler.plan.steps import (
    Branch,
    Buffer,
    HostStep,
    Launch,
    Loop,
    Plan,
    Repeat,
    Slot,
    Step,
)
from gingham.compiler.target import Target
from gingham.graph.calls import Call, HostCall, Result
from gingham.graph.contraction import Iota
from gingham.graph.control import Cond, Scan, While
from gingham.graph.movement import Identity, alias_root
from gingham.graph.node import Constant, Graph, Input, Node

Lower: TypeAlias = Callable[[Graph, Sequence[Buffer], Sequence[Buffer]], list[Step]]


def lower(
    graph: Graph,
    donations: Mapping[int, int],
    target: Target,
    prepare: Callable[[Graph, Target], Graph],
) -> Plan:
    """The graph's plan. `prepare` runs the graph passes on it, and on each body inside it."""

    def steps(graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Step]:
        return _steps(prepare(graph, target), inputs, outputs, target, steps)

    inputs = tuple(Buffer(x.type) for x in graph.inputs)
    outputs = tuple(
        inputs[donations[n]] if n in donations else Buffer(y.type)
        for n, y in enumerate(graph.outputs)
    )
    return Plan(inputs, outputs, steps(graph, inputs, outputs))


def _steps(
    graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: Target, body: Lower
) -> list[Step]:
    given = dict(zip(graph.inputs, inputs, strict=True))
    graph, wanted = _with_own_outputs(graph, given, outputs)

    tasks = fuse(graph, target.most_buffers, repeats_bits=target.repeats_bits)
    _refuse_huge_tensors(graph, tasks)
    owners = {buffer: node for node, buffer in given.items()}
    replaces = {node: owners[buffer] for node, buffer in wanted.items() if buffer in owners}
    tasks, in_place = order(tasks, replaces)
    detours = [node for node in replaces if node not in in_place]

    buffers = _Buffers(given | {y: buffer for y, buffer in wanted.items() if y not in replaces})
    buffers.update({y: wanted[y] for y in in_place})
    steps: list[Step] = []
    for task in tasks:
        steps += [_launch(task, buffers)] if task.kernel else _call(task, buffers, body)
    return steps + _copies([buffers[y] for y in detours], [wanted[y] for y in detours])


class _Buffers(dict[Node, Buffer]):
    def __missing__(self, node: Node) -> Buffer:
        self[node] = Buffer(node.type, node.op.data if isinstance(node.op, Constant) else None)
        return self[node]


def _with_own_outputs(
    graph: Graph, given: Mapping[Node, Buffer], outputs: Sequence[Buffer]
) -> tuple[Graph, dict[Node, Buffer]]:
    """One computed node for each output that needs writing."""
    wanted: dict[Node, Buffer] = {}
    for node, buffer in zip(map(alias_root, graph.outputs), outputs, strict=True):
        if node.size and given.get(node) is not buffer:
            is_taken = node in wanted or isinstance(node.op, Input | Constant)
            wanted[Identity()(node) if is_taken else node] = buffer
    return Graph(graph.inputs, tuple(wanted)), wanted


def _refuse_huge_tensors(graph: Graph, tasks: Sequence[Task]) -> None:
    """A value that gets no buffer may be of any size, if its coordinates fit."""
    stored = {*graph.inputs, *[x for task in tasks for x in task.writes]}
    for node in (*graph.inputs, *graph.nodes):
        is_counted = isinstance(node.op, Iota) and node.op.value.bounds(node.shape)[1] >= 2**31
        counts = [node.size] if node in stored or is_counted else node.shape
        if any(count > LARGEST_TENSOR for count in counts):
            raise MemoryError(
                f"A {node.type} tensor{node.origin and f' in {node.origin}'} would take "
                f"{node.type.nbytes:,} bytes, and has more than {LARGEST_TENSOR:,} elements, the "
                "most there can be. Work on smaller batches."
            )


def _copies(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Step]:
    return [x for pair in zip(sources, targets, strict=True) for x in launches.copy(*pair)]


def _launch(task: Task, buffers: _Buffers) -> Launch:
    assert task.kernel
    slots: dict[Hashable, Slot] = {x: Slot(buffers[x]) for x in task.reads | task.writes}
    return launches.bind(task.kernel, slots, ", ".join(filter(None, task.origins)))


def _call(task: Task, buffers: _Buffers, lower: Lower) -> Sequence[Step]:
    call = task.node.op
    assert isinstance(call, Call)
    operands = [buffers[alias_root(x)] for x in task.node.inputs]
    used = {y.op.position: buffers[y] for y in task.writes if isinstance(y.op, Result)}
    types = call.results(*[x.type for x in task.node.inputs])
    results = [used.get(n) or Buffer(contents) for n, contents in enumerate(types)]
    match call:
        case Routine():
            return [Launch(call, tuple(map(Slot, (*operands, *results))), task.node.origin)]
        case Scan():
            return _scan(call, operands, results, lower)
        case While(body):
            steps = lower(body, [*results, *operands[len(results) :]], results)
            return [*_copies(operands[: len(results)], results), Repeat(results[0], steps)]
        case Cond(if_true, if_false):
            arms = [lower(arm, operands[1:], results) for arm in (if_true, if_false)]
            return [Branch(operands[0], *arms)]
    assert isinstance(call, HostCall)
    return [
        HostStep(call, tuple(x.type for x in task.node.inputs), tuple(operands), tuple(results))
    ]


def _scan(scan: Scan, operands: list[Buffer], results: list[Buffer], lower: Lower) -> list[Step]:
    initial, sequences, invariants = scan.split(operands)
    carries, stacks = results[: scan.carries], results[scan.carries :]
    slices = [Buffer(x.type) for x in scan.split(scan.body.inputs)[1]]
    outputs = [Buffer(y.type) for y in scan.body.outputs[scan.carries :]]
    body = lower(scan.body, [*carries, *slices, *invariants], [*carries, *outputs])
    windows = dict(zip([*slices, *outputs], [*sequences, *stacks], strict=True))
    return [*_copies(initial, carries), Loop(scan.length, scan.reverse, windows, body)]
