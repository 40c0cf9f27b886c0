"""Shaders -> pipelines. The drivers keep their own machine code on disk."""

from __future__ import annotations

from collections.abc import Sequence

from gingham import activity
from gingham.backends.gpu.build import Builder, Built, Request, Shader, name_of
from gingham.backends.webgpu import native
from gingham.backends.webgpu.call import WebGPUCall
from gingham.backends.webgpu.queue import WebGPUQueue
from gingham.compiler.loops.ir import Function
from gingham.compiler.plan.steps import Launch
from gingham.compiler.render.wgsl.printer import render
from gingham.graph.dtypes import FLOAT64, DType


class WebGPUBuilder(Builder):
    suffix = ".wgsl"
    _queue: WebGPUQueue

    def _has(self, dtype: DType) -> bool:
        return dtype != FLOAT64

    def _render(self, function: Function) -> str:
        return render(function)

    def _build(self, requests: Sequence[Request]) -> list[Built]:
        shaders, known = [self._shader(x, self._limits) for x in requests], self._programs
        names, built = [*map(name_of, shaders)], []
        activity.count(compiles=any(name not in known for name in names))
        for name, shader, request in zip(names, shaders, requests, strict=True):
            if not (pipeline := known.get(name)):
                pipeline = known[name] = self._compile(shader, request)
            built.append(Built(shader, pipeline))
        return built

    def _compile(self, shader: Shader, request: Request) -> native.Pipeline:
        self._show(shader, request)
        writes = [n in request.kernel.written for n in range(len(request.kernel.buffers))]
        try:
            return self._queue.device.pipeline(shader.source, writes)
        except native.Lost:
            raise
        except native.Error as error:
            raise self._failure(shader, request, error) from None

    def calls(self, launch: Launch, built: Built) -> list[WebGPUCall]:
        """The dispatches of one launch. One of too many groups is split, never folded into 2-D."""
        most, offsets = self._queue.facts.capacity.groups, [x.offset for x in launch.slots]
        parts = [
            (range(first, min(first + most, groups)), start)
            for start, groups in built.shader.dispatches
            for first in range(0, groups, most)
        ]
        shared = self._queue.device, self._queue.arguments, built.program
        return [WebGPUCall(*shared, *part, offsets, built.shader.sizes) for part in parts]
