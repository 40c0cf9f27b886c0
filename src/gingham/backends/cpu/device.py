"""The `cpu` device: it compiles each distinct kernel once, and runs programs one at a time."""

from __future__ import annotations

import ctypes
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from gingham import activity, settings
from gingham.backends import interrupts
from gingham.backends.cpu import commands, machine, native, streams, tiles
from gingham.backends.cpu.commands import Commands, NativeKernel
from gingham.backends.cpu.nest import Source
from gingham.backends.cpu.pool import Pool
from gingham.backends.cpu.refine import refine
from gingham.backends.device import Executable, HostDevice, HostStorage, Storage
from gingham.compiler.kernel import Kernel
from gingham.compiler.pipeline import make_plan
from gingham.compiler.plan import Buffer, HostStep, Launch, Plan, Target
from gingham.graph.dtypes import UINT8, Array
from gingham.graph.node import Graph, Type
from gingham.locks import Lock

MOST_BUFFERS = 24  # each needs a pointer in the inner loop
HUGE_BYTES = 1 << 25  # a tensor that is past the last-level cache
SHARED_CYCLES = 12_000  # less work than this is done sooner by one thread than handed out
GRAIN_CYCLES = 20_000  # enough to hide the cost of taking a share


class CpuDevice(HostDevice):
    id = "cpu"

    def __init__(
        self, processor: machine.Machine | None = None, threads: int | None = None
    ) -> None:
        self.machine = processor or machine.host()
        self.threads = threads or settings.threads() or machine.usable_cores()
        self.target = Target(MOST_BUFFERS, partial(refine, machine=self.machine), HUGE_BYTES)
        self.compiled = lru_cache(8192)(self._compile_kernel)
        self._arena = HostStorage.empty(Type((0,), UINT8))
        self.lock = Lock()
        if hasattr(os, "register_at_fork"):  # a child has none of the threads
            os.register_at_fork(after_in_child=lambda: self.__dict__.pop("pool", None))

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{machine.brand()}, {threads}, {32 * self.machine.lanes}-bit vectors"

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.threads, self.machine)

    def compile(self, graph: Graph, donations: Mapping[int, int]) -> Executable:
        activity.count(compiles=1)
        return _Program(self, make_plan(graph, donations, self.target))

    def source(self, kernel: Kernel) -> Source:
        if kernel.product:
            return tiles.generate(kernel, self.machine, self.threads)
        return streams.generate(kernel, self.machine)

    def _compile_kernel(self, kernel: Kernel) -> NativeKernel:
        def write() -> tuple[str, Any]:
            text, *notes = self.source(kernel)
            return text, notes

        key = kernel, self.threads if kernel.product else None
        address, (items, cycles, schedule) = native.load(key, write, self.machine)
        if settings.debug() >= settings.Debug.SOURCE:
            settings.notify(f"kernel ({schedule}) {kernel}\n{self.source(kernel).text}")
        grain = items
        if self.threads > 1 and items * cycles > SHARED_CYCLES:
            share = math.ceil(items / self.threads)
            grain = min(share, max(math.ceil(GRAIN_CYCLES / cycles), share // 32))
        return NativeKernel(address, items, grain, schedule)

    @property
    def arena_bytes(self) -> int:
        return self._arena.array.size

    def arena(self, size: int) -> int:
        """The address of memory for temporaries, which all programs share."""
        if size > self.arena_bytes:
            if size > (available := _free_memory() + self.arena_bytes):
                raise MemoryError(
                    f"This program needs {size:,} bytes of working memory on cpu, and "
                    f"{available:,} are available. Nothing was changed. Use a smaller batch."
                )
            self._arena = HostStorage.empty(Type((size,), UINT8))
        return self._arena.address


def _free_memory() -> int:
    import psutil

    swap = 0
    with suppress(RuntimeError):  # on Windows, performance counters may be switched off
        swap = psutil.swap_memory().free
    return psutil.virtual_memory().available + swap


class _Program:
    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self._device, self._plan = device, plan
        self._is_logged = settings.debug() >= settings.Debug.KERNELS
        self._commands = Commands(plan, device.compiled, stops_at_launches=False)
        self._table = (ctypes.c_int64 * self._commands.table_size)()
        self._constants = []
        for entry, buffer in self._commands.constants.items():
            self._constants.append(HostStorage(np.frombuffer(buffer.data or b"", UINT8)).copy())
            self._table[entry] = self._constants[-1].address
        position = {x: n for n, x in enumerate(dict.fromkeys((*plan.inputs, *plan.outputs)))}
        self._new = [y.type for y in list(position)[len(plan.inputs) :]]
        self._updates_in_place = not {*plan.inputs}.isdisjoint(plan.outputs)
        self._results = [position[y] for y in plan.outputs]

    @cached_property
    def _timed_commands(self) -> Commands:
        """They use the same table."""
        return Commands(self._plan, self._device.compiled, stops_at_launches=True)

    def __call__(self, arguments: Sequence[Storage]) -> Sequence[Storage]:
        device, table = self._device, self._table
        is_timed = self._is_logged or activity.is_timing()
        program = self._timed_commands if is_timed else self._commands
        storages: list[HostStorage] = [*arguments, *map(HostStorage.empty, self._new)]  # type: ignore[list-item]
        with device.lock:
            arena = device.arena(self._commands.arena_bytes)
            start: list[Any] = [0, arena, *[x.address for x in storages]]
            table[commands.LAUNCH_COUNT : commands.LAUNCH_COUNT + len(start)] = start
            try:
                if self._updates_in_place and program.returns_to_python:
                    with interrupts.deferred():
                        self._run(program)
                else:
                    self._run(program)
            finally:
                activity.count_launches(device.id, table[commands.LAUNCH_COUNT])
        return [storages[n] for n in self._results]

    def _run(self, program: Commands) -> None:
        table = ctypes.addressof(self._table)
        position = -1
        while position != program.end:
            started = time.perf_counter()
            position = self._device.pool.run(program.address, table, position + 1)
            match program.stops.get(position):
                case HostStep() as step:
                    self._call_host(step)
                case Launch(kernel, _, origin):
                    self._report(kernel, origin, time.perf_counter() - started)

    def _report(self, kernel: Kernel, origin: str, seconds: float) -> None:
        activity.report_launch(seconds, kernel.arithmetic, origin)
        if self._is_logged:
            schedule = self._device.compiled(kernel).schedule
            box = f"{kernel.parallel}{f' over {kernel.serial}' if kernel.serial else ''}"
            settings.notify(f"cpu {1e6 * seconds:9.1f} us  {box}  [{schedule}]  {origin}")

    def _call_host(self, step: HostStep) -> None:
        inputs = map(self._view, step.inputs, step.input_types)
        for buffer, result in zip(step.outputs, step.op.evaluate(*inputs), strict=True):
            self._view(buffer, Type(result.shape, result.dtype))[...] = result

    def _view(self, buffer: Buffer, contents: Type) -> Array:
        entry, start = self._commands.locate(buffer)
        memory = (ctypes.c_char * contents.nbytes).from_address(self._table[entry] + start)
        return np.ndarray(contents.shape, contents.dtype, memory)  # type: ignore[arg-type]
