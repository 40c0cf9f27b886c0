"""A WebGPU adapter's properties, and the limits that follow from them. No driver is needed."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from gingham.backends.device import Kind
from gingham.backends.driven import Identity
from gingham.compiler.integers import power_below
from gingham.compiler.loops.subgroups import Subgroups, of_unknown_size
from gingham.compiler.schedule.gpu.limits import SOFTWARE_UNIT_WORK, Limits

Address: TypeAlias = tuple[str, str, int]  # an adapter's name, driver and twin

RECORD_BYTES = 256  # for the arguments of a dispatch; no adapter needs a coarser alignment
LARGEST_BINDING = (2 << 30) - 256  # some drivers take an offset in bytes for an int32

_AMD, _INTEL, _ARM, _QUALCOMM = 0x1002, 0x8086, 0x13B5, 0x5143
_MAKERS = {"AMD": _AMD, "Intel": _INTEL}  # of the cards in Macs, where Metal gives no number
_SOFTWARE = re.compile("llvmpipe|swiftshader|basic render", re.IGNORECASE)


class Route(NamedTuple):
    """The way that wgpu reaches an adapter."""

    backend: str  # Vulkan, Metal or D3D12
    manifest: str = ""  # the one Vulkan driver to load, if another is faulty

    @property
    def variables(self) -> dict[str, str]:
        names = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") if self.manifest else ()
        return dict.fromkeys(names, self.manifest)


class Capacity(NamedTuple):
    """The adapter limits that Gingham uses. The defaults are WebGPU's."""

    bindings: int = 8  # storage buffers of one kernel
    binding_bytes: int = 128 << 20
    local_bytes: int = 16 << 10
    group_size: int = 256
    groups: int = 65_535  # in one dispatch


@dataclass(frozen=True)
class Facts:
    route: Route
    name: str
    driver_version: str
    twin: int  # how many adapters of the same name come before it on its route
    vendor_id: int
    product_id: int
    claims_gpu: bool
    is_integrated: bool  # it shares the host's memory
    memory: int
    capacity: Capacity
    wgpu_version: str
    measured_units: int = 0  # of a hardware GPU: WebGPU does not say
    has_subgroups: bool = False

    @property
    def address(self) -> Address:
        return self.name, self.driver_version, self.twin

    @property
    def identity(self) -> Identity:
        numbers = self.twin, self.vendor_id, self.product_id
        return Identity("webgpu", self.route.backend, self.name, *numbers)

    @property
    def revision(self) -> tuple[object, ...]:
        """The adapter and its driver's version: the key of all that is cached for it."""
        return self.name, self.driver, self.wgpu_version, self.capacity

    @property
    def driver(self) -> str:
        return f"{self.route.backend} {self.driver_version}".strip()

    @property
    def kind(self) -> Kind:
        return "gpu" if self.claims_gpu and not _SOFTWARE.search(self.name) else "software"

    def lowered(self, most: Capacity = Capacity()) -> Facts:  # noqa: B008
        return replace(self, capacity=Capacity(*map(min, self.capacity, most)))

    @property
    def _maker(self) -> int:
        named = next((id for name, id in _MAKERS.items() if self.name.startswith(name)), 0)
        return (self.vendor_id or named) if self.kind == "gpu" else 0

    @property
    def subgroups(self) -> list[Subgroups]:
        """Those that it may have, the best first. wgpu does not give their size."""
        return of_unknown_size(is_intel=self._maker == _INTEL) if self.has_subgroups else []

    @property
    def limits(self) -> Limits:
        is_gpu, capacity, maker = self.kind == "gpu", self.capacity, self._maker
        has_local_memory = is_gpu and maker != _ARM and not (maker == _INTEL and self.is_integrated)
        return Limits(
            units=self.measured_units or os.cpu_count() or 1,
            group_size=power_below(min(capacity.group_size, 256)),
            local_bytes=min(capacity.local_bytes, 32 << 10),
            most_arguments=RECORD_BYTES // 4 - 4,  # so at most 26 buffers, of Metal's 31 slots
            most_bindings=capacity.bindings,
            most_accumulators=32 if maker in (_INTEL, _ARM, _QUALCOMM) else 64,
            stages_tiles=has_local_memory,
            aliasing_stride=1024 if maker == _AMD else 0,
            has_half_casts=False,
            unit_work=Limits.unit_work if is_gpu else SOFTWARE_UNIT_WORK,
        )
