"""What launches, arithmetic, memory and copies cost, at best and at worst.

None is fitted. Each is a round number from one of these, or has its reason beside it:

[perf]    docs/performance.md: `autoencoder`, `transformer`, `char_lstm` and `recommender`
[dlprim]  https://github.com/artyom-beilis/dlprimitives, docs/benchmarks: training AlexNet,
          ResNet-18 and VGG-16 on a GTX 1080, as direct arithmetic over the card's peak
[fluid]   https://github.com/ProjectPhysX/FluidX3D: the share of bandwidth that OpenCL reaches
[launch]  https://github.com/asemptote/torch-vulkan: 5.6 us for a queued launch and 486 us for a
          wait, on a UHD 620; https://arxiv.org/abs/2604.02344: 24 to 71 us for one in WebGPU
[copy]    https://forums.developer.nvidia.com/t/how-to-optimize-data-transfers-in-cuda-c-c/148400:
          11 GB/s from pinned memory over a link of 16
"""

from __future__ import annotations

import math
from typing import NamedTuple

GIB = 2**30


class Range(NamedTuple):
    """The least and the greatest that an uncertain quantity is thought to be."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        """The geometric mean of the ends, since the uncertainty is a factor."""
        return math.sqrt(self.low * self.high)

    def times(self, factor: float) -> Range:
        return Range(self.low * factor, self.high * factor)


class StackRates(NamedTuple):
    """The overheads and efficiencies of one stack on one kind of hardware.

    A launch is one of Gingham's fused kernels.
    """

    step: Range  # seconds of Python
    launch: Range  # seconds
    arithmetic: Range  # of the peak
    bandwidth: Range  # of the peak
    memory: Range  # as a multiple of what Gingham's plan holds


GINGHAM_ON_CPU = StackRates(
    step=Range(50e-6, 500e-6),  # [perf]: a whole small step takes 320 us; older cores are slower
    launch=Range(0.2e-6, 3e-6),  # a native call, and at worst a barrier between the cores
    arithmetic=Range(0.45, 1.0),  # [perf]: 72% to 121% of a peak that may be a third too low
    bandwidth=Range(0.4, 2.0),  # a few cores cannot fill the bus, but much stays in the cache
    memory=Range(1.0, 1.5),  # packed operands and Winograd's planes come on top
)
GINGHAM_ON_GPU = StackRates(
    step=GINGHAM_ON_CPU.step,
    launch=Range(6e-6, 70e-6),  # [launch]
    # No GPU has run Gingham. [dlprim]: from PlaidML's 8% to 16%, to DLPrimitives' 24% to 44%.
    arithmetic=Range(0.1, 0.5),
    bandwidth=Range(0.4, 0.85),  # [fluid]
    memory=Range(1.0, 1.25),  # the pool rounds sizes up
)

# At best another framework fuses as Gingham does. At worst a fused kernel is three of its ops,
# each with a launch, a pass over memory and a result of its own.
VENDOR_ON_CPU = StackRates(
    step=Range(0.4e-3, 3e-3),  # [perf]: a whole small step takes 0.8 ms in JAX, 3.5 in TensorFlow
    launch=Range(1e-6, 15e-6),  # a call in XLA's runtime; three ops of an interpreter at 5 us
    arithmetic=Range(0.2, 0.7),  # [perf]: 23% to 60%, in steps that are not all arithmetic
    bandwidth=Range(0.15, 2.0),
    memory=Range(1.0, 3.0),
)
VENDOR_ON_GPU = StackRates(
    step=VENDOR_ON_CPU.step,
    launch=Range(6e-6, 60e-6),  # [launch]; three ops at 20 us, with a framework's dispatch
    arithmetic=Range(0.4, 0.9),  # [dlprim]: 37% to 88% with cuDNN
    bandwidth=Range(0.25, 0.85),  # [fluid]
    memory=Range(1.0, 3.0),
)

TENSOR_CORES = 0.5  # of their peak, at best; vendors' libraries use them for float32 unasked
MATRIX_UNIT = 0.35  # of its peak, at best, under Gingham: half of a library's 70%. It is unmeasured
LINK = Range(0.25, 0.7)  # of its peak. [copy]; pageable memory is first copied on the host
WAIT = Range(20e-6, 500e-6)  # seconds to drain the queue and read a result. [launch]
RESERVED = Range(0.1 * GIB, 1.0 * GIB)  # of a card: the driver, and at worst a desktop too
LARGEST_ALLOCATION = 0.25  # of a card's memory: all that OpenCL 1.2 guarantees in one piece
