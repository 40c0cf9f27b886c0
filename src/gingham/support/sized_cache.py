"""`SizedCache`: a cache that is bounded by bytes, and says when it is too small for its work."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gingham.support.callers import warn_user

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

REMEMBERED_EVICTIONS = 4096
TOLERATED_RETURNS = 8  # of evicted keys; a few are only bad luck


class RecompilationWarning(UserWarning):
    """A compiled function keeps meeting new shapes or constants."""


class SizedCache(Generic[K, V]):
    """The least recently used values are evicted, but never the newest. The caller holds a lock.

    If evicted keys keep coming back, it warns once with `complaint`.
    """

    def __init__(self, most_bytes: int, size_of: Callable[[V], int], complaint: str) -> None:
        self.most_bytes, self._size_of, self._complaint = most_bytes, size_of, complaint
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._evicted: OrderedDict[int, None] = OrderedDict()  # hashes, which keep nothing alive
        self.nbytes = self._returns = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V) -> None:
        """Holds a value, or weighs again one that has grown."""
        _, before = self._entries.pop(key, (None, 0))
        self._entries[key] = value, (size := self._size_of(value))
        self.nbytes += size - before
        while self.nbytes > self.most_bytes and len(self._entries) > 1:
            oldest, (_, size) = self._entries.popitem(last=False)
            self.nbytes -= size
            self._evicted[hash(oldest)] = None
            if len(self._evicted) > REMEMBERED_EVICTIONS:
                self._evicted.popitem(last=False)
        if hash(key) in self._evicted:
            del self._evicted[hash(key)]
            self._returns += 1
            if self._returns == TOLERATED_RETURNS:
                warn_user(self._complaint, RecompilationWarning)
