"""From a question to its series: each device here is measured, and the rest are estimated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from gingham import settings, verify
from gingham.backends.device import Device
from gingham.bench import subjects
from gingham.compiler.loops.subgroups import MATRIX_UNITS
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.payoff import counting, estimate, measure
from gingham.payoff.hardware import SYSTEMS, Card, PayoffError, Processor
from gingham.payoff.results import GINGHAM, Point, Question, Series, Study
from gingham.runtime import choice

OTHER_BACKENDS = "other backends"  # on a CPU: TensorFlow, JAX or PyTorch, which every system has


class StepCounter:
    """The operation counts of a model's step at any batch size, each computed once."""

    def __init__(self, subject: subjects.Subject, trains: bool) -> None:
        self._model, self._trains = subject.model, trains
        sample = subject.batch(subject.fixed_batch_size or 1, train=trains)
        self._sample = (sample.x, sample.y, None) if trains else (sample.x,)
        self._traced, self.counts = cache(self._trace), cache(self._count)

    def _count(self, size: int, gpu: Limits | None) -> counting.OperationCounts:
        try:
            return counting.count(self._traced(size), gpu)
        except (MemoryError, RuntimeError, TypeError, ValueError) as error:
            raise PayoffError(f"the step cannot be planned: {verify.summary(error)}") from error

    def _trace(self, size: int) -> counting.TracedStep:
        def train(data: object) -> None:
            self._model.make_train_function()(data)  # its logs are a few numbers

        with choice.device("cpu"):  # where the optimizer's variables are made
            step = train if self._trains else self._model.make_predict_function()
            return counting.trace(step, self._sample, size)


def run(question: Question) -> Study:
    """Answer a question: measure the devices that are here, and estimate the hardware named."""
    devices = _devices(question.devices)
    subject = subjects.find(question.model, question.input_shapes)
    trains = _is_for_training(subject, question) if question.trains is None else question.trains
    counter = StepCounter(subject, trains)
    sizes = _sizes(question, subject)
    series = [_measured(device, question, trains, sizes, counter) for device in devices]
    for hardware in question.hardware:
        settings.notify(f"estimating {hardware.name}")
        stacks = filter(None, (GINGHAM, vendor_stack(hardware, question.system)))
        series += [estimated(hardware, stack, sizes, counter) for stack in stacks]

    counts = None
    with suppress(PayoffError):
        step = counter.counts(sizes[0], None)
        counts = {x: getattr(step, x) for x in ("launches", "operations", "bytes", "memory")}
    notes = [*subject.notes, *_caveats(question)]
    if question.hardware and any("float16" in str(x.compute_dtype) for x in subject.model.layers):
        notes.append(
            "16-bit products are priced on any matrix unit at best, and as float32 at worst."
        )
    return Study(question, trains, sizes[0], series, counts, notes)


def _devices(ids: Sequence[str] | None) -> list[Device]:
    if ids is None:
        return [x for x in choice.devices() if x is not choice.REFERENCE]
    devices = list(dict.fromkeys(map(choice.find, ids)))
    if choice.REFERENCE in devices:
        raise PayoffError("reference is for checking results, and its speed says nothing.")
    return devices


def _is_for_training(subject: subjects.Subject, question: Question) -> bool:
    from gingham.bench import networks  # it imports Keras, whose backend is only now chosen

    is_usually_trained = subject.is_file or subject.name in networks.SMALL
    return bool(question.epochs or (is_usually_trained and getattr(subject.model, "loss", None)))


def _sizes(question: Question, subject: subjects.Subject) -> list[int]:
    """The batch sizes to try: the one in question, then the others in ascending order."""
    if fixed := subject.fixed_batch_size:
        if question.batch_size not in (None, fixed):
            raise PayoffError(f"{subject.name} takes only batches of {fixed}.")
        return [fixed]
    wanted = question.batch_size or subject.batch_size
    wanted = min(wanted, question.examples or wanted)
    return [wanted, *sorted({*question.batch_sizes} - {wanted})]


def _measured(
    device: Device, question: Question, trains: bool, sizes: Sequence[int], counter: StepCounter
) -> Series:
    found = measure.on(device, question, trains, sizes)
    series = Series(device.name, device.kind, device=device.id, gaps=found.gaps)
    for size, point in found.points.items():
        series.points[size] = point
        with suppress(PayoffError):  # a step that looks at its values has a time, but no plan
            if found.roofline:
                step = counter.counts(size, getattr(device, "limits", None))
                spent = estimate.costs(step, found.roofline)
                series.points[size] = point._replace(limit=max(spent, key=spent.__getitem__))
    return series


def vendor_stack(hardware: Card | Processor, system: str) -> str | None:
    """The name of the other stack to estimate on this hardware and system, if any."""
    if isinstance(hardware, Processor):
        return OTHER_BACKENDS
    return hardware.stack.name if hardware.stack and system in hardware.stack.systems else None


def estimated(
    hardware: Card | Processor, stack: str, sizes: Sequence[int], counter: StepCounter
) -> Series:
    """The estimated series of one stack on one card or processor."""
    is_card, is_vendor = isinstance(hardware, Card), stack != GINGHAM
    series = Series(hardware.name, "gpu" if is_card else "cpu", stack, hardware=hardware)
    gpu = None
    if isinstance(hardware, Card) and not is_vendor:
        gpu = Limits(hardware.units, matrix_unit=MATRIX_UNITS.get(hardware.unit or ""))
    for size in sizes:
        try:
            found = estimate.estimate(counter.counts(size, gpu), hardware, is_vendor=is_vendor)
        except PayoffError as error:
            series.gaps[size] = str(error)
        else:
            series.points[size] = Point(**found._asdict())
    return series


def _caveats(question: Question) -> Iterator[str]:
    system = SYSTEMS[question.system]
    for x in question.hardware:
        if x.assumed:
            yield f"{x.name}: assumed, and not confirmed: {x.assumed}."
        if not isinstance(x, Card):
            continue
        if x.stack is None:
            yield f"{x.name} has no vendor's stack for Keras on any system."
        elif question.system not in x.stack.systems:
            other = x.stack.systems[0]
            yield (
                f"{x.name} has no vendor's stack on {system}. "
                f"{SYSTEMS[other]} has one: add --os {other}."
            )
        elif x.stack.caveat:
            yield f"{x.name} with {x.stack.name}: {x.stack.caveat}."
