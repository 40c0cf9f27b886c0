"""`Coins`: dropout's mask, as a composite, so that fused attention can draw it and not store it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from gingham.graph import dtypes
from gingham.graph.affine import Affine, each_index, flat_offset
from gingham.graph.composite import Composite
from gingham.graph.contraction import Iota, view
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Reshape, concatenation
from gingham.graph.node import Node, Type, number
from gingham.graph.scalar import Formula

F = TypeVar("F", bound=Formula)

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS = 20
# One draw decides four coins, but they lie too far apart for attention to use more than one. So a
# mask of up to this many is better stored.
MOST_STORED_COINS = 1 << 24


def encrypt(key0: F, key1: F, a: F, b: F) -> list[F]:
    """The two uint32 words that Threefry-2x32 gives for a key and the counter `(a, b)`."""
    keys = key0, key1, key0.call("xor", key1).call("xor", _KEY_PARITY)
    a, b = a + key0, b + key1
    for step in range(_ROUNDS):
        turn = _ROTATIONS[step % len(_ROTATIONS)]
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))).call("xor", a)
        if step % 4 == 3:
            injection = step // 4 + 1
            a, b = a + keys[injection % 3], b + (keys[(injection + 1) % 3] + injection)
    return [a, b]


@dataclass(frozen=True)
class Coins(Composite):
    """Booleans that are true where so many random `bits` are at least `limit`.

    Inputs: a seed of two words, and any tensor of the result's shape. Each row of the batch is cut
    into `pieces`, and one draw decides an element of each. So a device with a share of the batch
    draws only its own.
    """

    limit: int
    bits: int  # 16 or 32

    @property
    def pieces(self) -> int:
        return 64 // self.bits

    def layout(self, shape: Shape) -> tuple[Shape, int, int]:
        """The axis of rows, if there is one, and the elements and the draws of each row."""
        rows = shape[:1] if len(shape) > 1 else ()
        size = math.prod(shape[len(rows) :])
        return rows, size, -(-size // self.pieces)

    def tosses(self, key0: F, key1: F, counter: F, zero: F) -> list[F]:
        """One draw's outcome in each piece."""
        draws = encrypt(key0, key1, counter, zero)
        if self.bits == 16:
            draws = [half for word in draws for half in (word >> 16, word & 0xFFFF)]
        return [draw >= self.limit for draw in draws]

    def results(self, *inputs: Type) -> Sequence[Type]:
        return [Type(inputs[1].shape, dtypes.BOOL)]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        seed, like = inputs
        rows, size, draws = self.layout(like.shape)
        shape, at = (*rows, draws), each_index(len(rows) + 1)
        counter = Iota(shape, flat_offset(at, shape))().astype(dtypes.UINT32)
        key0, key1 = (view(seed, (), [Affine((), n)]) for n in (0, 1))
        pieces = self.tosses(key0, key1, counter, number(0, dtypes.UINT32))
        joined = concatenation([shape] * len(pieces), len(rows))(*pieces)
        is_exact = joined.shape[-1] == size
        return [Reshape(like.shape)(joined if is_exact else view(joined, (*rows, size), at))]
