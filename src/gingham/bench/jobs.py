"""One model's benchmark from start to end: build, compile, time, profile, check, and the peers."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import gingham.keras
from gingham import verify
from gingham.backends.device import Device
from gingham.bench import check, onnx_files, peers, profile, subjects, timing, weights
from gingham.graph.dtypes import Array
from gingham.runtime import choice
from gingham.verify import ModelError

SECONDS = 3.0  # of timed steps, unless a number of examples is asked for
WARMUP_EXAMPLES = 32
PROFILE_SECONDS = 0.5
MOST_PROFILED_STEPS = 50


@dataclass(frozen=True)
class Options:
    """What the command line asks of every benchmark in a run."""

    device: Device
    backends: Sequence[str] = ("gingham",)
    train: bool = False
    batch_size: int | None = None
    examples: int | None = None
    timeout: float | None = None
    input_shapes: Sequence[str] = ()
    fp16: bool = False
    warmup: bool = True
    checks: bool = True
    times_kernels: bool = True
    keeps_peers_on_cpu: bool = False

    @property
    def dtype_policy(self) -> str:
        """Keras's dtype policy. Training is mixed, since float16 weights lose small updates."""
        return ("mixed_float16" if self.train else "float16") if self.fp16 else "float32"

    def length(self, batch_size: int) -> timing.Length:
        warmup = math.ceil(WARMUP_EXAMPLES / batch_size) if self.warmup else 0
        if self.examples:
            return timing.Length(self.examples // batch_size, self.timeout, warmup)
        return timing.Length(seconds=min(SECONDS, self.timeout or SECONDS), warmup_steps=warmup)


@dataclass
class Result:
    """The timing, check and profile of one model on one backend."""

    model: str
    backend: str
    device: str
    device_name: str | None
    train: bool
    timing: timing.Timing
    output: list[Array]  # of the first step: its prediction, or its loss
    flops: int | None  # for an example of an op case
    verdict: check.Verdict | None = None
    layers: list[profile.Row] = field(default_factory=list)


class Job:
    """One model and one batch, ready to be benchmarked on any backend."""

    def __init__(self, name: str, options: Options, say: Callable[[str], None]) -> None:
        self._options, self._say = options, say
        say(f"Building {name}")
        random.seed(0)  # Keras seeds each dropout from it, and a check should repeat
        self._subject = subject = subjects.find(name, options.input_shapes, options.dtype_policy)
        size = options.batch_size or subject.fixed_batch_size
        size = size or math.gcd(subject.batch_size, options.examples or 0)
        if options.examples and options.examples % size:
            raise ModelError(f"{options.examples} examples do not divide into batches of {size}.")
        self._batch = subject.batch(size, train=options.train)
        self.notes = subject.notes
        if not verify.is_onnx(name):
            weights.initialise(subject)
        self._length = options.length(size)

    def run(self, backend: str) -> Result:
        name, is_onnx = self._subject.name, verify.is_onnx(self._subject.name)
        if backend != "gingham" and is_onnx != (backend == "onnxruntime"):
            kind = "an ONNX model, so use --backend onnxruntime" if is_onnx else "not an .onnx file"
            raise peers.PeerError(f"{backend} cannot run {name}, which is {kind}.")
        if is_onnx:
            return self._of_onnx(backend)
        return self._on_gingham() if backend == "gingham" else self._on_peer(backend)

    def _of_onnx(self, backend: str) -> Result:
        options, subject, batch = self._options, self._subject, self._batch
        if is_peer := backend != "gingham":
            self._say(f"Timing on {backend}")
            on_cpu = options.keeps_peers_on_cpu
            answer = onnx_files.on_onnx_runtime(subject, batch, self._length, on_cpu)
            result = self._result(backend, answer.device, answer.timing, answer.output)
        else:
            with choice.device(options.device.id):
                self._say(f"Compiling for {options.device.id}")
                first = timing.first_step(subject.model, batch)
                result = self._timed(first, first.output)
        if options.checks and result.device != "reference":
            self._say("Checking against reference")
            result.verdict = onnx_files.verdict(subject, batch, result.output, is_peer)
        return result

    def _timed(self, first: timing.Round, output: list[Array]) -> Result:
        """The time and the profile on Gingham, once the first step has compiled the model."""
        options, model, batch = self._options, self._subject.model, self._batch
        self._say("Timing")
        measured = timing.time_steps(model, batch, first, self._length)
        result = self._result("gingham", options.device.id, measured, output)
        result.device_name = options.device.name
        if options.times_kernels:
            steps = min(MOST_PROFILED_STEPS, math.ceil(PROFILE_SECONDS / measured.step_seconds))
            result.layers = profile.by_layer(model, batch, steps)
        return result

    def _on_gingham(self) -> Result:
        options, model, batch = self._options, self._subject.model, self._batch
        device = options.device
        with choice.device(device.id):
            subjects.compile_afresh(model)
            start = check.Snapshot(model, options.train)
            self._say(f"Compiling for {device.id}")
            first = timing.first_step(model, batch)
            changes = start.changes() if options.train and options.checks else {}
            result = self._timed(first, check.arrays(first.output))
        if options.checks and device.id != "reference":
            self._say("Checking against reference")
            result.verdict = (
                check.training(start, batch, first.output, changes)
                if options.train
                else check.inference(self._subject, start, batch, device.id, result.output)
            )
        start.restore()
        return result

    def _on_peer(self, backend: str) -> Result:
        options, subject = self._options, self._subject
        self._say(f"Timing on {backend}")
        answer = peers.ask(
            backend,
            subject,
            self._batch,
            self._length,
            dtype_policy=options.dtype_policy,
            on_cpu=options.keeps_peers_on_cpu,
        )
        result = self._result(backend, answer.device, answer.timing, answer.output)
        if options.checks:
            result.verdict = check.of_peer(subject, self._batch, answer.prediction)
        return result

    def _result(
        self, backend: str, device: str, measured: timing.Timing, output: list[Array]
    ) -> Result:
        name, train, flops = self._subject.name, self._options.train, None
        if not self._subject.is_file and not train:
            from gingham.bench import networks

            if name in networks.OPS:
                kernel = self._subject.model.weights[0]
                flops = 2 * output[0][0].size * math.prod(kernel.shape[:-1])
        return Result(name, backend, device, None, train, measured, output, flops)


def blanket(frontend: str, large_ops: bool) -> Iterator[tuple[str, int]]:
    """The names and batch sizes of plaidbench's --blanket-run."""
    gingham.keras.install_backend()
    from gingham.bench import networks

    is_ops = frontend == "ops"
    for name in networks.OPS if is_ops else networks.PLAIDBENCH:
        if large_ops or not name.endswith("_lrg"):
            yield from ((name, size) for size in ((1, 2, 8, 128) if is_ops else (1, 4, 8, 16)))
