"""Tasks -> an order in which values can be overwritten where they are.

That is safe once every other reader of the old value has run. The classic fault is to update a
weight before the input's gradient has read it, so the writer waits for those readers. Where they
in turn need the writer, it goes first, and `sharing.py` gives its result a buffer of its own.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from gingham.compiler.kernel.fusion import Task
from gingham.compiler.kernel.materialise import LARGEST_COPIED
from gingham.graph.node import Node
from gingham.graph.sizes import typical


def readers_first(tasks: Sequence[Task], kept: Collection[Node]) -> list[Task]:
    """The tasks, with those that read a large value moved ahead of the one that updates it.

    Values that are `kept` cannot be overwritten. Fusion only moves kernels earlier, so it
    preserves this order.
    """
    needs, readers = _dependences(tasks)
    done: dict[int, None] = {}
    visited: set[int] = set()
    pending = list(reversed(range(len(tasks))))
    while pending:
        n = pending.pop()
        large = (x for x in tasks[n].updates.values() if typical(x.size) > LARGEST_COPIED)
        olds = [x for x in large if x not in kept]
        if n in visited or not olds:
            done[n] = None
            continue
        visited.add(n)
        pending.append(n)
        for old in olds:
            earlier = _unfinished(readers[old] - {n}, needs, done)
            pending += [] if n in earlier else sorted(earlier, reverse=True)
    return [tasks[n] for n in done]


def order(tasks: Sequence[Task], replaces: Mapping[Node, Node]) -> list[Task]:
    """The tasks, with each output's writers after the readers of the input that it `replaces`."""
    needs, readers = _dependences(tasks)
    waits: list[set[int]] = []
    for n, task in enumerate(tasks):
        needs[n].update(x for old in task.updates.values() for x in readers[old] if x < n)
        pairs = [(replaces[new], new) for new in task.writes if new in replaces]
        others = [readers[old] - {n} for old, new in pairs if task.may_overwrite(old, new)]
        if task.is_early:  # much may wait for it, and a copy is small, so no later task delays it
            others = [group for group in others if all(reader < n for reader in group)]
        waits.append(set().union(*others))

    done: dict[int, None] = {}
    parked: dict[int, list[int]] = defaultdict(list)  # by the task that they wait for
    queue = list(range(len(tasks)))
    oldest = 0
    while len(done) < len(tasks):
        if not queue:  # a cycle; the oldest task left has all of its data
            while oldest in done:
                oldest += 1
            waits[oldest], queue = set(), [oldest]
        n = heapq.heappop(queue)
        if n in done:
            continue
        if blockers := [other for other in needs[n] | waits[n] if other not in done]:
            parked[max(blockers)].append(n)
        else:
            done[n] = None
            for waiting in parked.pop(n, ()):
                heapq.heappush(queue, waiting)
    return [tasks[n] for n in done]


def _dependences(tasks: Sequence[Task]) -> tuple[list[set[int]], dict[Node, set[int]]]:
    """For each task, those that write what it reads; and for each value, its readers."""
    readers: dict[Node, set[int]] = defaultdict(set)
    writers: dict[Node, list[int]] = defaultdict(list)
    needs: list[set[int]] = []
    for n, task in enumerate(tasks):
        needs.append({writer for x in task.reads for writer in writers[x]})
        for x in task.reads:
            readers[x].add(n)
        for x in task.writes:
            writers[x].append(n)
    return needs, readers


def _unfinished(wanted: set[int], needs: Sequence[set[int]], done: Collection[int]) -> set[int]:
    """The wanted tasks and all that they need, but for those that are done."""
    found, pending = set(), list(wanted)
    while pending:
        if (n := pending.pop()) not in found and n not in done:
            found.add(n)
            pending += needs[n]
    return found
