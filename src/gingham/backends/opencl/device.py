"""`opencl:N`. Listing the devices loads no driver; one is opened when it is first given work."""

from __future__ import annotations

from functools import cache

from gingham.backends.driven import Unusable
from gingham.backends.gpu import proving
from gingham.backends.gpu.device import GpuDevice
from gingham.backends.gpu.session import Session
from gingham.backends.opencl import drivers
from gingham.backends.opencl.facts import Facts
from gingham.compiler.schedule.gpu.limits import Limits


class OpenCLDevice(GpuDevice):
    def __init__(self, id: str, facts: Facts) -> None:
        self.id, self.facts, self.plain_limits = id, facts, facts.limits
        self.offered_subgroups, self.offered_matrix_units = facts.subgroups, facts.matrix_units
        self.name, self.kind, self.memory = facts.board_name or facts.name, facts.kind, facts.memory
        self.identity, self.is_integrated = facts.lasting_identity, facts.is_integrated
        self.driver, self.revision, self.chip = facts.driver, facts.identity, facts.name

    def open(self, limits: Limits) -> Session:
        # Imported only now, since they load pyopencl.
        from gingham.backends.opencl.build import OpenCLBuilder
        from gingham.backends.opencl.queue import OpenCLQueue

        return Session(self, limits, OpenCLQueue(self.id, self.facts), OpenCLBuilder)


@cache
def devices() -> list[OpenCLDevice]:
    found = drivers.survey()
    found.announce_faults()
    return [OpenCLDevice(f"opencl:{n}", facts) for n, facts in enumerate(found.devices)]


def unusable() -> list[Unusable]:
    return drivers.survey().unusable


if __name__ == "__main__":
    proving.main(devices())
