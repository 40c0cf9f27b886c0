"""`GpuRoutine`: what a routine must say for a GPU to run it."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.compiler.kernel.routine import Routine
from gingham.compiler.loops.builder import Builder
from gingham.compiler.schedule.gpu.limits import Limits


@dataclass(frozen=True)
class Groups:
    """A routine's schedule. A routine that decides more than the size of a group extends it."""

    group_size: int

    def __str__(self) -> str:
        return f"a routine in groups of {self.group_size}"


class GpuRoutine(Routine):
    """A routine for a GPU. A driver may ask for it again with smaller groups."""

    def choose(self, limits: Limits) -> Groups:
        raise NotImplementedError

    def write(self, code: Builder, schedule: Groups) -> int:
        """Writes the work of group `code.start + code.group`, and returns the number of groups."""
        raise NotImplementedError
