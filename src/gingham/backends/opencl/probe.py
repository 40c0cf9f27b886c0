"""Examines each OpenCL platform and device. `drivers.py` runs this module as a child process."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from gingham.backends.gpu import compute_units
from gingham.backends.gpu.discovery import Steps
from gingham.backends.opencl import pci, verdicts
from gingham.backends.opencl.facts import Address, Facts

_TRIAL = "__kernel void square(__global int *x) { int i = get_global_id(0); x[i] = i * i; }"
_ARITHMETIC = """
__kernel void arithmetic(__global float *out, int steps) {
  float4 a = (float4)(1, 2, 3, 4) * get_local_id(0), b = a + 1, c = a + 2, d = a + 3;
  for (int n = 0; n < steps; n++) {
    a = mad(a, .5f, 1); b = mad(b, .5f, 1); c = mad(c, .5f, 1); d = mad(d, .5f, 1);
  }
  if (dot(a + b, c + d) < 0) out[0] = 1;
}
"""
_OLD_POCL = "PoCL is older than this processor: update it, or use cpu."  # pocl/pocl#1049
_EMPTY = {
    "rusticl": "It shows no device. Set RUSTICL_ENABLE to your Mesa driver: radeonsi, iris, ...",
    "Clover": "It is Mesa's retired driver, and shows no device. Rusticl replaces it.",
}


def platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error:  # no driver is installed
        return []


def devices_of(platform: cl.Platform) -> Iterator[tuple[cl.Device, Address]]:
    """A platform's devices, each with an address that does not depend on the driver's order."""
    seen: Counter[str] = Counter()
    for device in sorted(platform.get_devices(), key=pci.bus):
        name = device.name.strip()
        yield device, (platform.name.strip(), platform.version.strip(), name, seen[name])
        seen[name] += 1


def build(context: cl.Context, source: str, options: list[str]) -> cl.Program:
    program = cl.Program(context, source)
    program.build(options, cache_dir=False)  # type: ignore[arg-type]  # not pyopencl's own cache
    return program


def _facts(device: cl.Device, address: Address) -> Facts:
    try:
        is_integrated = bool(device.host_unified_memory)
    except cl.Error:  # deprecated since OpenCL 2.0
        is_integrated = False
    rounding = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return Facts(
        *address,
        vendor=device.vendor.strip(),
        driver_version=device.driver_version.strip(),
        claims_gpu=bool(device.type & cl.device_type.GPU),
        is_integrated=is_integrated,
        memory=device.global_mem_size,
        largest_allocation=device.max_mem_alloc_size,
        compute_units=device.max_compute_units,
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        has_own_local_memory=device.local_mem_type == cl.device_local_mem_type.LOCAL,
        argument_bytes=device.max_parameter_size,
        has_float64="cl_khr_fp64" in device.extensions,
        has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
        has_half_arithmetic=_has_exact_halves(device),
        can_round_division=bool(device.single_fp_config & rounding),
        board_name=pci.board_name(device),
        vendor_id=pci.vendor_id(device),
        product_id=pci.product_id(device),
        bus=pci.bus(device),
        subgroup_extensions=" ".join(x for x in device.extensions.split() if "subgroup" in x),
        compute_capability=pci.compute_capability(device),
        least_subgroup=pci.least_subgroup(device),
    )


def _has_exact_halves(device: cl.Device) -> bool:
    """Whether float16 arithmetic is IEEE's. Without denormals, small gradients would vanish."""
    config = cl.device_fp_config
    wanted = config.DENORM | config.INF_NAN | config.ROUND_TO_NEAREST
    try:
        return "cl_khr_fp16" in device.extensions and device.half_fp_config & wanted == wanted
    except cl.Error:
        return False


def _objection(device: cl.Device) -> str | None:
    platform = device.platform.name
    if platform == "Clover":
        return "Clover is Mesa's retired driver. Install Rusticl, and set RUSTICL_ENABLE."
    if platform == "Apple" and device.type & cl.device_type.CPU:
        return "Apple's CPU driver cannot run work-groups. Use the cpu device."
    if re.match(r"OpenCL 1\.[01]\b", device.version):
        return f"It has {device.version.strip()}, and 1.2 is needed. Update it, or use cpu."
    if not device.available or not device.compiler_available:
        return "Its driver says that it is not available, or has no compiler."
    if bool(device.endian_little) != (sys.byteorder == "little"):
        return "Its byte order is not the host's."
    return None


def largest_group(kernel: cl.Kernel, device: cl.Device) -> int:
    size = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    return max(1, size)


def _try_a_kernel(context: cl.Context, commands: cl.CommandQueue) -> int | str:
    """Build and run a test kernel. Returns its largest work-group, or else the fault."""
    try:
        program = build(context, _TRIAL, [])
    except cl.Error as error:
        lines = [line.strip() for line in str(error).splitlines()]
        cause = next((line for line in lines[1:] if "error" in line.lower()), lines[0])
        return f"cannot build a kernel ({cause[:200]})"
    squares = np.zeros(4, np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, squares.nbytes)
    kernel = cl.Kernel(program, "square")
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(commands, kernel, squares.shape, (1,))
    cl.enqueue_copy(commands, squares, buffer)
    is_right = squares.tolist() == [0, 1, 4, 9]
    return largest_group(kernel, commands.device) if is_right else "gives wrong results"


def _arithmetic(commands: cl.CommandQueue, group_size: int) -> compute_units.Run:
    kernel = cl.Kernel(build(commands.context, _ARITHMETIC, ["-w"]), "arithmetic")
    size = min(compute_units.GROUP_SIZE, group_size, largest_group(kernel, commands.device))
    unused = cl.Buffer(commands.context, cl.mem_flags.READ_WRITE, 4)

    def run(groups: int, steps: int) -> None:
        kernel.set_args(unused, np.int32(steps))
        cl.enqueue_nd_range_kernel(commands, kernel, (groups * size,), (size,)).wait()

    return run


def _examine(device: cl.Device, address: Address, steps: Steps) -> dict[str, Any]:
    name = address[2]
    try:
        if problem := _objection(device):
            return {"name": name, "problem": problem}
        facts, context = _facts(device, address), cl.Context([device])
        commands = cl.CommandQueue(context)
        commands.finish()
        if not (size := verdicts.proven_group_size(facts)):
            steps.allow_compiling()
            if isinstance(outcome := _try_a_kernel(context, commands), str):
                advice = _OLD_POCL if "unknown target CPU" in outcome else "Update the driver."
                problem = f"Its driver, {facts.driver}, {outcome}. {advice}"
                return {"name": name, "problem": problem}
            verdicts.note_proof(facts, size := outcome)
        # Rusticl 22 allows no kernel the group that it claims for the device.
        facts = replace(facts, group_size=min(size, facts.group_size))
        if not facts.counts_its_units:
            steps.allow_compiling()
            card = facts.identity, facts.product_id, facts.twin
            units = compute_units.known(card, partial(_arithmetic, commands, facts.group_size))
            facts = replace(facts, measured_units=units)
        return {"facts": asdict(facts)}
    except cl.Error as error:
        problem = f"Its driver, {address[0]}, cannot open it: {error}. Reinstall the driver."
        return {"name": name, "problem": problem}


def _devices(platform: cl.Platform) -> list[tuple[cl.Device, Address, str]] | str:
    """A platform's devices, each with its driver's version; or else why it has none."""
    try:
        found = [(x, address, x.driver_version) for x, address in devices_of(platform)]
    except cl.Error as error:
        return f"It cannot list devices: {error}."
    return found or _EMPTY.get(platform.name.strip(), "This driver shows no device.")


def main(steps: Steps) -> None:
    named = [(x, x.name.strip(), x.version.strip()) for x in platforms()]
    for platform, name, version in named:
        if not steps.begin([name, version], name):
            continue
        if isinstance(devices := _devices(platform), str):
            steps.end([name, version], {"name": name, "problem": devices})
            continue
        for device, address, driver_version in devices:
            key = [*address, driver_version]
            if steps.begin(key, f"{address[2]} on {name}"):
                steps.end(key, _examine(device, address, steps))
    steps.exit()


if __name__ == "__main__":
    main(Steps())
