"""Plan -> Plan: work on weights alone is taken out of the kernels that fusion has put it in.

Fusion merges any two small kernels, and gives a sum whatever epilogue follows. One changing value
there would keep the kernel out of the prologue, along with all that is made from its results.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace

from gingham.compiler.kernel.ir import Kernel, Load, Store, operands
from gingham.compiler.legalise.split_k import split_epilogue
from gingham.compiler.plan import prologue
from gingham.compiler.plan.launches import bind
from gingham.compiler.plan.steps import Buffer, Launch, Plan, Slot, Step, is_flat
from gingham.compiler.target import Target
from gingham.graph.sizes import has_sizes

FEWEST_POINTS = 1 << 13  # that must join the prologue for each launch that is split


def separate_weights(plan: Plan, target: Target) -> Plan:
    """The plan with such launches split, if enough work then moves to the prologue."""
    if not plan.stable:
        return plan
    stable, settled = set(plan.stable), prologue.written_once(plan)
    pieces: dict[int, list[Launch]] = {}
    for launch in plan.launches:
        stable.update(x for x, _ in launch.slots if x.data is not None)
        found = _pieces(launch, stable, settled) if is_flat(launch) else [launch]
        if found[1:]:
            pieces[id(launch)] = found
        for x in found:
            if all(y in stable or y in x.writes for y, _ in x.slots):
                stable |= x.writes - (launch.writes - settled)
    if not pieces:
        return plan

    def block(steps: Sequence[Step]) -> Iterator[Step]:
        return (x for step in steps for x in pieces.get(id(step), [step]))

    split = plan.rewritten(block)
    gain = prologue.saving(split) - prologue.saving(plan)
    return split if gain >= FEWEST_POINTS * len(pieces) else plan


def _pieces(launch: Launch, stable: Set[Buffer], settled: Set[Buffer]) -> list[Launch]:
    """Launches that read only `stable` buffers and one for the rest, or else the launch itself."""
    kernel, slots = launch.flat, dict[Hashable, Slot](enumerate(launch.slots))
    is_known = [slots[x.buffer].buffer in stable for x in kernel.loads]
    if all(is_known) or not any(is_known) or kernel.is_scatter:
        return [launch]

    def is_stable(values: Sequence[int]) -> bool:
        needed = (kernel.code[n] for n in kernel.needed_for(values))
        known = [slots[x.buffer].buffer in stable for x in needed if isinstance(x, Load)]
        return bool(known) and all(known)

    if kernel.serial and is_stable(kernel.terms) and not has_sizes(kernel):
        sums, epilogue = (bind(x, slots, launch.origin) for x in split_epilogue(kernel, slots))
        return [sums, *_pieces(epilogue, stable | sums.writes, settled)]
    changing = {
        x.buffer
        for x in kernel.stores
        if slots[x.buffer].buffer not in settled or not is_stable(operands(x))
    }
    apart = [[x for x in kernel.stores if (x.buffer in changing) == side] for side in (False, True)]
    if all(apart) and not has_sizes(kernel):
        return [bind(_storing(kernel, stores), slots, launch.origin) for stores in apart]
    return [launch]


def _storing(kernel: Kernel, stores: Sequence[Store]) -> Kernel:
    part = replace(kernel, stores=tuple(stores))
    reduces = not set(kernel.reductions).isdisjoint(part.needed_for(part.stored_values))
    return part if reduces else replace(part, extents=kernel.parallel)
