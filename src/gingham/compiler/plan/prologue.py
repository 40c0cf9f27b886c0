"""Plan -> Plan: launches that read only weights move to a prologue.

That is where weights are unpacked, transformed and packed, and where a batch norm's statistics
become a scale. The prologue is in parts that share no buffer. Each part is a plan of its own, which
a device runs again only when its weights have changed, and whose results other plans may share.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gingham.compiler.kernel.routine import Routine
from gingham.compiler.plan.steps import (
    Branch,
    Buffer,
    Launch,
    Loop,
    Plan,
    Step,
    nested,
    touched,
    walk,
    written,
)
from gingham.compiler.target import Target
from gingham.graph.node import Graph, Input
from gingham.graph.sizes import has_sizes, typical

# A part may keep so many bytes, or else less than a multiple of those of its weights. So a
# quantized weight is never kept in float32, though a routine may have 2-bit codes widened to 4.
ALWAYS_KEPT, GROWTH, GROWTH_FOR_ROUTINES = 1 << 17, 2, 3
SMALL_PART = 1 << 15  # bytes kept; such parts run as one, since each costs a call
LAUNCH_POINTS = 1 << 11  # as dear as a launch
FEWEST_POINTS = 1 << 16  # that repay looking at the weights on every call
GRADIENTS_SHARE = 0.5


def with_weights(plan: Plan, graph: Graph, target: Target) -> Plan:
    """The graph's plan, knowing which of its inputs are stable. One that it overwrites is not."""
    pairs = zip(plan.inputs, graph.inputs, strict=True)
    stable = {x for x, node in pairs if isinstance(node.op, Input) and node.op.is_stable}
    stable -= set(plan.outputs)
    # Results like most of the weights are their gradients, so the weights are about to change.
    results = Counter(y.type for y in set(plan.outputs) - set(plan.inputs))
    weights = Counter(x.type for x in stable)
    matched, every = (
        sum(typical(x.nbytes) for x in y.elements()) for y in (results & weights, weights)
    )
    # A function of weights alone is called for the very work that a prologue would skip.
    has_use = matched < GRADIENTS_SHARE * every and len(stable) < len(plan.inputs)
    return replace(plan, stable=frozenset(stable)) if has_use and target.has_prologue else plan


def split_prologue(plan: Plan, target: Target) -> Plan:
    """The plan without those launches. It takes what they keep as inputs, after its own."""
    parts = _parts(plan)
    small = [x for x in parts if _bytes(x.outputs) < SMALL_PART]
    if _work(parts) < FEWEST_POINTS and len(small) == len(parts):
        return plan
    parts = [x for x in parts if _bytes(x.outputs) >= SMALL_PART] + [_joined(small)] * bool(small)
    moved = {id(x) for part in parts for x in part.steps}
    rest = plan.rewritten(lambda steps: [x for x in steps if id(x) not in moved])
    kept = [x for part in parts for x in part.outputs]
    return replace(rest, inputs=(*plan.inputs, *kept), prologue=tuple(parts))


def stable_buffers(plan: Plan) -> set[Buffer]:
    """The weights, and what a prologue would make of them."""
    return {*plan.stable, *[x for part in _parts(plan) for x in part.outputs]}


def saving(plan: Plan) -> int:
    """The points of the launches that a prologue would take, with a charge for each launch."""
    return _work(_parts(plan))


def _parts(plan: Plan) -> list[Plan]:
    if not plan.stable:
        return []
    launches = _stable_launches(plan)
    moved = set(map(id, launches))
    rest = [x for x in walk(plan.steps) if id(x) not in moved]
    wanted = {x for step in rest for x in touched(step)}
    routines = (x for x in rest if isinstance(x, Launch) and isinstance(x.kernel, Routine))
    for_routines = {x for step in routines for x in touched(step)}
    parts = []
    for steps in _connected(launches):
        buffers = dict.fromkeys(x for step in steps for x in touched(step))
        made = {x for step in steps for x in step.writes}
        weights = tuple(x for x in buffers if x in plan.stable)
        kept = tuple(x for x in buffers if x in made and x in wanted)
        growth = GROWTH_FOR_ROUTINES if for_routines.issuperset(kept) else GROWTH
        if _bytes(kept) < max(ALWAYS_KEPT, growth * _bytes([x for x in buffers if x not in made])):
            parts.append(Plan(weights, kept, steps))
    return parts


def _stable_launches(plan: Plan) -> list[Launch]:
    """Those that write the same at every call, and whatever the sizes, in order."""
    settled = written_once(plan)

    def is_stable(x: Launch) -> bool:
        known = (y in settled or y in plan.stable or y.data is not None for y in touched(x))
        return x.writes <= settled and all(known)

    launches, before = plan.launches, 0
    while before != len(launches):  # a buffer's second writer can rule out its first
        before, found = len(launches), []
        for x in launches:
            if is_stable(x) and not has_sizes((x.kernel, x.slots)):
                found.append(x)
            else:
                settled -= x.writes
        launches = found
    return launches


def written_once(plan: Plan) -> set[Buffer]:
    """The temporaries that launches of one block fill before any step reads them."""
    homes: dict[Buffer, int] = {}
    read: set[Buffer] = set()
    excluded = {*plan.inputs, *plan.outputs}

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                read.update(_reads(step))
                for x in step.writes:
                    if homes.setdefault(x, id(steps)) != id(steps) or x in read:
                        excluded.add(x)
                continue
            if isinstance(step, Loop):
                excluded.update(step.windows, {*step.windows.values()} & {*written([step])})
            read.update(touched(step))
            blocks = [step.if_true, step.if_false] if isinstance(step, Branch) else [nested(step)]
            for block in blocks:
                visit(block)

    visit(plan.steps)
    return homes.keys() - excluded


def _reads(launch: Launch) -> Iterator[Buffer]:
    kernel = launch.kernel
    if isinstance(kernel, Routine):
        return (x.buffer for x in launch.slots[: len(kernel.operands)])
    loaded = {x.buffer for stage in kernel.stages for x in stage.loads}
    return (x.buffer for n, x in enumerate(launch.slots) if n in loaded)


def _connected(launches: Sequence[Launch]) -> list[list[Launch]]:
    """The launches in groups, each in order, of which none touches what another writes."""
    parents = list(range(len(launches)))
    writers: dict[Buffer, int] = {}

    def root(n: int) -> int:
        while parents[n] != n:
            n = parents[n]
        return n

    for n, launch in enumerate(launches):
        for x in touched(launch):
            if x in writers:
                parents[root(n)] = root(writers[x])
        writers |= dict.fromkeys(launch.writes, n)
    groups = defaultdict(list)
    for n, launch in enumerate(launches):
        groups[root(n)].append(launch)
    return list(groups.values())


def _joined(parts: Sequence[Plan]) -> Plan:
    return Plan(
        tuple({x: None for part in parts for x in part.inputs}),
        tuple(x for part in parts for x in part.outputs),
        [x for part in parts for x in part.steps],
    )


def _work(parts: Sequence[Plan]) -> int:
    kernels = (x.kernel for part in parts for x in part.launches)
    return sum(LAUNCH_POINTS + (sum(y.points for y in x.stages) or x.arithmetic) for x in kernels)


def _bytes(buffers: Collection[Buffer]) -> int:
    return sum(x.type.nbytes for x in buffers)
