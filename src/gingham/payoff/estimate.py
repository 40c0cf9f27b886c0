"""The roofline model: a step's time, what limits it and whether it fits, from its counts.

Each launch takes as long as its arithmetic or its memory traffic, whichever is longer. At best a
GPU works while the host queues launches, and at worst the two take turns.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from gingham.payoff import rates
from gingham.payoff.counting import OperationCounts
from gingham.payoff.hardware import Card, PayoffError, Processor
from gingham.payoff.rates import Range, StackRates

Limit = Literal["launches", "memory", "arithmetic", "transfer"]
Fit = Literal["yes", "perhaps", "no"]
Verdict = Literal["GPU wins", "within a factor of two", "CPU wins"]


class Roofline(NamedTuple):
    """A device's roofline and overheads, as the seconds that one of each thing takes."""

    step: float
    launch: float
    operation: float
    operation64: float
    byte: float
    copied_byte: float = 0.0
    wait: float = 0.0
    operation16: float | None = None  # in a GEMM of 16-bit floats, if that is quicker


class Estimate(NamedTuple):
    """The estimated time and memory of one step on one card or processor."""

    seconds: Range
    limit: Limit
    memory: Range  # bytes
    fits: Fit | None  # None for a processor, whose memory is the buyer's choice


def costs(counts: OperationCounts, roofline: Roofline) -> dict[Limit, float]:
    """A step's seconds, by what limits them. Python's share counts with the launches."""
    spent: dict[Limit, float] = {
        "launches": roofline.step
        + counts.launches * roofline.launch
        + counts.waits * roofline.wait,
        "memory": 0.0,
        "arithmetic": 0.0,
        "transfer": counts.copied_bytes * roofline.copied_byte,
    }
    for times, operations, size, is_float64, is_16_bit_gemm in counts.kernels:
        each = roofline.operation64 if is_float64 else roofline.operation
        computing = operations * ((is_16_bit_gemm and roofline.operation16) or each)
        moving = size * roofline.byte
        spent["arithmetic" if computing > moving else "memory"] += times * max(computing, moving)
    return spent


def estimate(counts: OperationCounts, hardware: Card | Processor, *, is_vendor: bool) -> Estimate:
    """Estimate a step on this hardware, under Gingham or under the vendor's stack."""
    is_card = isinstance(hardware, Card)
    if is_vendor:
        stack_rates = rates.VENDOR_ON_GPU if is_card else rates.VENDOR_ON_CPU
    else:
        stack_rates = rates.GINGHAM_ON_GPU if is_card else rates.GINGHAM_ON_CPU
    if not hardware.gflops64 and any(x.is_float64 for x in counts.kernels):
        raise PayoffError("the model uses float64, which this GPU lacks")

    best, worst = (costs(counts, x) for x in _rooflines(hardware, stack_rates))
    hidden = min(best["launches"], best["memory"] + best["arithmetic"]) if is_card else 0
    seconds = Range(sum(best.values()) - hidden, sum(worst.values()))
    limit = max(best, key=lambda x: Range(best[x], worst[x]).middle)
    memory = stack_rates.memory.times(counts.memory)
    if not isinstance(hardware, Card):
        return Estimate(seconds, limit, memory, None)
    largest = 0 if is_vendor else counts.largest_tensor
    return Estimate(seconds, limit, memory, _fit(memory, largest, hardware.memory * rates.GIB))


def _rooflines(hardware: Card | Processor, stack_rates: StackRates) -> tuple[Roofline, Roofline]:
    """The best-case and the worst-case roofline of one stack on this hardware."""
    gflops = stack_rates.arithmetic.times(hardware.gflops)
    gflops64 = stack_rates.arithmetic.times(hardware.gflops64 or hardware.gflops)
    bandwidth = stack_rates.bandwidth.times(hardware.bandwidth)
    link, wait = Range(float("inf"), float("inf")), Range(0, 0)
    on_matrix_unit = 0.0  # GFLOP/s, at best
    if isinstance(hardware, Card):
        link, wait = rates.LINK.times(hardware.link or hardware.bandwidth), rates.WAIT
        if stack_rates is rates.VENDOR_ON_GPU:
            gflops = Range(gflops.low, max(gflops.high, rates.TENSOR_CORES * hardware.tf32))
            on_matrix_unit = rates.TENSOR_CORES * hardware.matrix * hardware.gflops
        elif hardware.unit:  # at worst it fails its trial
            on_matrix_unit = rates.MATRIX_UNIT * hardware.matrix * hardware.gflops
    each = [Range(1e-9 / x.high, 1e-9 / x.low) for x in (gflops, gflops64, bandwidth, link)]
    ranges = stack_rates.step, stack_rates.launch, *each, wait
    best = Roofline(*[x.low for x in ranges])
    return best._replace(operation16=1e-9 / max(on_matrix_unit, gflops.high)), Roofline(
        *[x.high for x in ranges]
    )


def _fit(needed: Range, largest_tensor: int, memory: float) -> Fit:
    """Whether a step that needs this many bytes fits a card with `memory` bytes."""
    if needed.low + rates.RESERVED.low > memory:
        return "no"
    is_tight = needed.high + rates.RESERVED.high > memory
    return "perhaps" if is_tight or largest_tensor > rates.LARGEST_ALLOCATION * memory else "yes"


def verdict(cpu: Range, gpu: Range) -> Verdict:
    """Which of a CPU and a GPU is clearly faster, by the middle of each range of seconds."""
    speed_up = cpu.middle / gpu.middle
    return (
        "GPU wins" if speed_up > 2 else "CPU wins" if speed_up < 0.5 else "within a factor of two"
    )
