"""The `cpu` device: it compiles each distinct kernel once, and runs programs one at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from gingham import activity, settings
from gingham.backends.cpu import machine, native
from gingham.backends.cpu.arena import Arena
from gingham.backends.cpu.commands import NativeKernel
from gingham.backends.cpu.pool import ThreadPool
from gingham.backends.cpu.program import CpuProgram
from gingham.backends.device import Executable, HostDevice
from gingham.backends.prologue import Prologue
from gingham.compiler import pipeline
from gingham.compiler.kernel.ir import AnyKernel
from gingham.compiler.plan import memory
from gingham.compiler.plan.instances import Instance
from gingham.compiler.plan.steps import Plan
from gingham.compiler.render.llvm.printer import render
from gingham.compiler.schedule.cpu.target import CpuTarget
from gingham.graph.node import Graph
from gingham.graph.sizes import STATIC, Binding, has_sizes, typical
from gingham.support.locks import Lock

THREAD_CYCLES = 6_000  # the least work that repays handing it to one more thread
GRAIN_CYCLES = 20_000  # enough to hide the cost of taking a share


class _Compiled(NamedTuple):
    """A kernel's machine code, and what its schedule said of it."""

    code: native.MachineCode
    groups: int
    cycles: float  # of each, for the typical shape
    schedule: str
    arguments: tuple[int, ...] = ()
    work: int = 1  # the cycles of all groups grow in proportion to this


class CpuDevice(HostDevice):
    id = "cpu"

    def __init__(
        self, processor: machine.Machine | None = None, threads: int | None = None
    ) -> None:
        self.machine = processor or machine.host()
        self.threads = threads or settings.threads() or machine.usable_cores()
        self.target = CpuTarget.of(self.machine)
        self.arena, self.lock = Arena(), Lock()
        if hasattr(os, "register_at_fork"):  # a child has none of the threads
            os.register_at_fork(after_in_child=lambda: self.__dict__.pop("pool", None))

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{machine.brand()}, {threads}, {32 * self.machine.lanes}-bit vectors"

    @cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads, self.machine)

    def compile(self, graph: Graph, donations: Mapping[int, int]) -> Executable:
        def without_prologue() -> Executable:
            return self._reserved(self.load(pipeline.make_plan(graph, donations, self.target)))

        plan = pipeline.make_plan(graph, donations, replace(self.target, has_prologue=True))
        compiled = self._compiled(plan, lambda kernel: False)
        program = self._reserved(self._program(compiled, plan))
        return Prologue(plan, partial(self._program, compiled)).before(program, without_prologue)

    def compile_eager(self, graph: Graph) -> Executable:
        return self.load(pipeline.make_plan(graph, {}, self.target))

    def compile_sized(
        self, graph: Graph, donations: Mapping[int, int], *, is_eager: bool
    ) -> Callable[[Binding], Executable]:
        plan = pipeline.make_plan(graph, donations, replace(self.target, has_prologue=not is_eager))
        compiled = self._compiled(plan, has_sizes)
        hosts = memory.in_place(plan, memory.lifetimes(plan))
        prologue = Prologue(plan, partial(self._program, compiled))

        def bind(value: Binding) -> Executable:
            instance = Instance(plan, value)
            kernels = {x: self._threaded(code, value) for x, code in compiled.items()}
            own_hosts = {instance[guest]: instance[host] for guest, host in hosts.items()}
            program = CpuProgram(self, instance.plan, kernels, own_hosts)
            return prologue.before(program if is_eager else self._reserved(program))

        return bind

    def load(self, plan: Plan) -> CpuProgram:
        """The executable of a plan that was made for `self.target`."""
        return self._program(self._compiled(plan, lambda kernel: False), plan)

    def _program(self, compiled: Mapping[AnyKernel, _Compiled], plan: Plan) -> CpuProgram:
        kernels = {x.kernel for x in plan.launches}
        return CpuProgram(self, plan, {x: self._threaded(compiled[x]) for x in kernels})

    def _reserved(self, program: CpuProgram) -> CpuProgram:
        self.arena.reserve(program, program.arena_bytes)
        return program

    def _compiled(
        self, plan: Plan, is_sized: Callable[[AnyKernel], bool]
    ) -> dict[AnyKernel, _Compiled]:
        """A kernel with sizes is known by its text, since a size means nothing in another plan."""
        kernels = dict.fromkeys(x.kernel for part in (*plan.prologue, plan) for x in part.launches)
        sized = {x: self.target.schedule(x, self.threads) for x in kernels if is_sized(x)}
        keys: dict[AnyKernel, Hashable] = {x: (x, x.gemm and self.threads) for x in kernels}
        keys |= {x: pipeline.to_source(x, how.function, render) for x, how in sized.items()}

        def generate(x: AnyKernel) -> tuple[str, Any]:
            return (str(keys[x]), None) if x in sized else self.source(x)

        sources = {key: partial(generate, x) for x, key in keys.items()}
        codes = dict(zip(sources, native.load(sources, self.machine), strict=True))
        activity.count(compiles=1)
        compiled = {}
        for x, key in keys.items():
            if how := sized.get(x):
                arguments, work = (*how.function.arguments.values(),), _work(x)
                compiled[x] = _Compiled(codes[key], *how[1:], arguments, work)
            else:
                compiled[x] = _Compiled(codes[key], *codes[key].notes)
            if settings.debug() >= settings.Debug.SOURCE:
                settings.notify(f"kernel ({compiled[x].schedule}) {x}\n{generate(x)[0]}")
        return compiled

    def source(self, kernel: AnyKernel) -> tuple[str, tuple[int, float, str]]:
        """The kernel's LLVM text; and its work-groups, the cycles of each, and its schedule."""
        scheduled = self.target.schedule(kernel, self.threads)
        return pipeline.to_source(kernel, scheduled.function, render), scheduled[1:]

    def _threaded(self, kernel: _Compiled, value: Binding = STATIC) -> NativeKernel:
        """A compiled kernel, with its work-groups divided among as many threads as pay off."""
        groups, growth = value(kernel.groups), value(kernel.work) / max(1, typical(kernel.work))
        total = max(1.0, typical(kernel.groups) * kernel.cycles * growth)
        threads = max(1, min(self.threads, groups, int(total / THREAD_CYCLES)))
        share = math.ceil(groups / threads)
        grain = min(share, max(math.ceil(GRAIN_CYCLES * groups / total), share // 32))
        arguments = tuple(map(value, kernel.arguments))
        cycles = int(total / threads)
        return NativeKernel(kernel.code, groups, grain, threads, cycles, kernel.schedule, arguments)


def _work(kernel: AnyKernel) -> int:
    return sum(stage.points for stage in kernel.stages) or kernel.arithmetic
