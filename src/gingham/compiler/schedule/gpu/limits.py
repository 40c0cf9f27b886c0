"""A GPU as the numbers that schedules depend on."""

from dataclasses import dataclass

from gingham.compiler.kernel.ir import Apply, Kernel
from gingham.compiler.loops.subgroups import MatrixUnit, Subgroups

# Terms that one kernel may reduce or scatter. Even a group of one thread then stays well under the
# 65,535 iterations after which llvmpipe silently leaves a loop.
LONGEST_LOOP = 1 << 14
SOFTWARE_UNIT_WORK = 1 << 32  # it has no watchdog: its work is cut only so that Ctrl-C gets a turn
FMOD_STEPS = 280  # it is exact by long division, which some drivers do a bit at a time


@dataclass(frozen=True)
class Limits:
    units: int  # cores that each run whole work-groups
    group_size: int = 256  # a power of two; many GPUs allow no more, and few gain from more
    local_bytes: int = 32 << 10
    most_arguments: int = 128
    most_bindings: int = 64  # of those, buffers
    most_accumulators: int = 64  # for one thread, with room left for operands and addresses
    stages_tiles: bool = True  # false where local memory is no faster than the cache
    aliasing_stride: int = 0  # floats; rows a multiple of this apart are on one memory channel
    has_half_casts: bool = True  # of float16 and bfloat16, that round to nearest and overflow
    has_half_arithmetic: bool = False  # with denormals, and rounding to nearest
    unit_work: int = 1 << 28  # a slow unit does 2**30 operations a second; Windows allows it two
    one_group_work: int = 1 << 16  # operations that one group does in the time of a launch
    winograd_saving: int = 100  # multiplications that cost as much as a float stored and loaded
    subgroups: Subgroups | None = None
    matrix_unit: MatrixUnit | None = None

    @property
    def most_buffers(self) -> int:
        """Each comes with an offset, and a few arguments are left for extents."""
        return min(self.most_bindings, (self.most_arguments - 8) // 2)

    @property
    def busy_threads(self) -> int:
        """Enough threads to hide the wait for memory."""
        return self.units * 1024

    @property
    def launch_work(self) -> int:
        """Operations in one launch, or in several that are submitted together."""
        return self.units * self.unit_work


def longest_loop(kernel: Kernel) -> int:
    """The most terms for one thread. Loops inside operations count, unless they follow a GEMM."""
    fmods = sum(isinstance(x, Apply) and x.op == "fmod" for x in kernel.code)
    return LONGEST_LOOP if kernel.gemm else max(LONGEST_LOOP // (1 + FMOD_STEPS * fmods), 2)
