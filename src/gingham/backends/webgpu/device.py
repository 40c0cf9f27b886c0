"""`webgpu:N`. Listing the devices loads no driver; one is opened when it is first given work."""

from __future__ import annotations

from functools import cache

from gingham import settings
from gingham.backends.driven import Unusable
from gingham.backends.gpu import proving
from gingham.backends.gpu.device import GpuDevice
from gingham.backends.gpu.session import Session
from gingham.backends.webgpu import adapters
from gingham.backends.webgpu.facts import Facts
from gingham.compiler.schedule.gpu.limits import Limits


class WebGPUDevice(GpuDevice):
    def __init__(self, id: str, facts: Facts) -> None:
        self.id, self.facts, self.plain_limits = id, facts, facts.limits
        self.offered_subgroups = facts.subgroups
        self.name, self.kind, self.memory = facts.name, facts.kind, facts.memory
        self.identity = facts.identity
        self.driver, self.revision = facts.driver, facts.revision
        self.is_integrated = facts.is_integrated

    def open(self, limits: Limits) -> Session:
        # Imported only now, since they load wgpu.
        from gingham.backends.webgpu.build import WebGPUBuilder
        from gingham.backends.webgpu.queue import WebGPUQueue

        return Session(self, limits, WebGPUQueue(self.id, self.facts), WebGPUBuilder)


@cache
def devices() -> list[WebGPUDevice]:
    is_lowered, found = settings.lowers_webgpu_limits(), adapters.survey()
    found.announce_faults()
    listed = [facts.lowered() if is_lowered else facts for facts in found.devices]
    return [WebGPUDevice(f"webgpu:{n}", facts) for n, facts in enumerate(listed)]


def unusable() -> list[Unusable]:
    return adapters.survey().unusable


if __name__ == "__main__":
    proving.main(devices())
