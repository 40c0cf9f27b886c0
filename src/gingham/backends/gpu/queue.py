"""What an API must supply to run plans: one in-order queue, and the calls that go into it."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gingham.backends.device import DeviceError
from gingham.backends.gpu import forks
from gingham.backends.gpu.waiting import Lost
from gingham.graph.dtypes import Array
from gingham.support.locks import NativeLock

# The host queues several runs at a go, while its caches are warm, and then sleeps through most.
MOST_RUNS_QUEUED, FEWEST_RUNS_QUEUED = 6, 2
MOST_PARTS_QUEUED = 8  # of a long run, counted by their work. Ctrl-C cannot recall them
LIGHTEST_PART = 1 / 64  # launches that compute nothing still take time, and memory on the host

Memory: TypeAlias = Any  # an API's buffer, which is freed with this object
Fence: TypeAlias = Any  # an API's name for a place in the queue


class DeviceMemoryError(DeviceError, MemoryError):
    """The device has too little memory."""


class Region(NamedTuple):
    buffer: Memory
    offset: int  # bytes
    size: int


class Call(ABC):
    """One dispatch of a launch, with its own arguments."""

    bind: Callable[[int, Memory], None]  # a slot to a buffer, without keeping that alive

    @abstractmethod
    def set_offset(self, slot: int, elements: int) -> None: ...


class Queue(ABC):
    """A device's in-order command queue.

    Every call to the driver is made `with queue.lock, queue`, which admits one thread and explains
    the driver's errors.
    """

    most_launches: int  # that are submitted together

    def __init__(self, id: str, name: str, driver: str, memory: int, largest: int) -> None:
        self.id, self.name, self.driver = id, name, driver
        self.memory, self.largest_allocation = memory, largest
        self.waits = 0  # times that the host has stopped for the device
        self.lock = NativeLock()
        self._runs: deque[Fence] = deque()
        self._parts: deque[tuple[Fence, float]] = deque()
        self._parts_queued = 0.0
        self._loss: DeviceError | None = None

    def __enter__(self) -> None:
        forks.refuse_if_forked(self.id)
        if self._loss:
            raise copy.copy(self._loss)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        explained = None if error is None else self._recover(error)
        if isinstance(error, Lost):
            self._loss = self._loss or self._lost(error)
            explained = copy.copy(self._loss)
        if explained:
            raise explained from error

    def _lost(self, cause: Lost) -> DeviceError:
        """The error to raise for a lost device, now and at every later use."""
        return DeviceError(
            f"{self.id} ({self.name}, {self.driver}) was lost, with all that it held: {cause}. "
            "The system may have reset it, or stopped work that held up the display. Restart the "
            "program. If it happens again, close other programs that use the device."
        )

    @abstractmethod
    def _recover(self, error: BaseException) -> DeviceError | None:
        """Clean up after an error. For one from the driver, return our explanation of it."""

    def _explained(self, message: str, *, lacks_memory: bool) -> DeviceError:
        failure = f"{self.id} ({self.name}, {self.driver}) failed: {message}."
        if lacks_memory:
            return DeviceMemoryError(
                f"{failure} It has probably run out of memory, part way through a step, or the "
                "system has reset it for being busy too long. "
                "Use a smaller batch, or close other programs that use the device."
            )
        return DeviceError(f"{failure} Update the driver, or use the cpu device.")

    @abstractmethod
    def allocate(self, size: int) -> Memory | None:
        """A new buffer, or None if there is no room.

        That must be known now, before a step changes any weight.
        """

    @abstractmethod
    def write(self, buffer: Memory, array: Array, offset: int | None = None) -> None:
        """Queue a copy from the host. The caller may change the array at once.

        With no offset, the rest of the buffer is lost.
        """

    @abstractmethod
    def read(self, regions: Sequence[Region]) -> list[Array]:
        """Copy the regions to the host as bytes, with one wait for them all."""

    @abstractmethod
    def copy(self, source: Memory, target: Memory, size: int) -> None: ...

    @abstractmethod
    def launch(self, calls: Sequence[Any]) -> None:
        """Queue this API's `Call`s. They need not start before the next flush."""

    @abstractmethod
    def flush(self) -> Fence:
        """Submit what has been launched, and return a fence that follows the last launch."""

    @abstractmethod
    def wait(self, fence: Fence) -> None:
        """Wait for a fence. Raises `Lost` if any work before it has failed, or takes too long."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all queued work."""

    def end_part(self, share: float) -> None:
        """Submit part of a long run, which has this share of the most work that a part may have.

        It waits only while several whole parts are queued, so the device still has work.
        """
        share = min(max(share, LIGHTEST_PART), 1)
        self._parts.append((self.flush(), share))
        self._parts_queued += share
        while self._parts_queued > MOST_PARTS_QUEUED and len(self._parts) > 1:
            fence, share = self._parts.popleft()
            self._parts_queued -= share
            self.wait(fence)

    def end_run(self, fence: Fence) -> None:
        """Note a run's last fence, and wait only if the host is several runs ahead."""
        self._parts.clear()
        self._parts_queued = 0.0
        self._runs.append(fence)
        if len(self._runs) > MOST_RUNS_QUEUED:
            while len(self._runs) > FEWEST_RUNS_QUEUED:
                self.wait(self._runs.popleft())
