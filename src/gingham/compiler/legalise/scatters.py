"""Launch -> launches: a scatter whose updates the target would rather not take one by one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gingham.compiler.kernel.ir import Kernel
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.plan.launches import bind, each_launch
from gingham.compiler.plan.steps import Buffer, Launch, Slot
from gingham.compiler.target import Target


@each_launch
def sort_scatters(launch: Launch, target: Target) -> Sequence[Launch]:
    calls = target.parallel_scatter(launch.flat) if launch.flat.is_scatter else None
    if not calls:
        return [launch]
    slots: dict[Hashable, Slot] = dict(enumerate(launch.slots))
    for kernel, names in calls:
        if isinstance(kernel, Routine):
            for name, contents in zip(names, (*kernel.operands, *kernel.outputs), strict=True):
                slots.setdefault(name, Slot(Buffer(contents)))
    return [
        bind(kernel, slots, launch.origin)
        if isinstance(kernel, Kernel)
        else Launch(kernel, tuple(slots[name] for name in names), launch.origin)
        for kernel, names in calls
    ]
