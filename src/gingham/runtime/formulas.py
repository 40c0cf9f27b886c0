"""Graphs of one skeleton -> each of their numbers as a formula of a few independent sizes.

A number's history is its value in each of the graphs. Numbers with one history are taken to be
one, and the ops suggest how histories are related: a reshape multiplies, a window subtracts and
divides, a concatenation adds. With lengths (10, 25), a batch of 8 and a window of 3:

    (10, 25) is n        (80, 200) is 8 * n        (8, 23) is n - 2

These are guesses. Every later graph is checked against them, number by number.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gingham.graph.affine import Affine
from gingham.graph.contraction import Contraction, Iota
from gingham.graph.dtypes import Array
from gingham.graph.movement import Assemble, Reshape
from gingham.graph.node import Node
from gingham.graph.sizes import Binding, Tape
from gingham.runtime.skeleton import Skeleton

History: TypeAlias = tuple[int, ...]
Values: TypeAlias = Callable[[History], Any]  # an int, an array of probes or a size, for each

PROBES = 256
REACH = 16  # times the largest value seen, that probes go up to
LEAST_REACH = 128
PROPOSALS = 12  # for each independent size


class _Relation(NamedTuple):
    """A guess that one number follows from some others."""

    target: History
    sources: Sequence[History]
    formula: Callable[..., Any]
    is_inverse: bool = False  # it is used only if nothing else gives the target

    def value(self, of: Values) -> Any:
        return self.formula(*map(of, self.sources))

    def has_held(self) -> bool:
        return tuple(map(self.formula, *self.sources)) == self.target


class Formulas:
    """The `numbers` of the graphs as sizes on a `tape`. The first graph is the typical one."""

    def __init__(self, samples: Sequence[Skeleton]) -> None:
        histories: list[History] = [*zip(*[x.numbers for x in samples], strict=True)]
        self._guesses = _Guesses()
        for nodes in zip(*[x.nodes for x in samples], strict=True):
            self._guesses.look_at(nodes)
        self._symbols: list[History] = []
        self._definitions: list[_Relation] = []
        self._define(dict.fromkeys(filter(_changes, [*self._guesses.extents, *histories])))

        self.tape = Tape(self._probes(len(samples)))
        value = self._values(self.tape.symbols)
        self.numbers: list[int] = [*map(value, histories)]
        self._histories, self._origins = histories, [*map(histories.index, self._symbols)]

    def binding(self, numbers: list[int]) -> Binding | None:
        """The sizes of a graph with these numbers, or None if it is not as the formulas say."""
        symbols = [numbers[n] for n in self._origins]
        is_explained = [*map(self._values(symbols), self._histories)] == numbers
        return self.tape.replay(symbols) if is_explained else None

    def _define(self, unknown: dict[History, None]) -> None:
        """Gives each history a formula, or where none can be given yet, makes one a symbol."""
        relations = self._guesses.relations.values()
        forward = [x for x in relations if not x.is_inverse]
        derivable = {x.target for x in forward}
        while unknown:
            roots = [x for x in unknown if x not in derivable]
            # A history that a root may yet give is not worked out backwards.
            backward = [x for x in relations if x.is_inverse and (x.target in roots or not roots)]
            usable = (x for x in (*forward, *backward) if x.target in unknown)
            if relation := next((x for x in usable if unknown.keys().isdisjoint(x.sources)), None):
                self._definitions.append(relation)
                del unknown[relation.target]
            else:
                self._symbols.append(symbol := (roots or [*unknown])[0])
                del unknown[symbol]

    def _values(self, symbols: Sequence[Any]) -> Values:
        known = dict(zip(self._symbols, symbols, strict=True))

        def value(history: History) -> Any:
            return known.get(history, history[0])

        for relation in self._definitions:
            known[relation.target] = relation.value(value)
        return value

    def _probes(self, samples: int) -> list[Array]:
        """Values of the symbols that make a sound graph: a random walk from each of the samples."""
        random = np.random.default_rng(0)
        probes = [np.resize(np.array(x, np.int64), PROBES) for x in self._symbols]
        for attempt, n in itertools.product(range(PROPOSALS), range(len(probes))):
            # Some graphs need a multiple, as a U-Net does. Any other takes the later proposals too.
            grain = 1 << max(0, PROPOSALS // 2 - attempt)
            proposal = _proposal(self._symbols[n], grain, random)
            is_taken = self._is_sound(self._values([*probes[:n], proposal, *probes[n + 1 :]]))
            is_taken[:samples] = False
            probes[n] = np.where(is_taken, proposal, probes[n])
        return probes

    def _is_sound(self, value: Values) -> Array:
        result = np.ones(PROBES, bool)
        for extent in filter(_changes, self._guesses.extents):
            result &= value(extent) > 1
        for holds in self._guesses.constraints.values():
            result &= holds(value)
        return result


def _proposal(history: History, grain: int, random: np.random.Generator) -> Array:
    """Multiples of `grain` with the history's sign: half near it, and the rest from zero to far."""
    sizes = [*map(abs, history)]
    reach = max(LEAST_REACH, REACH * max(sizes))
    near = random.uniform(math.log(max(1, min(sizes) / 4)), math.log(reach / 4), PROBES // 2)
    far = random.uniform(0, math.log(reach), PROBES // 2 - 4)
    values = np.concatenate([np.exp(near) - 1, np.exp(far) - 1, [0, 1, 2, reach]]).astype(np.int64)
    return values // grain * grain * (1 if max(history) > 0 else -1)


def _changes(history: History) -> bool:
    return min(history) != max(history)


def _each(lists: Sequence[Sequence[int]]) -> list[History]:
    """The history of each member, given a list of numbers from each graph."""
    return [*zip(*lists, strict=True)]


def _product(histories: Sequence[History], samples: int) -> History:
    return tuple(math.prod(x[n] for x in histories) for n in range(samples))


class _Guesses:
    """What the ops suggest about the numbers, as far as it has held in every graph."""

    def __init__(self) -> None:
        self.extents: dict[History, None] = {}
        self.relations: dict[Hashable, _Relation] = {}
        self.constraints: dict[Hashable, Callable[[Values], Any]] = {}
        self._seen: set[Hashable] = set()

    def look_at(self, nodes: Sequence[Node]) -> None:
        """Takes the same node of each graph."""
        shape, ops = _each([x.shape for x in nodes]), [x.op for x in nodes]
        self.extents |= dict.fromkeys(shape)
        if not isinstance(ops[0], Reshape | Contraction | Assemble | Iota):
            return
        inputs = [
            _each([x.shape for x in same]) for same in zip(*[x.inputs for x in nodes], strict=True)
        ]
        if (key := (*ops, *map(tuple, inputs))) in self._seen:
            return
        self._seen.add(key)
        rules: Mapping[type, Callable[..., None]] = {
            Reshape: self._reshape,
            Contraction: self._contraction,
            Assemble: self._concatenation,
            Iota: self._iota,
        }
        rules[type(ops[0])](ops, shape, inputs)

    def _relate(self, *candidates: _Relation) -> None:
        """Keeps the first that has held."""
        for x in candidates:
            is_news = _changes(x.target) and x.target not in x.sources
            if is_news and any(map(_changes, x.sources)) and x.has_held():
                self.relations.setdefault((x.target, *x.sources), x)
                return

    def _reshape(
        self, ops: Sequence[Reshape], new: list[History], old: list[list[History]]
    ) -> None:
        for a, b in _matching_axes(old[0], new, len(ops)):
            for merged, parts in (a, b), (b, a):
                for n, extent in enumerate(merged):
                    rest = _product([*merged[:n], *merged[n + 1 :]], len(ops))
                    if not _changes(rest) and min(rest) > 0:
                        is_smaller = extent < max(parts, default=extent)
                        self._relate(_Relation(extent, [rest, *parts], _per, is_smaller))
        self.constraints[*old[0], None, *new] = lambda value: (
            math.prod(map(value, old[0])) == math.prod(map(value, new))
        )

    def _contraction(
        self, ops: Sequence[Contraction], shape: list[History], inputs: list[list[History]]
    ) -> None:
        box = _each([c.extents for c in ops])
        self.extents |= dict.fromkeys(box)
        sizes = [*shape, *itertools.chain(*inputs), *_each([[n for _, n in c.guards] for c in ops])]
        axes = [[*c.output, *itertools.chain(*c.operands), *[x for x, _ in c.guards]] for c in ops]
        for size, same in zip(sizes, zip(*axes, strict=True), strict=True):
            terms, start = same[0].terms, tuple(x.constant for x in same)
            if same[0].plain is not None and size == box[same[0].plain] and not _changes(start):
                continue
            for index, stride in terms:
                span = 1 + sum(abs(step) * (box[i][0] - 1) for i, step in terms if i != index)
                self._window(size, box[index], start, abs(stride), span)
            self._offset(start, [size, *[box[i] for i, _ in terms]])
            pairs = zip(same, size, ops, strict=True)
            if all(axis.always_within(n, c.extents) for axis, n, c in pairs):
                self._stays_within(terms, start, size, box)

    def _window(
        self, size: History, count: History, start: History, stride: int, span: int
    ) -> None:
        """Relates an axis to the count of windows along it, by the usual ways to pad and round."""
        margin, valid, same = max(0, -start[0]), stride - span, stride - 1
        both_ends, one_end = valid + 2 * margin, valid + margin
        paddings = [both_ends, same, one_end, both_ends + stride - 1]  # the last rounds up
        if stride == 1 or _changes(start):
            paddings = [count[0] - size[0] if stride == 1 else same]
        is_larger = count > size
        self._relate(
            *[
                _Relation(count, [size], lambda n, c=c: (n + c) // stride, is_larger)
                for c in paddings
            ]
        )
        extra = size[0] - stride * count[0]
        self._relate(_Relation(size, [count], lambda n: stride * n + extra, not is_larger))
        if stride > 1:  # "same" padding, which changes with the remainder
            self._relate(
                _Relation(start, [count, size], lambda m, n: -((stride * m - valid - n) // 2))
            )

    def _offset(self, start: History, extents: Sequence[History]) -> None:
        """Relates an offset to the end of an axis, as in `x[-1]`, or to how much longer it is."""
        ways: list[tuple[Sequence[History], Callable[..., Any]]]
        ways = [((x,), lambda a: a) for x in extents] + [((x,), lambda a: -a) for x in extents]
        ways += [(pair, lambda a, b: a - b) for pair in itertools.permutations(extents, 2)]
        for sources, part in ways:
            rest = start[0] - part(*[x[0] for x in sources])
            if abs(rest) <= 1:
                self._relate(_Relation(start, sources, lambda *x, f=part, c=rest: f(*x) + c))

    def _stays_within(
        self, terms: Sequence[tuple[int, int]], start: History, size: History, box: list[History]
    ) -> None:
        def holds(value: Values) -> Any:
            extents = {index: value(box[index]) for index, _ in terms}
            low, high = Affine(tuple(terms), value(start)).bounds(extents)  # type: ignore[arg-type]
            return (low >= 0) & (high < value(size))

        self.constraints[start, size, *[(box[index], step) for index, step in terms]] = holds

    def _concatenation(
        self, ops: Sequence[Assemble], shape: list[History], pieces: list[list[History]]
    ) -> None:
        for axis, total in enumerate(shape):
            starts = _each([[placement[axis][0] for placement in op.placements] for op in ops])
            for start, piece, end in zip(starts, pieces, [*starts[1:], total], strict=True):
                relation = _Relation(end, [start, piece[axis]], lambda a, b: a + b)
                if relation.has_held():
                    self._relate(relation)
                    self.constraints[end, *relation.sources] = lambda value, x=relation: (  # type: ignore[misc]
                        x.value(value) == value(x.target)
                    )

    def _iota(self, ops: Sequence[Iota], shape: list[History], _: object) -> None:
        for step in _each([[step for _, step in op.value.terms] for op in ops]):
            self._relate(*[_Relation(step, shape[n:], _times) for n in range(len(shape))])
        self._offset(tuple(op.value.constant for op in ops), shape)


def _times(*factors: Any) -> Any:
    return math.prod(factors)


def _per(divisor: int, *factors: Any) -> Any:
    return math.prod(factors) // divisor


def _matching_axes(
    old: Sequence[History], new: Sequence[History], samples: int
) -> Iterator[tuple[Sequence[History], Sequence[History]]]:
    """The shortest runs of axes, before and after a reshape, that hold the same elements."""
    ends = {_product(new[:n], samples): n for n in range(len(new) + 1)}
    cuts = [
        (n, ends[p]) for n in range(1, len(old) + 1) if (p := _product(old[:n], samples)) in ends
    ]
    for (a, b), (c, d) in itertools.pairwise([(0, 0), *cuts]):
        yield old[a:c], new[b:d]
