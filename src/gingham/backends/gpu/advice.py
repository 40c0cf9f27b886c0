"""Tells the user, once, when a model is too small to gain from a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from gingham import settings
from gingham.backends.device import Device, Executable, Storage
from gingham.compiler.plan.steps import Launch, Loop, Plan, Step, nested
from gingham.compiler.schedule.gpu import dispatch
from gingham.graph.sizes import STATIC, Binding

# Operations that a few cores do in the ten microseconds or so that it takes to queue a launch.
LAUNCH_WORK = 300_000
FEWEST_LAUNCHES = 5  # fewer are an op, not a model's step
PATIENT_RUNS = 50  # a program that runs less often costs too little to speak of

_has_spoken = False


def watching(
    program: Executable, plan: Plan, device: Device, value: Binding = STATIC
) -> Executable:
    """The program, wrapped to warn once if its launches take longer than its arithmetic."""
    launches, work = _cost(plan.steps, value)
    if device.kind != "gpu" or launches < FEWEST_LAUNCHES or work > launches * LAUNCH_WORK:
        return program
    runs = 0

    def run(arguments: Sequence[Storage]) -> Sequence[Storage]:
        global _has_spoken
        nonlocal runs
        runs += 1
        if runs == PATIENT_RUNS and not _has_spoken:
            _has_spoken = True
            settings.notify(
                f"a step on {device.id} is limited by its {launches:,} launches, which each do "
                "very little. The CPU is probably faster (GINGHAM_DEVICE=cpu); a larger batch "
                "would make more use of the GPU."
            )
        return program(arguments)

    return run


def _cost(steps: Sequence[Step], value: Binding) -> tuple[int, int]:
    """The number of launches and of operations in the steps."""
    launches = work = 0
    for step in steps:
        if isinstance(step, Launch):
            own = 1, value(dispatch.work(step.kernel))
        else:
            own = _cost(nested(step), value)
        times = step.length if isinstance(step, Loop) else 1
        launches, work = launches + times * own[0], work + times * own[1]
    return launches, work
