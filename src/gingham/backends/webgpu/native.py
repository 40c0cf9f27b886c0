"""webgpu.h, as the wgpu package loads it: adapters, an open device, and the objects made on it.

The package's classes are passed over. They add several Python calls to each dispatch, only log the
loss of a device, and cannot turn off the checks that wgpu adds to every loop and load of a shader.
"""

from __future__ import annotations

import os
import platform
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

from wgpu import BufferUsage as Usage
from wgpu import MapMode, ShaderStage
from wgpu.backends.wgpu_native import ffi, lib

from gingham.backends.gpu import forks, waiting
from gingham.backends.webgpu.facts import LARGEST_BINDING, Address, Capacity, Route

Handle: TypeAlias = Any

_BACKENDS = {"Vulkan": 1, "Metal": 4, "D3D12": 8}  # WGPUInstanceBackend
_LIMITS = {
    "bindings": "maxStorageBuffersPerShaderStage",
    "binding_bytes": "maxStorageBufferBindingSize",
    "local_bytes": "maxComputeWorkgroupStorageSize",
    "group_size": "maxComputeInvocationsPerWorkgroup",
    "groups": "maxComputeWorkgroupsPerDimension",
}
_OUTCOME = {"mode": lib.WGPUCallbackMode_AllowSpontaneous}
_NO_CHECKS = 0  # WGPUShaderRuntimeChecks
NULL = ffi.NULL


class Error(Exception):
    """The driver, or wgpu, has refused something."""


class OutOfMemory(Error):
    pass


class Lost(Error, waiting.Lost):
    """wgpu says that the device is lost."""


@dataclass(frozen=True, eq=False)
class Buffer:
    handle: Handle
    size: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Handle
    layout: Handle  # of its one bind group


def _owned(handle: Handle, *releases: Callable[[Handle], None]) -> Handle:
    """The handle, made to release its native object when Python frees it."""

    def release(handle: Handle, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and not forks.is_forked():
            for each in releases:
                each(handle)

    return ffi.gc(handle, release)


def _text(view: Any) -> str:
    raw: bytes = ffi.string(view.data, view.length) if view.data else b""
    return raw.decode(errors="replace").strip()


def _chained(kind: str, **fields: Any) -> Handle:
    chain = {"sType": getattr(lib, f"WGPUSType_{kind}")}
    return ffi.new(f"WGPU{kind} *", {"chain": chain} | fields)


def adapters(route: Route) -> Iterator[tuple[Adapter, Address]]:
    """Load a route's drivers, and yield each adapter with its address."""
    forks.note_started("WebGPU")
    # Mesa looks for a display, and complains on stderr if it cannot tell where to look.
    quiet = {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()}
    variables = quiet | route.variables
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        extras = _chained("InstanceExtras", backends=_BACKENDS[route.backend])
        descriptor = ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)])
        instance = lib.wgpuCreateInstance(descriptor)
        handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL))
        lib.wgpuInstanceEnumerateAdapters(instance, NULL, handles)
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
    seen: Counter[str] = Counter()
    for adapter in map(Adapter, handles):
        yield adapter, (adapter.name, adapter.driver, seen[adapter.name])
        seen[adapter.name] += 1


class Adapter:
    def __init__(self, handle: Handle) -> None:
        self.handle, info = handle, ffi.new("WGPUAdapterInfo *")
        lib.wgpuAdapterGetInfo(handle, info)
        self.name = _text(info.device)
        stated = f"{_text(info.vendor)} {_text(info.description)}".strip()
        self.driver = stated or platform.mac_ver()[0]  # Metal's drivers come with the system
        self.vendor_id, self.product_id = info.vendorID, info.deviceID
        self.is_software = info.adapterType == lib.WGPUAdapterType_CPU
        self.is_discrete = info.adapterType == lib.WGPUAdapterType_DiscreteGPU
        self.has_subgroups = bool(lib.wgpuAdapterHasFeature(handle, lib.WGPUNativeFeature_Subgroup))
        lib.wgpuAdapterInfoFreeMembers(info[0])

    def limits(self) -> Handle:
        limits = ffi.new("WGPULimits *")
        lib.wgpuAdapterGetLimits(self.handle, limits)
        return limits

    def capacity(self) -> Capacity:
        limits = self.limits()
        own = Capacity(**{field: getattr(limits, name) for field, name in _LIMITS.items()})
        return own._replace(
            binding_bytes=min(own.binding_bytes, limits.maxBufferSize, LARGEST_BINDING) & -256,
            group_size=min(own.group_size, limits.maxComputeWorkgroupSizeX),
        )


class Device:
    """An open wgpu device.

    Errors come by callback. Each method raises those that have come by the time that it ends.
    """

    def __init__(self, adapter: Adapter, capacity: Capacity) -> None:
        self._errors: list[BaseException] = []
        self._loss: str | None = None
        self._mappings: dict[Handle, Callable[[str], None]] = {}  # requested, by their tickets
        self.handle: Handle = None
        self._callbacks = {
            kind: ffi.callback(f"WGPU{kind}Callback", function, onerror=self._interrupted)
            for kind, function in [
                ("RequestDevice", self._opened),
                ("DeviceLost", self._lost),
                ("UncapturedError", self._failed),
                ("BufferMap", self._mapped),
            ]
        }
        limits = adapter.limits()  # a device gets only what is asked for
        for field, value in capacity._asdict().items():
            setattr(limits, _LIMITS[field], value)
        features = ffi.new("WGPUFeatureName[]", [lib.WGPUNativeFeature_Subgroup])
        descriptor = {
            "requiredFeatureCount": int(adapter.has_subgroups),
            "requiredFeatures": features,
            "requiredLimits": limits,
            "deviceLostCallbackInfo": self._calling("DeviceLost") | _OUTCOME,
            "uncapturedErrorCallbackInfo": self._calling("UncapturedError"),
        }
        lib.wgpuAdapterRequestDevice(
            adapter.handle,
            ffi.new("WGPUDeviceDescriptor *", descriptor),
            self._calling("RequestDevice") | _OUTCOME,
        )
        self.check()
        self._queue = lib.wgpuDeviceGetQueue(self.handle)

    def _calling(self, kind: str) -> dict[str, Any]:
        return {"callback": self._callbacks[kind]}

    def _opened(self, status: int, handle: Handle, message: Any, *_: object) -> None:
        self.handle = handle
        if status != lib.WGPURequestDeviceStatus_Success:
            self._errors.append(Error(_text(message)))

    def _lost(self, _device: Handle, _reason: int, message: Any, *_: object) -> None:
        self._loss = _text(message)

    def _failed(self, _device: Handle, kind: int, message: Any, *_: object) -> None:
        """The error callback. wgpu 29 reports lack of memory and a lost device as validation."""
        text = _text(message).removeprefix("Validation Error\n\nCaused by:").strip()
        cause = text.rpartition("\n")[2].strip().rstrip(".")
        if cause == "Parent device is lost":
            self._loss = self._loss or cause
        is_memory = kind == lib.WGPUErrorType_OutOfMemory or cause == "Not enough memory left"
        self._errors.append((OutOfMemory if is_memory else Error)(text))

    def _mapped(self, status: int, message: Any, ticket: Handle, _: object) -> None:
        is_mapped = status == lib.WGPUMapAsyncStatus_Success
        if answer := self._mappings.get(ticket):
            answer("" if is_mapped else _text(message) or "a result could not be read")
            del self._mappings[ticket]

    def _interrupted(self, _kind: object, error: BaseException, stack: TracebackType) -> None:
        """Keep a Ctrl-C that lands in a callback, since it cannot pass through the library."""
        self._errors.insert(0, error)
        if stack.tb_frame.f_code is Device._mapped.__code__:
            given = stack.tb_frame.f_locals
            self._mapped(given["status"], given["message"], given["ticket"], None)

    def check(self) -> None:
        if self._loss is not None:
            raise Lost(self._loss)
        if self._errors:
            first = self._errors[0]  # the others follow from it
            self._errors.clear()
            raise first

    def _create(
        self, kind: str, fields: Mapping[str, Any], *ends: Callable[[Handle], None]
    ) -> Handle:
        descriptor = ffi.new(f"WGPU{kind}Descriptor *", fields)
        handle = getattr(lib, f"wgpuDeviceCreate{kind}")(self.handle, descriptor)
        handle = _owned(handle, *ends, getattr(lib, f"wgpu{kind}Release"))
        self.check()
        return handle

    def buffer(self, size: int, usage: int) -> Buffer:
        """A new buffer. A storage buffer's memory is freed with it, even if it is still bound."""
        ends = [lib.wgpuBufferDestroy] if usage & Usage.STORAGE else []
        return Buffer(self._create("Buffer", {"size": size, "usage": usage}, *ends), size)

    def pipeline(self, source: str, writes: Sequence[bool]) -> Pipeline:
        """Compile WGSL that binds storage buffers, and then a uniform one at a dynamic offset."""
        code = ffi.new("char[]", source.encode())
        wgsl = _chained("ShaderSourceWGSL", code=[code, len(code) - 1])
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
        # Our loops end, and our accesses are in range: the tests check the schedules for both.
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self.handle, descriptor, _NO_CHECKS)
        module = _owned(module, lib.wgpuShaderModuleRelease)
        self.check()
        kinds = [lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage]
        buffers = [{"type": kinds[is_written]} for is_written in writes]
        buffers += [{"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": True}]
        stage = {"visibility": ShaderStage.COMPUTE}
        entries = [stage | {"binding": n, "buffer": x} for n, x in enumerate(buffers)]
        array = ffi.new("WGPUBindGroupLayoutEntry[]", entries)
        group = self._create("BindGroupLayout", {"entryCount": len(array), "entries": array})
        groups = ffi.new("WGPUBindGroupLayout[]", [group])
        fields = {"bindGroupLayoutCount": 1, "bindGroupLayouts": groups}
        entry = {"module": module, "entryPoint": [NULL, lib.WGPU_STRLEN]}
        fields = {"layout": self._create("PipelineLayout", fields), "compute": entry}
        return Pipeline(self._create("ComputePipeline", fields), group)

    def bind_group(self, pipeline: Pipeline, buffers: Sequence[tuple[Buffer, int]]) -> Handle:
        """A bind group of these buffers, each given with the number of bytes to bind."""
        entries = [
            {"binding": n, "buffer": x.handle, "size": size} for n, (x, size) in enumerate(buffers)
        ]
        array = ffi.new("WGPUBindGroupEntry[]", entries)
        fields = {"layout": pipeline.layout, "entryCount": len(array), "entries": array}
        return self._create("BindGroup", fields)

    def write(self, buffer: Buffer, offset: int, data: Any) -> None:
        """Write whole words to a buffer. They are copied now, and arrive with the next submit."""
        source = ffi.from_buffer(data)
        lib.wgpuQueueWriteBuffer(self._queue, buffer.handle, offset, source, len(source))
        self.check()

    def submit(self, dispatches: Sequence[Dispatch], copies: Sequence[Copy] = ()) -> None:
        """Submit the dispatches and then the copies, as one command buffer."""
        encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, NULL)
        try:
            if dispatches:
                _encode(encoder, dispatches)
            for source, start, target, *place in copies:
                lib.wgpuCommandEncoderCopyBufferToBuffer(
                    encoder, source.handle, start, target.handle, *place
                )
            commands = lib.wgpuCommandEncoderFinish(encoder, NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        try:
            self.check()  # wgpu ends the process if it is given commands that it has refused
            lib.wgpuQueueSubmit(self._queue, 1, [commands])
        finally:
            lib.wgpuCommandBufferRelease(commands)

    def map(self, buffer: Buffer, size: int, answer: Callable[[str], None]) -> None:
        """Map a buffer for reading. A later poll calls `answer` with "", or with the problem."""
        ticket = ffi.new("char *")
        self._mappings[ticket] = answer
        callback = self._calling("BufferMap") | _OUTCOME | {"userdata1": ticket}
        lib.wgpuBufferMapAsync(buffer.handle, MapMode.READ, 0, size, callback)
        self.check()

    def poll(self) -> None:
        """Run the callbacks of finished work, and free what it used. It never waits."""
        self.check()
        lib.wgpuDevicePoll(self.handle, False, NULL)
        self.check()


class Readback:
    """A buffer that results are copied to: `request` it, `wait`, and then `take` its contents.

    It cannot be used again until all three are done.
    """

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._size = device, 0
        self.buffer = device.buffer(size, Usage.MAP_READ | Usage.COPY_DST)
        self._problem: str | None = None  # None until the request is answered

    def request(self, size: int) -> None:
        """Ask for the buffer's first bytes, as they will be after the submissions so far."""
        self._size, self._problem = size, None
        self._device.map(self.buffer, size, self._answer)

    def _answer(self, problem: str) -> None:
        self._problem = problem

    def is_ready(self) -> bool:
        if self._problem is None:
            self._device.poll()
        if self._problem:
            raise Lost(self._problem)
        return self._problem is not None

    def wait(self, host_seconds: float) -> None:
        waiting.until_done(lambda: not self.is_ready(), host_seconds)

    def take(self, parts: Sequence[tuple[Any, int]]) -> None:
        """Fill each array from its offset."""
        self._device.check()
        handle = self.buffer.handle
        start = ffi.cast("char *", lib.wgpuBufferGetConstMappedRange(handle, 0, self._size))
        for array, offset in parts:
            ffi.memmove(array, start + offset, array.nbytes)
        lib.wgpuBufferUnmap(handle)


class Dispatch(NamedTuple):
    pipeline: Handle
    bind_group: Handle
    offset: Handle  # of its arguments, from `dynamic_offset`
    groups: int


class Copy(NamedTuple):
    source: Buffer
    source_offset: int
    target: Buffer
    target_offset: int
    size: int


def dynamic_offset(offset: int) -> Handle:
    return ffi.new("uint32_t *", offset)


def _encode(encoder: Handle, dispatches: Sequence[Dispatch]) -> None:
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    bind = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, NULL)
    try:
        for pipeline, bind_group, offset, groups in dispatches:
            set_pipeline(compute, pipeline)
            bind(compute, 0, bind_group, 1, offset)
            dispatch(compute, groups, 1, 1)
        lib.wgpuComputePassEncoderEnd(compute)
    finally:
        lib.wgpuComputePassEncoderRelease(compute)
