"""A pool of host buffers for results. A buffer is used again once nothing refers to it.

Activations and gradients are freed and made anew at every step, and a fresh page from the system
costs more than the kernel that fills it. Other devices pool their memory themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from gingham.backends.device import Device, Executable, HostStorage, Storage
from gingham.graph.dtypes import UINT8, Array
from gingham.graph.node import Graph, Input, Type
from gingham.runtime import execute
from gingham.runtime.templates import Compile, weight
from gingham.support.locks import Lock

SMALLEST_POOLED = 1 << 16  # bytes; the system's allocator keeps smaller blocks at hand
CACHED_PROGRAMS = 1024  # compiled ones, each of which may serve many shapes


class BufferPool:
    """One reusable host buffer for each of a list of types."""

    def __init__(self, types: Sequence[Type]) -> None:
        self._types, self._lock = types, Lock()
        self._blocks: dict[int, tuple[HostStorage, weakref.ref[Array]]] = {}

    def take(self) -> list[HostStorage]:
        """A buffer for each type: the last one if it is free, or else a new one."""
        with self._lock:
            return [self._lease(n, contents) for n, contents in enumerate(self._types)]

    def clear(self) -> None:
        self._blocks = {}

    def _lease(self, n: int, contents: Type) -> HostStorage:
        block, user = self._blocks.get(n, (None, None))
        if block is None or user is None or user() is not None:
            block = HostStorage.empty(Type((contents.nbytes,), UINT8))
        # Its base is no array, so NumPy makes it the base of every view: it dies with the last.
        lease = np.frombuffer(block.array.data, UINT8)
        self._blocks[n] = block, weakref.ref(lease)
        storage = HostStorage(lease.view(contents.dtype))
        storage.address = block.address
        return storage


class PooledProgram:
    """A graph that is compiled on first use.

    On the host, each large result is written to a pooled buffer, which is an extra argument.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        compile: Compile,
        donations: Mapping[int, int] | None = None,
    ) -> None:
        donated = dict(donations or {})
        spares = {
            n: Input(y.type)()
            for n, y in enumerate(graph.outputs)
            if device.shares_host_memory and y.type.nbytes >= SMALLEST_POOLED and n not in donated
        }
        donated |= {n: place for place, n in enumerate(spares, len(graph.inputs))}
        whole = Graph((*graph.inputs, *spares.values()), graph.outputs)
        self._compile: Callable[[], Executable] | None = partial(compile, whole, device, donated)
        self._executable: Executable = lambda arguments: []
        self._device, self._host_ops = device, set(execute.host_ops(graph))
        self.pool = BufferPool([x.type for x in spares.values()])
        self.nbytes = weight([*graph.inputs, *graph.nodes])
        if not graph.outputs:
            self._compile = None

    def prepare(self) -> None:
        """Compile the graph if that is still to do, and let go of it."""
        if compile := self._compile:
            self._executable, self._compile = compile(), None

    def __call__(self, arguments: Sequence[Storage]) -> Sequence[Storage]:
        for name in self._host_ops:
            execute.permit_host_op(name, self._device)
        self.prepare()
        return self._executable([*arguments, *self.pool.take()])
