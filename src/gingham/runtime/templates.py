"""Templates: one compiled program for all the graphs that differ only in sizes and constants.

A graph's shapes and Python numbers are compiled into its kernels. A length, an offset or a learning
rate that changes would then compile at every step. So whatever has had two values is left open: a
constant is passed as data, and a number becomes a `Size`, which kernels take as an argument. The
rest stays fixed. Each new shape is still traced, so Python may do with it what it likes.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gingham import settings
from gingham.backends.device import Device, Executable, Storage
from gingham.graph.node import Graph
from gingham.graph.sizes import Binding, Size, typical
from gingham.runtime.formulas import REACH, Formulas
from gingham.runtime.skeleton import Skeleton
from gingham.support.locks import Lock
from gingham.support.sized_cache import SizedCache

Compile: TypeAlias = Callable[[Graph, Device, Mapping[int, int]], Executable]

MOST_BYTES = 512 << 20  # of the templates of one function
NODE_BYTES = 1000  # about, with its share of a plan and of machine code
MOST_SAMPLES, MOST_TEMPLATES = 6, 32  # of one skeleton
EAGER_PATIENCE = 8  # shapes. One op serves many layers, none of whose shapes need ever change
LEAST_TUNED = 1 << 12  # elements; below this, a schedule hardly matters
# A shape gets kernels of its own after so many runs: the first number if they are most of all runs.
HOLDS_AFTER, RECURS_AFTER = 200, 2000


class _Template(NamedTuple):
    """A compiled program, and the graphs that it serves."""

    sample: Skeleton
    formulas: Formulas | None  # None if it serves only the sample's shapes
    lifted: Mapping[int, int]  # as for `Skeleton.general`
    bind: Callable[[Binding], Executable]

    def executable(self, graph: Skeleton, device: Device) -> Executable | None:
        """The program for this graph, or None if the template does not serve it."""
        if self.formulas:
            value = self.formulas.binding(graph.numbers)
        else:
            value = Binding() if graph.numbers == self.sample.numbers else None
        lifted, data = self.lifted, graph.data
        expected = [data[lifted[n]] if n in lifted else x for n, x in enumerate(self.sample.data)]
        if not value or data != expected:
            return None
        run, tables = self.bind(value), graph.tables(lifted).items()
        given = [device.upload(np.frombuffer(table, dtype)) for dtype, table in tables]
        return (lambda arguments: run([*arguments, *given])) if given else run


class _Family:
    """The templates of one skeleton, newest first."""

    def __init__(self) -> None:
        self.templates: deque[_Template] = deque(maxlen=MOST_TEMPLATES)
        self.runs = 0  # of those with sizes
        self.takes_sizes = True

    @property
    def nbytes(self) -> int:
        return sum(weight(x.sample.nodes, x.sample.data) for x in self.templates)


def weight(nodes: Sequence[object], constants: Sequence[bytes] = ()) -> int:
    """The bytes that a graph and its compiled program take, about."""
    return NODE_BYTES * len(nodes) + sum(map(len, constants))


class Templates:
    """A cache of compiled programs, for at most `capacity` skeletons."""

    def __init__(self, compile: Compile, capacity: int, *, is_eager: bool = False) -> None:
        self._compile, self._is_eager, self._lock = compile, is_eager, Lock()
        self._families = SizedCache[Hashable, _Family](
            MOST_BYTES,
            lambda family: max(family.nbytes, MOST_BYTES // capacity),
            "Programs are being compiled again and again, since more are in use than can be kept. "
            "Keep to fewer shapes, or pad to a few of them.",
        )
        self.compiles = 0

    def executable(self, graph: Graph, device: Device, donations: Mapping[int, int]) -> Executable:
        skeleton = Skeleton(graph)
        key = skeleton.key, device, tuple(donations.items())
        with self._lock:
            family = self._families.get(key) or _Family()
            for template in family.templates:
                if run := template.executable(skeleton, device):
                    break
            else:
                template = self._template(family, skeleton, device, donations)
                family.templates.appendleft(template)
                self._families.put(key, family)
                self.compiles += 1
                run = template.executable(skeleton, device)
        assert run
        if not template.formulas:
            return run
        return _until_it_holds(run, family, lambda: self._compile(graph, device, donations))

    def _template(
        self, family: _Family, graph: Skeleton, device: Device, donations: Mapping[int, int]
    ) -> _Template:
        """A template for the graph, which leaves open all that has changed in its family."""
        earlier = [x.sample for x in family.templates]
        samples = [graph, *earlier[:MOST_SAMPLES]]
        is_patient = self._is_eager and len(earlier) < EAGER_PATIENCE
        if (
            family.takes_sizes
            and not is_patient
            and any(x.numbers != graph.numbers for x in samples)
        ):
            if template := self._sized(samples, device, donations):
                return template
            family.takes_sizes = False
        lifted = _changing_constants([graph, *[x for x in earlier if x.numbers == graph.numbers]])
        general = graph.general(graph.numbers, lifted) if lifted else graph.graph
        run = self._compile(general, device, donations)
        return _Template(graph, None, lifted, lambda _: run)

    def _sized(
        self, samples: Sequence[Skeleton], device: Device, donations: Mapping[int, int]
    ) -> _Template | None:
        """A template with sizes, or None if some part of the compiler needs their values."""
        try:
            formulas, lifted = Formulas(samples), _changing_constants(samples)
            general = samples[0].general(formulas.numbers, lifted)
            _keep_to_size_class(general)
            bind = device.compile_sized(general, donations, is_eager=self._is_eager)
        except Exception as error:  # a real fault will show again, when the shape is compiled alone
            if settings.debug() >= settings.Debug.PLACEMENT:
                settings.notify(f"each shape is compiled by itself, because of {error!r}")
            return None
        is_served = bind and formulas.binding(samples[0].numbers)
        return _Template(samples[0], formulas, lifted, bind) if bind and is_served else None


def _changing_constants(samples: Sequence[Skeleton]) -> dict[int, int]:
    """The constants that have changed, each with the first that has always equalled it."""
    firsts: dict[Hashable, int] = {}
    lifted = {}
    for n, nodes in enumerate(zip(*[x.constants for x in samples], strict=True)):
        if len({*(history := tuple(x.op for x in nodes))}) > 1:
            lifted[n] = firsts.setdefault(history, n)
    return lifted


def _keep_to_size_class(graph: Graph) -> None:
    """Leaves out the shapes that are too far from the typical one to suit its schedules."""
    sizes = (x.size for x in itertools.chain(graph.inputs, graph.nodes) if isinstance(x.size, Size))
    if isinstance(largest := max(sizes, key=typical, default=0), Size):
        largest.keep_between(
            largest.typical // (2 * REACH) * (largest.typical > 2 * REACH * LEAST_TUNED),
            max(largest.typical, LEAST_TUNED) * REACH,
        )


def _until_it_holds(
    run: Executable, family: _Family, specialise: Callable[[], Executable]
) -> Executable:
    """`run`, until its shape has come so often that it repays kernels of its own."""
    runs, own = 0, None

    def counted(arguments: Sequence[Storage]) -> Sequence[Storage]:
        nonlocal runs, own
        runs, family.runs = runs + 1, family.runs + 1
        if not own and runs >= HOLDS_AFTER and (2 * runs > family.runs or runs >= RECURS_AFTER):
            own = specialise()
        return (own or run)(arguments)

    return counted
