"""Graph -> tasks: kernels of one output each, merged into kernels of many.

A kernel joins an earlier one over the same points if that saves a trip to memory: it reads what the
other writes, element for element (a bias after a product, an optimizer after a gradient), or both
read the same tensor (two sums over one batch). It only ever moves earlier, to a place after all
that it needs, so no merge can make a cycle.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from gingham.compiler.kernel import arithmetic, boxes
from gingham.compiler.kernel.builder import Code, moved_access
from gingham.compiler.kernel.ir import Instruction, Kernel, Load
from gingham.compiler.kernel.lowering import kernels_of
from gingham.compiler.kernel.materialise import choose_materialised
from gingham.graph.calls import Call, Result
from gingham.graph.movement import Identity, alias_root
from gingham.graph.node import Constant, Graph, Node
from gingham.graph.sizes import estimating, typical
from gingham.graph.updates import updated_operand

SMALL = 4096  # points: a launch costs more than the work, so any two such kernels may merge
LONGEST_MERGED = 600  # instructions; past this, registers run out and compiling slows
MOST_REDUCTIONS = 4
MOST_CANDIDATES = 6  # earlier kernels to try for each, which keeps the pass linear


@dataclass(eq=False)
class Task:
    """A kernel, or else the call `node`. Buffers are named by the nodes that they hold."""

    node: Node
    kernel: Kernel | None
    reads: set[Node]
    writes: set[Node]
    is_early: bool = False  # small, and needs nothing but the graph's inputs
    is_closed: bool = False  # takes no part in merging
    origins: dict[str, None] = field(default_factory=dict)
    # Results that start as one of `reads`, and are copied from it unless the two share a buffer.
    updates: dict[Node, Node] = field(default_factory=dict)

    def may_overwrite(self, old: Node, new: Node) -> bool:
        """Whether it can write `new` over `old`: it reads that only where it writes, if at all."""
        if old not in self.reads or self.updates.get(new) is old:
            return True
        if self.kernel is None or self.kernel.is_scatter:
            return False
        offsets = [store.offset for store in self.kernel.stores if store.buffer is new]
        loads = [load for load in self.kernel.loads if load.buffer is old]
        return len(offsets) == 1 and all(x.offset == offsets[0] and x.shift is None for x in loads)


def fuse(singles: Sequence[Task], outputs: Sequence[Node], most_buffers: int) -> list[Task]:
    """The tasks after merging, in an order that respects their data."""
    tasks: list[Task] = []
    writers: dict[Node, list[int]] = defaultdict(list)
    kin: dict[Hashable, list[int]] = defaultdict(list)  # who reads a node, or has so few points
    readers = Counter([*map(alias_root, outputs), *[x for task in singles for x in task.reads]])
    for task in _early_first(singles):
        ready = max((n for x in task.reads for n in writers[x]), default=-1)
        keys = _kinship(task)
        others = sorted({n for key in keys for n in kin[key][-MOST_CANDIDATES:] if n > ready})
        for at in [ready] * (ready >= 0) + others[-MOST_CANDIDATES:]:
            passed = task.reads & tasks[at].writes
            is_whole = all(len(writers[x]) == 1 for x in passed)
            if is_whole and _absorb(tasks[at], task, passed, most_buffers):
                readers.subtract(passed)
                _drop_stores(tasks[at], {x for x in passed if not readers[x]})
                break
        else:
            at = len(tasks)
            tasks.append(task)
        for node in task.writes:
            writers[node].append(at)
        for key in keys:
            kin[key].append(at)
    return tasks


def single_tasks(graph: Graph, most_buffers: int, *, repeats_bits: bool) -> list[Task]:
    """A task for each call, and for each kernel of a value that is materialised."""
    stored = choose_materialised(graph, most_buffers, repeats_bits=repeats_bits)
    needed = set(map(alias_root, graph.outputs))
    results: dict[Node, set[Node]] = defaultdict(set)
    tasks: list[Task] = []
    for node in reversed(graph.nodes):
        if node not in needed or isinstance(node.op, Constant):
            continue
        if isinstance(node.op, Result):
            results[node.inputs[0]].add(node)
            needed.add(node.inputs[0])
            continue
        if isinstance(node.op, Call):
            found = [_call_task(node, results[node])]
        else:
            found = [_task(node, kernel) for kernel in kernels_of(node, stored)]
            if (table := updated_operand(node)) in stored and table not in found[-1].reads:
                found = [replace(found[-1], reads=found[-1].reads | {table}, updates={node: table})]
        tasks += reversed(found)
        needed.update(*[task.reads for task in found])
    return tasks[::-1]


def _call_task(node: Node, results: set[Node]) -> Task:
    in_order = sorted(results, key=lambda x: x.age)
    updates = {new: old for new in in_order if (old := updated_operand(new))}
    reads = set(map(alias_root, node.inputs))
    return Task(node, None, reads, results, is_closed=True, updates=updates)


def _task(node: Node, kernel: Kernel) -> Task:
    # What is recomputed to save memory must stay where it is.
    is_closed = kernel.is_scatter or (isinstance(node.op, Identity) and node.op.recomputes)
    reads = _nodes_read(kernel) | ({node} if kernel.is_scatter else set())
    return Task(node, kernel, reads, {node}, is_closed=is_closed, origins={node.origin: None})


def _nodes_read(kernel: Kernel) -> set[Node]:
    return {load.buffer for load in kernel.loads if isinstance(load.buffer, Node)}


def _early_first(tasks: Sequence[Task]) -> list[Task]:
    """So that a step size or a scale is ready before the kernels that it might be merged into."""
    late: set[Node] = set()
    for task in tasks:
        is_small = task.kernel is not None and typical(task.kernel.points) <= SMALL
        task.is_early = is_small and not task.is_closed and late.isdisjoint(task.reads)
        if not task.is_early:
            late |= task.writes
    return sorted(tasks, key=lambda task: not task.is_early)


@estimating()
def _kinship(task: Task) -> list[Hashable]:
    if task.kernel is None or task.is_closed:
        return []
    points = task.kernel.points
    streams: list[Hashable] = [x for x in task.reads if 2 * x.size > points]
    return [*streams, *([points] if points <= SMALL and not task.kernel.serial else [])]


def _absorb(host: Task, guest: Task, passed: set[Node], most_buffers: int) -> bool:
    if host.is_closed or guest.is_closed or host.kernel is None or guest.kernel is None:
        return False
    first, second = host.kernel, guest.kernel
    fits = (
        math.prod(first.parallel) == math.prod(second.parallel)
        and len(host.reads | host.writes | guest.reads | guest.writes) <= most_buffers
        and arithmetic.size(first) + arithmetic.size(second) <= LONGEST_MERGED
    )
    if second.serial:
        fits = fits and not passed and first.serial == second.serial and not second.gemm
        fits = fits and not first.gemm and len(first.reductions) < MOST_REDUCTIONS
    elif first.serial:
        fits = fits and bool(passed)
    merged = _merged(first, second, passed) if fits else None
    if merged is None:
        return False
    host.kernel, host.reads = merged, host.reads | (guest.reads - passed)
    host.writes = host.writes | guest.writes
    host.origins |= guest.origins
    return True


def _merged(first: Kernel, second: Kernel, passed: set[Node]) -> Kernel | None:
    """None if the boxes cannot be matched, or `second` reads `passed` at other points."""
    parallel = boxes.common_refinement(first.parallel, second.parallel)
    if parallel is None:
        return None
    was_gemm, first = first.gemm, boxes.refined(first, parallel)
    if was_gemm and not first.gemm:
        return None
    code = Code()
    for instruction in first.code:
        code.number(instruction)
    written = {(store.buffer, store.offset): store.value for store in first.stores}

    def forward(_: int, x: Instruction) -> int | None:
        is_plain = isinstance(x, Load) and x.when is None and x.shift is None
        return written.get((x.buffer, x.offset)) if isinstance(x, Load) and is_plain else None

    indices = boxes.refining(second, parallel)
    numbers = code.copy(second, range(len(second.code)), indices, forward)
    added = code.instructions[len(first.code) :]
    if any(isinstance(x, Load) and x.buffer in passed for x in added):
        return None
    stores = (*first.stores, *[moved_access(store, numbers, indices) for store in second.stores])
    return Kernel(first.extents, first.rank, tuple(code.instructions), stores)


def _drop_stores(task: Task, unread: set[Node]) -> None:
    if task.kernel and unread:
        stores = tuple(store for store in task.kernel.stores if store.buffer not in unread)
        task.kernel, task.writes = replace(task.kernel, stores=stores), task.writes - unread
