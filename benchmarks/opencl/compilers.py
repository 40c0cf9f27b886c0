"""Real cards, and what their makers' compilers make of a plan's kernels. Nothing is run.

It needs clang-19 and libclc-19 (`LIBCLC` names that folder, if it is not /usr/lib/clc), and on the
path NVIDIA's ptxas (PyPI's nvidia-cuda-nvcc-cu12) and Intel's ocloc (Debian's intel-opencl-icd).
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from gingham.backends.gpu.build import Shader, name_of
from gingham.backends.opencl.build import source_of
from gingham.compiler.loops import subgroups
from gingham.compiler.loops.subgroups import Subgroups
from gingham.compiler.pipeline import make_plan
from gingham.compiler.render.opencl import render
from gingham.compiler.schedule.gpu import dispatch
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.gpu.target import GpuTarget

AMD = {"aliasing_stride": 1024, "subgroups": Subgroups(32, "amdgcn")}
NVIDIA = {"subgroups": Subgroups(32, "ptx", has_dp4a=True)}
INTEL = {"most_accumulators": 32, "subgroups": Subgroups(16, "intel")}
CARDS = {
    "gfx803": Limits(36, **AMD),  # Radeon RX 580
    "gfx1100": Limits(96, **AMD, matrix_unit=subgroups.RDNA3),  # Radeon RX 7900 XTX
    "gfx1201": Limits(64, **AMD, matrix_unit=subgroups.RDNA4),  # Radeon RX 9070 XT
    "sm_75": Limits(40, **NVIDIA, matrix_unit=subgroups.TURING),  # GeForce RTX 2070 Super
    "sm_89": Limits(128, **NVIDIA, matrix_unit=subgroups.AMPERE),  # GeForce RTX 4090
    "dg2": Limits(64, **INTEL, matrix_unit=subgroups.XMX8),  # Arc A770
    "pvc": Limits(56, **INTEL, matrix_unit=subgroups.XMX16),  # Data Center GPU Max 1100
}


class Compiled(NamedTuple):
    schedule: object
    registers: int  # for each thread; Intel's are for a subgroup
    spilled: int  # bytes
    multiplies: int  # instructions of the matrix unit
    dots: int  # packed dot products
    exchanges: int  # instructions; Intel's are plain moves, and are not counted


def compiled(card, *programs):
    """Each distinct kernel of the programs, which are graphs with their donations."""
    limits, shaders = CARDS[card], {}
    for graph, donations in programs:
        for launch in make_plan(graph, donations, GpuTarget.of(limits)).launches:
            schedule = dispatch.choose(launch.kernel, limits)
            function, dispatches = dispatch.write(launch.kernel, schedule, limits)
            shader = Shader(render(function), schedule, (), dispatches)
            shaders[name_of(shader)] = shader
    compiler = {"gf": _amd, "sm": _nvidia}.get(card[:2], _intel)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernels.cl")).write_text("".join(map(source_of, shaders.values())))
        found = {name: [*map(int, figures)] for name, *figures in compiler(source, card)}
    return [Compiled(shader.schedule, *found[name]) for name, shader in shaders.items()]


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout + done.stderr


def _clang(source, library, *target):
    library = Path(os.environ.get("LIBCLC", "/usr/lib/clc"), library)
    linking = "-Xclang", "-mlink-builtin-bitcode", "-Xclang", library
    return _run("clang-19", "-cl-std=CL1.2", "-O3", "-S", "-w", *target, *linking, source, "-o-")


def _amd(source, card):
    target = "-target", "amdgcn-amd-amdhsa", "-nogpulib", f"-mcpu={card}"
    pattern = r"(?s)\n(k\w{20}):(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+)"
    for name, text, *usage in re.findall(pattern, _clang(source, "amdgcn--amdhsa.bc", *target)):
        yield name, *usage, text.count("v_wmma_"), text.count("v_dot4"), text.count("ds_swizzle")


def _nvidia(source, card):
    target = "-target", "nvptx64-nvidia-nvcl", f"-march={card}", "-Xclang", "-target-feature"
    text = _clang(source, "nvptx64--nvidiacl.bc", *target, "-Xclang", "+ptx78")
    (ptx := source.with_suffix(".ptx")).write_text(text)
    log = _run("ptxas", "-v", f"-arch={card}", ptx, "-o", source.with_suffix(".cubin"))
    bodies = {x[:21]: x for x in text.split(".entry ")[1:]}
    pattern = r"(?s)properties for (k\w{20}).*?(\d+) bytes stack frame.*?Used (\d+) registers"
    for name, stack, registers in re.findall(pattern, log):
        yield name, registers, stack, *map(bodies[name].count, ["mma.sync", "dp4a.", "shfl.sync"])


def _intel(source, card):
    folder = source.with_name("dump")
    dumping = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    command = "ocloc", "compile", "-file", source, "-device", card, "-options", "-cl-std=CL1.2 -w"
    _run(*command, cwd=source.parent, env=os.environ | dumping)
    for text in (x.read_text() for x in sorted(folder.glob("*.asm"))):
        spilled = re.search(r"spill size (\d+)", text)
        name, registers = re.search(r"kernel (k\w{20})", text)[1], re.search(r"numGRF=(\d+)", text)
        yield (
            name,
            registers[1],
            spilled[1] if spilled else 0,
            text.count("dpas."),
            text.count("dp4a "),
            0,
        )
