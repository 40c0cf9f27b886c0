"""Batches as NumPy arrays, which a compiled step borrows without a copy.

Arrays in memory are sliced directly. A source that is slow to give a batch, such as a generator
that decodes images, is asked for the next one on a thread while the step runs.
"""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from gingham.tracing import trees
from gingham.tracing.conversion import NARROWED
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow import pipelines

# Handing a batch over from another thread costs about a tenth of this.
SLOW_FETCH_SECONDS = 1e-3
PICKS_AT_ONCE = 32  # batches whose rows are chosen together, since each step leaves the caches cold

Execution = tuple[int, int, list[Any]]  # the first step, the last step, and their batches


def as_batch(data: Any, copy: bool = False) -> Any:
    """Every leaf as a tensor or an array of at most 32 bits, which any device can hold."""
    leaves, structure = trees.leaves(data)
    return structure.unflatten([x if _stays(x) else _as_array(x, copy) for x in leaves])


def _stays(x: Any) -> bool:
    return isinstance(x, Tensor) or (not isinstance(x, np.ndarray) and pipelines.is_text(x))


def _as_array(x: Any, copy: bool = False) -> Any:
    array = np.asarray(x)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    narrow = array.astype(NARROWED.get(dtype, dtype), copy=copy)
    return narrow if narrow is array else _frozen(narrow)


def _frozen(own: Any) -> Any:
    """A device's queue need not copy an array that cannot change."""
    own.setflags(write=False)
    return own


class Batches(EpochIterator):
    """Keras's class counts the steps and tells the source of each epoch's start and end."""

    as_given = False  # for a model whose lookups need strings and all 64 bits

    def _get_iterator(self) -> Iterator[Any]:
        if self.as_given:
            return (data for data in self.data_adapter.get_numpy_iterator())
        if isinstance(self.data_adapter, ArrayDataAdapter):
            return _slices(self.data_adapter)
        # A source may refill its buffer while the batch that it gave before is still in use.
        return (as_batch(data, copy=True) for data in self.data_adapter.get_numpy_iterator())

    def __next__(self) -> Execution:
        """As Keras's, which sets up a context manager for every batch."""
        first, last, source = next(self._epoch_iterator)
        batches = list(islice(source, self.steps_per_execution))
        if len(batches) < self.steps_per_execution:
            with self.catch_stop_iteration():
                raise StopIteration
        if not batches:
            raise StopIteration
        return first, last, batches

    def first(self) -> Any:
        """One batch, or None. Keras keeps a generator's first two, so the epoch loses nothing."""
        return next(self._get_iterator(), None)

    def epoch(self) -> Generator[Execution, None, None]:
        """Close it when leaving early, which waits for the batch being fetched."""
        executions = iter(self)
        if isinstance(self.data_adapter, ArrayDataAdapter) or self._workers:
            yield from executions
            return

        def fetch() -> tuple[Execution | None, bool]:
            start = time.perf_counter()
            return next(executions, None), time.perf_counter() - start > SLOW_FETCH_SECONDS

        with ThreadPoolExecutor(1, "gingham-prefetch") as thread:
            execution, is_slow = fetch()
            while execution is not None:
                ahead: Future[tuple[Execution | None, bool]] | None = None
                # The fetch after the last calls the source's `on_epoch_end`, which is not due yet.
                if is_slow and not self._is_last(execution[1]):
                    ahead = thread.submit(contextvars.copy_context().run, fetch)
                yield execution
                execution, is_slow = ahead.result() if ahead else fetch()

    def _is_last(self, step: int) -> bool:
        counts = (step + 1, self.steps_per_epoch), (self._steps_seen, self._num_batches)
        return any(limit and count >= limit for count, limit in counts)

    def reset(self) -> None:
        super().reset()
        # What a PyDataset's workers fetched ahead would displace the last batches of the epoch.
        if self._workers and self.data_adapter.num_batches:
            self._workers.ready_queue.queue.clear()

    def close(self) -> None:
        """Stop a `PyDataset`'s workers, which an early end would leave running."""
        if self._workers:
            self._workers.stop()

    @property
    def _workers(self) -> Any:
        return getattr(self.data_adapter, "enqueuer", None)


def _slices(adapter: ArrayDataAdapter) -> Iterator[Any]:
    sources, structure = trees.leaves(array_slicing.convert_to_sliceable(adapter._inputs, "numpy"))
    readers = [_reader(source) for source in sources]
    # The adapter still picks the rows, so that they are shuffled as on every other backend.
    picks = adapter._get_iterator(lambda _, indices: indices, "one leaf")
    while several := list(islice(picks, PICKS_AT_ONCE)):
        for rows in several:
            yield structure.unflatten([_as_array(read(rows)) for read in readers])


def _reader(source: array_slicing.Sliceable) -> Callable[[Any], Any]:
    if isinstance(source.array, np.ndarray | Tensor):
        array = np.asarray(source.array)
        if not array.flags.c_contiguous:
            return array.__getitem__  # `take` would copy all of it for each batch
        return lambda rows: array[rows] if isinstance(rows, slice) else _frozen(array.take(rows, 0))
    return lambda rows: source.convert_to_numpy(source[rows])
