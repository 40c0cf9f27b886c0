"""Device memory: a pool of buffers, and the storage of a tensor.

The queue runs in order, so a buffer may be handed out again while work on it is still queued. The
pool keeps only as much as the programs that are alive will ask for again.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gingham.backends import interrupts
from gingham.backends.device import Device, Storage
from gingham.backends.gpu.forks import is_forked
from gingham.backends.gpu.queue import DeviceMemoryError, Memory, Queue, Region
from gingham.graph.dtypes import Array
from gingham.graph.node import Type

ALWAYS_KEPT = 1 / 64  # of the memory may lie idle, for the results of eager ops
SMALL_RESULT = 256  # bytes: a metric, which costs less to fetch unasked than a second wait does

_serials = itertools.count()


class Block(NamedTuple):
    """A device buffer from the pool."""

    buffer: Memory
    size: int
    serial: int  # says which buffer a kernel is bound to, without keeping that alive


class MemoryPool:
    """A caching allocator of device buffers."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.held = 0  # bytes that the driver has given us, in use or idle
        # Or the collector would free the buffer of a tensor in a cycle, even as it is given back.
        self._owned: dict[int, Memory] = {}
        self._idle: dict[int, list[Block]] = {}  # by size, the least recently used first
        self._idle_bytes = 0
        self._parked: dict[int, list[Block]] = {}  # by program
        self._reservations: dict[int, int] = {}
        self._kept = self._least_kept = int(queue.memory * ALWAYS_KEPT)
        # Finalisers run at any moment, even inside `take`. Then they only leave blocks here.
        self._returned: deque[Block] = deque()
        self._unwanted: deque[int] = deque()  # sizes of the blocks of programs that have gone
        self._lock = threading.Lock()
        interrupts.outlive_finalisers()

    def register(self, program: object, sizes: Sequence[int], reservation: int) -> None:
        """Keep `reservation` bytes idle while `program` lives; free its blocks when it goes."""
        self._set_reservation(id(program), reservation)
        weakref.finalize(program, self._retire, id(program), sizes).atexit = False

    def _retire(self, program: int, sizes: Sequence[int]) -> None:
        self._set_reservation(program, 0)
        self._returned.extend(self._parked.pop(program, ()))
        self._unwanted.extend(sizes)
        self.give_back(())

    def _set_reservation(self, program: int, size: int) -> None:
        if size:
            self._reservations[program] = size
        elif self._reservations.pop(program, None) is None:
            return
        self._kept = self._least_kept + max(self._reservations.copy().values(), default=0)

    def park(self, program: object, blocks: list[Block]) -> None:
        """Hold a program's temporaries for its next run, unless another needs the memory first."""
        if self._parked.setdefault(id(program), blocks) is not blocks:  # those of a nested run
            self.give_back(blocks)

    def unpark(self, program: object) -> list[Block]:
        """A program's parked temporaries, or none if they were needed for something else."""
        return self._parked.pop(id(program), [])

    def rounded(self, size: int) -> int:
        """A size rounded up by at most a sixteenth, so that near sizes share buffers."""
        step = max(64, 1 << max(size.bit_length() - 5, 0))
        return min(max(size + -size % step, step), max(size, self.queue.largest_allocation))

    def take(self, sizes: Sequence[int], roomy_from: int | None = None) -> list[Block]:
        """Allocate a block of each `rounded` size, or none at all if memory runs out.

        With `roomy_from`, an idle block may be twice too large, and from that one on, any larger.
        """
        with self._lock:
            self._collect()
            found = [self._reuse(size) for size in sizes]
            try:
                if self._parked and not all(found):
                    for program in list(self._parked):
                        self._returned.extend(reversed(self._parked.pop(program, [])))
                    self._collect()
                    found = [x or self._reuse(n) for x, n in zip(found, sizes, strict=True)]
                for n, size in enumerate(sizes if roomy_from is not None else ()):
                    most = 2 * size if n < (roomy_from or 0) else math.inf
                    fitting = (x for x in self._idle if size <= x <= most)
                    found[n] = found[n] or self._reuse(min(fitting, default=size))
                missing = [size for size, block in zip(sizes, found, strict=True) if not block]
                if missing:
                    self._make_room(missing, sum(sizes))
                    for n, size in enumerate(sizes):
                        found[n] = found[n] or self._allocate(size, sum(sizes))
            except BaseException:
                self._returned.extend(filter(None, found))
                found.clear()  # the traceback keeps this frame
                raise
            return list(filter(None, found))

    def give_back(self, blocks: Iterable[Block]) -> None:
        self._returned.extend(blocks)
        if not is_forked() and not self._lock.locked():
            with self._lock:  # after `acquire`, Ctrl-C could leave it held for ever
                self._collect()
                while self._unwanted:
                    self._free(self._unwanted.popleft())
                self._trim(self._kept)

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle[block.size] = same_size = self._idle.pop(block.size, [])
            same_size.append(block)
            self._idle_bytes += block.size

    def _reuse(self, size: int) -> Block | None:
        if size not in self._idle:
            return None
        block = self._idle[size].pop()
        self._idle_bytes -= size
        if not self._idle[size]:
            del self._idle[size]
        return block

    def _trim(self, kept: int) -> None:
        while self._idle and self._idle_bytes > kept:
            self._free(next(iter(self._idle)))

    def _free(self, size: int) -> None:
        """Free one idle block of this size, if there is one."""
        if block := self._reuse(size):
            del self._owned[block.serial]
            self.held -= size

    def _make_room(self, missing: list[int], needed: int) -> None:
        """Free idle blocks until the missing ones fit, or raise `DeviceMemoryError`.

        Some drivers grant any amount and fail later, so we keep the count ourselves.
        """
        queue = self.queue
        if max(missing) > queue.largest_allocation:
            raise DeviceMemoryError(
                f"{queue.id} ({queue.name}) cannot hold a tensor of {max(missing):,} bytes: "
                f"its driver allows {queue.largest_allocation:,} in one. Use a smaller batch."
            )
        room = queue.memory - (self.held - self._idle_bytes) - sum(missing)
        if room < 0:
            raise self._exhausted(needed, f"{needed + room:,} of its {queue.memory:,} are free")
        self._trim(room)

    def _allocate(self, size: int, needed: int) -> Block:
        if (buffer := self.queue.allocate(size)) is None:
            self._trim(0)
            self.queue.finish()
            if (buffer := self.queue.allocate(size)) is None:
                state = f"the driver gave no more than {self.held:,} of its {self.queue.memory:,}"
                raise self._exhausted(needed, state)
        block = Block(buffer, size, next(_serials))
        self._owned[block.serial] = buffer
        self.held += size
        return block

    def _exhausted(self, needed: int, state: str) -> DeviceMemoryError:
        return DeviceMemoryError(
            f"{self.queue.id} ({self.queue.name}) is out of memory: this needs {needed:,} "
            f"bytes, and {state}. No weight has changed. Use a smaller batch, free other models "
            "or programs on the device, or use the cpu device."
        )


class DeviceStorage(Storage):
    """A tensor's bytes in a block of the pool, to which it returns them when it is freed."""

    def __init__(self, owner: Device, pool: MemoryPool, block: Block, size: int) -> None:
        self.owner, self._pool, self.block, self.size = owner, pool, block, size
        self.fetched: Array | None = None  # the bytes of a small one, until it is overwritten
        self.siblings: Sequence[weakref.ref[DeviceStorage]] = ()  # small results of the same run

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this module's names are gone, and Ctrl-C may have cut `__init__` short.
        if not is_exiting() and hasattr(self, "block"):
            self._pool.give_back([self.block])

    def read(self, result: Type) -> Array:
        data = self.fetched if self.fetched is not None else self._fetch()
        return data.view(result.dtype).reshape(result.shape)

    def _fetch(self) -> Array:
        alive = [x for sibling in self.siblings if (x := sibling()) and x.fetched is None]
        wanted = [self, *[x for x in alive if x is not self]]
        with self._pool.queue.lock, self._pool.queue:
            arrays = self._pool.queue.read([Region(x.block.buffer, 0, x.size) for x in wanted])
            for storage, array in zip(wanted, arrays, strict=True):
                storage.fetched = array if storage.size <= SMALL_RESULT else None
        return arrays[0]

    def copy(self) -> DeviceStorage:
        assert self.owner is not None
        queue = self._pool.queue
        with queue.lock, queue:
            (block,) = self._pool.take([self.block.size])
            twin = DeviceStorage(self.owner, self._pool, block, self.size)
            if self.size:
                queue.copy(self.block.buffer, block.buffer, self.size)
        return twin
