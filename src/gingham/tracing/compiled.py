"""`jit` and `fused`: running a whole function as one program."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from gingham import settings
from gingham.backends.device import Device, DeviceError, Executable, Storage
from gingham.graph.node import Graph, Type
from gingham.runtime import choice, execute
from gingham.runtime.templates import Templates
from gingham.support.locks import Lock
from gingham.support.sized_cache import RecompilationWarning as RecompilationWarning
from gingham.tracing import loans, trace, trees
from gingham.tracing.cell import Variable
from gingham.tracing.conversion import as_tensor, borrow
from gingham.tracing.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Signature = tuple[trees.Frame, tuple[Type, ...]]

CACHED_SIGNATURES = 32
SIGNATURES_BEFORE_WARNING = 8
# A variable among the arguments stays itself, so that the function can assign it.
_ARGUMENTS = (Tensor, np.ndarray, np.generic)


class Program:
    """A function traced for one signature. Each cell that it assigns is updated in place."""

    @trace.closing
    def __init__(
        self, function: Callable[..., Any], signature: Signature, templates: Templates | None = None
    ) -> None:
        """Traces that differ only in their numbers share machine code through `templates`."""
        frame, types = signature
        with trace.Trace(reused=True) as recording:
            parameters = [recording.parameter(contents) for contents in types]
            args, kwargs = frame.fill(parameters)
            results, self._frame = trees.split(function(*args, **kwargs))
            outputs = [recording.node(as_tensor(y)) for y in results]
        self._results = [y.type for y in outputs]
        self._written = list(recording.writes)
        self._read = [cell for cell in recording.reads if cell not in recording.writes]
        self._loan = frozenset(self._read), frozenset(self._written)
        self._captured = list(recording.captured.values())
        self._devices_asked_for = recording.devices_asked_for
        cells = map(recording.on_entry, (*self._written, *self._read))
        self.graph = Graph(
            (*cells, *recording.captured, *map(recording.node, parameters)),
            (*recording.writes.values(), *outputs),
        )
        self._host_ops = set(execute.host_ops(self.graph))
        self._executables: dict[Device, Executable] = {}
        self._templates, self._lock = templates, Lock()

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        operands = (*arguments, *self._written, *self._read, *self._captured)
        device = choice.place(x.storage for x in operands)  # type: ignore[attr-defined]
        for name in self._host_ops:
            execute.permit_host_op(name, device)
        executable = self._executables.get(device) or self._compile(device)

        def run() -> Sequence[Storage]:
            storages = [cell.lend(device, to_overwrite=True) for cell in self._written]
            storages += [cell.lend(device, to_overwrite=False) for cell in self._read]
            storages += [x.on(device) for x in (*self._captured, *arguments)]
            return executable(storages)

        results = loans.borrowing(*self._loan, run)[len(self._written) :]
        return self._frame.fill(map(Tensor, self._results, results))

    def _compile(self, device: Device) -> Executable:
        """The executable for `device`, compiled on the first call."""
        refuse_other_devices(self._devices_asked_for, device)
        donations = {n: n for n in range(len(self._written))}
        build = self._templates.executable if self._templates else execute.compile_graph
        with self._lock:
            if device not in self._executables:  # another thread may have compiled it
                self._executables[device] = build(self.graph, device, donations)
            return self._executables[device]


def refuse_other_devices(asked_for: set[Device], device: Device) -> None:
    """Raises DeviceError if a traced function asked for a device other than `device`."""
    if others := sorted(other.id for other in asked_for if other is not device):
        raise DeviceError(
            f"A compiled function runs on one device, here {device.id}, but a block inside it "
            f"asks for {others[0]}. Move that block outside the function."
        )


class jit(Generic[P, R]):
    """Compile `function` as one program, once for each signature of its arguments.

    Tensors and arrays count by shape and dtype. Any other argument, such as a Python number, is a
    constant of the trace. Python's side effects happen only while the function is traced. A number
    that changes is traced again each time, but compiled again only once, as data.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs: OrderedDict[Signature, Program] = OrderedDict()
        self._latest: tuple[Signature, Program] | None = None  # a loop's calls are all alike
        self._templates = Templates(execute.compile_graph, CACHED_SIGNATURES)
        self._traces, self._lock = 0, Lock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if trace.current():
            return self._function(*args, **kwargs)
        arrays, frame = trees.split((args, kwargs), _ARGUMENTS)
        arguments = [x if isinstance(x, Tensor) else borrow(np.asarray(x)) for x in arrays]
        signature = _by_identity(frame), tuple([x.type for x in arguments])
        latest = self._latest
        if latest is None or frame.others or latest[0] != signature:
            latest = self._latest = signature, self._program(signature, frame)
        result: R = latest[1](arguments)
        return result

    def _program(self, signature: Signature, frame: trees.Frame) -> Program:
        """The program for a signature, from the cache or newly traced."""
        try:
            program = self._programs.get(signature)
        except TypeError as error:
            raise TypeError(
                f"{self._name} was given an argument that is neither an array nor a constant "
                f"that can be hashed ({error}). Pass a tensor, or close over the object."
            ) from None
        with self._lock:
            program = program or self._programs.get(signature)  # another thread may have traced it
            if program is None:
                self._explain(signature)
                program = self._trace((frame, signature[1]))
            self._programs[signature] = program
            self._programs.move_to_end(signature)
            if len(self._programs) > CACHED_SIGNATURES:
                self._programs.popitem(last=False)
        return program

    def _trace(self, signature: Signature) -> Program:
        """A new program. With numbers among its arguments, it may share code with earlier ones."""
        return Program(self._function, signature, self._templates if signature[0].others else None)

    def _explain(self, signature: Signature) -> None:
        """Counts a new trace, and says why it was needed: in a warning once there are many."""
        self._traces += 1
        if not self._programs:
            return
        change = _difference(next(reversed(self._programs)), signature)
        if self._traces == SIGNATURES_BEFORE_WARNING:
            warnings.warn(
                f"{self._name} has been compiled {self._traces} times, now because {change}. "
                "Keep to a few shapes, and pass numbers that vary as arrays.",
                RecompilationWarning,
                stacklevel=4,
            )
        elif settings.debug() >= settings.Debug.PLACEMENT:
            settings.notify(f"{self._name} is compiled again because {change}")


def _by_identity(frame: trees.Frame) -> trees.Frame:
    """The frame with each constant argument replaced by its cache key."""
    if not frame.others:
        return frame
    others = tuple((n, kind, _identity(x)) for n, kind, x in frame.others)
    return trees.Frame(frame.structure, others)


def _identity(argument: Any) -> Any:
    """The cache key of a constant argument.

    `==` will not do for a variable, whose elements it may compare, nor for -0.0 and NaN.
    """
    if isinstance(argument, Variable):
        return argument.cell
    return repr(argument) if isinstance(argument, float) else argument


def _difference(before: Signature, after: Signature) -> str:
    """The first way in which two signatures differ, in words for the user."""
    if before[0].structure != after[0].structure:
        return "the nesting of its arguments changed"
    old, new = (trees.leaves(frame.fill(map(str, types)))[0] for frame, types in (before, after))
    changes = zip(after[0].structure.paths(), old, new, strict=True)
    (_, name, *keys), was, now = next(
        c for c in changes if (type(c[1]), c[1]) != (type(c[2]), c[2])
    )
    return f"argument {name}{''.join(f'[{key!r}]' for key in keys)} went from {was} to {now}"


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Outside a trace, run the function's ops as one program rather than one by one.

    It is traced at each call, so unlike under `jit`, Python may look at any value.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs) if trace.current() else as_one_program(*args, **kwargs)

    @trace.closing
    def as_one_program(*args: P.args, **kwargs: P.kwargs) -> R:
        with trace.Trace() as recording:
            results, frame = trees.split(function(*args, **kwargs), (Tensor,))
            outputs = (*recording.writes.values(), *map(recording.node, results))
        arguments = [*recording.captured.values(), *[cell.read() for cell in recording.reads]]
        device = choice.place(x.storage for x in arguments)
        refuse_other_devices(recording.devices_asked_for, device)
        inputs = (*recording.captured, *recording.reads.values())
        values = trace.run(Graph(inputs, outputs), arguments)
        for cell, value in zip(recording.writes, values, strict=False):
            cell.assign(value)
        result: R = frame.fill(values[len(recording.writes) :])
        return result

    return run
