"""Examines the WebGPU adapters of one route. `adapters.py` runs this module as a child process."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import wgpu
from wgpu import BufferUsage as Usage

from gingham.backends.gpu import compute_units
from gingham.backends.gpu.discovery import Steps
from gingham.backends.gpu.waiting import Lost
from gingham.backends.webgpu import heaps, native
from gingham.backends.webgpu.facts import Address, Capacity, Facts, Route
from gingham.backends.webgpu.receipts import Submissions
from gingham.compiler.target import FEWEST_BUFFERS

_TRIAL = """
@group(0) @binding(0) var<storage, read_write> x: array<u32>;
@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) id: vec3u) { x[id.x] = id.x * id.x; }
"""
_ARITHMETIC = """
@group(0) @binding(0) var<storage, read_write> out: f32;
@group(0) @binding(1) var<uniform> steps: u32;
@compute @workgroup_size(SIZE)
fn main(@builtin(local_invocation_index) item: u32) {
  var a = vec4f(1, 2, 3, 4) * f32(item); var b = a + 1; var c = a + 2; var d = a + 3;
  let half = vec4f(.5); let one = vec4f(1);
  for (var n = 0u; n < steps; n++) {
    a = fma(a, half, one); b = fma(b, half, one); c = fma(c, half, one); d = fma(d, half, one);
  }
  if dot(a + b, c + d) < 0 { out = 1; }
}
"""


def _facts(route: Route, adapter: native.Adapter, address: Address) -> Facts:
    is_known = adapter.is_discrete and route.backend != "Metal"
    own = heaps.own_memory(adapter.vendor_id, adapter.product_id) if is_known else None
    return Facts(
        route,
        *address,
        vendor_id=adapter.vendor_id,
        product_id=adapter.product_id,
        claims_gpu=not adapter.is_software,
        is_integrated=not adapter.is_discrete,
        memory=own or psutil.virtual_memory().total,
        capacity=adapter.capacity(),
        wgpu_version=wgpu.__version__,
        has_subgroups=adapter.has_subgroups,
    )


def _computes(device: native.Device) -> bool:
    squares = np.zeros(4, np.uint32)
    pipeline, size = device.pipeline(_TRIAL, [True]), squares.nbytes
    result = device.buffer(size, Usage.STORAGE | Usage.COPY_SRC)
    unused = device.buffer(size, Usage.UNIFORM)
    readback = native.Readback(device, size)
    group = device.bind_group(pipeline, [(result, size), (unused, size)])
    dispatch = native.Dispatch(pipeline.handle, group, native.dynamic_offset(0), len(squares))
    device.submit([dispatch], [native.Copy(result, 0, readback.buffer, 0, size)])
    readback.request(size)
    readback.wait(math.inf)
    readback.take([(squares, 0)])
    return bool(squares.tolist() == [0, 1, 4, 9])


def _arithmetic(device: native.Device, capacity: Capacity) -> compute_units.Run:
    size = min(compute_units.GROUP_SIZE, capacity.group_size)
    pipeline = device.pipeline(_ARITHMETIC.replace("SIZE", str(size)), [True])
    unused, given = (
        device.buffer(4, Usage.STORAGE),
        device.buffer(4, Usage.UNIFORM | Usage.COPY_DST),
    )
    submissions = Submissions(device, math.inf)

    def run(groups: int, steps: int) -> None:
        device.write(given, 0, np.array([steps], np.uint32))
        group = device.bind_group(pipeline, [(unused, 4), (given, 4)])
        dispatch = native.Dispatch(pipeline.handle, group, native.dynamic_offset(0), groups)
        submissions.confirm(submissions.submit([dispatch], []))

    return run


def _measured(facts: Facts, device: native.Device) -> Facts:
    if facts.kind != "gpu":
        return facts
    card = facts.revision, facts.identity
    units = compute_units.known(card, partial(_arithmetic, device, facts.capacity))
    return replace(facts, measured_units=units)


def _examine(adapter: native.Adapter, facts: Facts) -> dict[str, Any]:
    try:
        if facts.capacity.bindings < FEWEST_BUFFERS:
            fault = f"allows a kernel only {facts.capacity.bindings} buffers"
        elif _computes(device := native.Device(adapter, facts.capacity)):
            return {"facts": asdict(_measured(facts, device))}
        else:
            fault = "gives wrong results"
    except (native.Error, Lost) as error:
        fault = f"cannot run a kernel ({' '.join(str(error).split())[:200]})"
    return {
        "name": facts.name,
        "problem": f"Its driver, {facts.driver}, {fault}. Update the driver.",
    }


def main(steps: Steps) -> None:
    route = Route(*steps.arguments)
    for adapter, address in list(native.adapters(route)):
        key, (name, driver, _) = [route.backend, *address], address
        if steps.begin(key, name, f"{route.backend} {driver}"):
            steps.allow_compiling()
            steps.end(key, _examine(adapter, _facts(route, adapter, address)))
    steps.exit()


if __name__ == "__main__":
    main(Steps())
