"""Plan -> Plan: a launch that does the same at every pass of a loop runs once, before it.

Packing a recurrent layer's weights is such a launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gingham.compiler.plan.steps import Launch, Loop, Plan, Step, is_flat, touched, walk, written
from gingham.compiler.target import Target


def hoist_invariants(plan: Plan, target: Target) -> Plan:
    def block(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            yield from _hoisted(step) if isinstance(step, Loop) and step.length else [step]

    return plan.rewritten(block)


def _hoisted(loop: Loop) -> Iterator[Step]:
    writers = Counter(written(loop.body))
    changing = {*writers, *loop.windows, *written([loop])}
    seen = {*loop.windows}  # an earlier step must still find these as they were on the first pass
    body = []
    for step in loop.body:
        if is_flat(step):
            reads = {step.slots[n].buffer for n in _loaded(step)}
            is_only_source = all(writers[x] == 1 and x not in seen for x in step.writes)
            if is_only_source and changing.isdisjoint(reads):
                changing -= step.writes
                yield step
                continue
        body.append(step)
        seen.update(x for inner in walk([step]) for x in touched(inner))
    yield replace(loop, body=body)


def _loaded(launch: Launch) -> Iterator[int]:
    return (x.buffer for x in launch.flat.loads if isinstance(x.buffer, int))
