"""A pool of host buffers for results. A buffer is used again once nothing refers to it.

Activations and gradients are freed and made anew at every step, and a fresh page from the system
costs more than the kernel that fills it. Other devices pool their memory themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from gingham.backends.device import Device, Executable, HostStorage, Storage
from gingham.graph.dtypes import UINT8, Array
from gingham.graph.node import Graph, Input, Type
from gingham.graph.sizes import Binding, typical
from gingham.runtime import execute
from gingham.support.locks import Lock

SMALLEST_POOLED = 1 << 16  # bytes; the system's allocator keeps smaller blocks at hand
CACHED_PROGRAMS = 1024  # compiled ones, each of which may serve many shapes


class BufferPool:
    """One reusable host buffer for each of a program's large results, whatever their shapes."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._blocks: dict[int, tuple[HostStorage, weakref.ref[Array]]] = {}

    def take(self, types: Sequence[Type]) -> list[HostStorage]:
        """A buffer for each type: the last one if that is free and has room, or else a new one."""
        with self._lock:
            return [self._lease(n, contents) for n, contents in enumerate(types)]

    def clear(self) -> None:
        self._blocks = {}

    def _lease(self, n: int, contents: Type) -> HostStorage:
        block, user = self._blocks.get(n, (None, None))
        if (
            block is None
            or user is None
            or user() is not None
            or block.array.size < contents.nbytes
        ):
            block = HostStorage.empty(Type((contents.nbytes,), UINT8))
        # Its base is no array, so NumPy makes it the base of every view: it dies with the last.
        lease = np.frombuffer(block.array.data, UINT8, contents.nbytes)
        self._blocks[n] = block, weakref.ref(lease)
        storage = HostStorage(lease.view(contents.dtype))
        storage.address = block.address
        return storage


class PooledProgram:
    """A compiled graph. On the host, each large result is written to a pooled buffer.

    Those buffers are extra arguments. A graph with no sizes is compiled on first use.
    """

    def __init__(
        self, graph: Graph, device: Device, is_sized: bool, donations: Mapping[int, int] = {}
    ) -> None:
        large = (
            n for n, y in enumerate(graph.outputs) if typical(y.type.nbytes) >= SMALLEST_POOLED
        )
        pooled = [n for n in large if device.shares_host_memory and n not in donations]
        self._spares = [graph.outputs[n].type for n in pooled]
        donated = {**donations, **{n: at for at, n in enumerate(pooled, len(graph.inputs))}}
        whole = Graph((*graph.inputs, *[Input(x)() for x in self._spares]), graph.outputs)
        self._device, self._host_ops, self.pool = device, set(execute.host_ops(graph)), BufferPool()
        self._bind: Callable[[Binding], Executable]
        if not graph.outputs:
            self._bind = lambda value: lambda arguments: []
        elif not is_sized:
            self._bind = cache(lambda value: execute.compile_graph(whole, device, donated))
        else:
            self._bind = device.compile_sized(whole, donated, is_eager=False)

    def bound(self, value: Binding) -> Callable[[], Executable]:
        """A function that gives the program for one shape, and makes it only once."""
        spares = [x.bound(value) for x in self._spares]

        def run(executable: Executable, arguments: Sequence[Storage]) -> Sequence[Storage]:
            for name in self._host_ops:
                execute.permit_host_op(name, self._device)
            return executable([*arguments, *self.pool.take(spares)])

        return cache(lambda: partial(run, self._bind(value)))
