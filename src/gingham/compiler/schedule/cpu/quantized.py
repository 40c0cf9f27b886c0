"""Quantized products on a CPU: the nodes that take the place of their composites.

The weights are packed into panels by ordinary nodes, which a prologue runs once. The routine of
`quantized_gemm.py` multiplies. Zero points never enter its inner loop, since

    sum(x * (codes - zero)) = sum(x * codes) - zero * sum(x)

and for the same reason the codes can be shifted to the sign that the instructions want.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from gingham.compiler.integers import ceil_div
from gingham.compiler.passes.quantized import is_weight
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.quantized_gemm import PANEL_VECTORS, Format, QuantizedGemm
from gingham.graph import dtypes
from gingham.graph.affine import Affine, each_index
from gingham.graph.composite import Composite
from gingham.graph.contraction import broadcast, view
from gingham.graph.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from gingham.graph.movement import Reshape
from gingham.graph.node import Constant, Node, Type
from gingham.graph.quantized import (
    INT8,
    IntegerProduct,
    WeightOnlyProduct,
    in_groups,
    reduce_last,
    resized,
    round_to_int8,
)


def expand(op: Composite, inputs: Sequence[Node], machine: Machine) -> Sequence[Node] | None:
    """The results of a quantized product, or None if it is none or the machine has no means."""
    if isinstance(op, IntegerProduct) and machine.dots:
        return [_integer_product(inputs[0], inputs[1], machine)]
    if isinstance(op, WeightOnlyProduct):
        x, codes = inputs[:2]
        is_able = codes.dtype != FLOAT16 or machine.converts_halves
        # For one row the composition also unpacks in registers, and needs no packed copy.
        is_repaid = x.shape[0] != 1 or is_weight(codes)
        return [_weight_only_product(op, inputs, machine)] if is_able and is_repaid else None
    return None


def _integer_product(a: Node, b: Node, machine: Machine) -> Node:
    form = _integer_format(8, machine)
    a_shift, b_shift = -128 * (a.dtype == UINT8), _shift(b, form)
    signed = (a.astype(INT32) + a_shift).astype(INT8) if a_shift else a
    total = _multiply(in_groups(signed, a.shape[1]), b, form, machine, {})
    if b_shift:
        total -= reduce_last(signed.astype(INT32)) * b_shift
    if a_shift:
        column, term = each_index(2)
        by_column = reduce_last(view(b, b.shape[::-1], (term, column)).astype(INT32))
        total -= Reshape((b.shape[1],))(by_column) * a_shift
    return total


def _weight_only_product(op: WeightOnlyProduct, inputs: Sequence[Node], machine: Machine) -> Node:
    x, codes, scales, zeros = inputs
    x, tables = in_groups(x, op.group), dict[str, Node]()
    form = Format("mad", op.bits, codes.dtype if op.bits == 16 else INT8 if op.bits == 8 else INT32)
    if op.rounds_activations:
        x, tables["steps"] = round_to_int8(x)
        form = _integer_format(op.bits, machine) if machine.dots else form

    def in_panels(table: Node) -> Node:
        whole = broadcast(table, (x.shape[1], codes.shape[1]))
        return _panels(Reshape((x.shape[1], 1, codes.shape[1]))(whole), 1, 0, machine)

    if not _is_always(scales, 1):
        tables["scales"] = in_panels(scales)
    if (shift := _shift(codes, form)) or not _is_always(zeros, 0):
        sums = reduce_last(x.astype(INT32) if op.rounds_activations else x).astype(FLOAT32)
        tables["sums"] = sums * -(zeros + shift) if zeros.size == 1 else sums
        tables |= {} if zeros.size == 1 else {"offsets": in_panels(-(zeros + shift))}
    return _multiply(x, codes, form, machine, tables)


def _integer_format(bits: int, machine: Machine) -> Format:
    op = next(x for x in machine.dots if bits < 8 or x != "dot_u7")
    return Format(op, bits, np.dtype("uint16") if op == "dot_pair" else INT32)


def _is_always(x: Node, value: int) -> bool:
    return isinstance(x.op, Constant) and bool(np.all(x.op.evaluate() == value))


def _shift(codes: Node, form: Format) -> int:
    """What is added to each code, to store it with or without a sign."""
    if dtypes.is_float(codes.dtype):
        return 0
    return ((codes.dtype == INT8) - form.is_signed) << (form.bits - 1)


def _multiply(
    x: Node, codes: Node, form: Format, machine: Machine, tables: dict[str, Node]
) -> Node:
    """The routine's result, for `x` of (rows, groups, group) and codes of (depth, columns)."""
    (rows, groups, group), columns = x.shape, codes.shape[1]
    words = ceil_div(group, form.depth)
    activations = resized(x.astype(form.activations), (rows, groups, words * form.depth))
    grouped = Reshape((groups, group, columns))(resized(codes, (groups * group, columns)))
    weights = _packed(grouped, form, machine)
    operands = {"activations": activations, "weights": weights} | tables
    is_exact = form.op != "mad" and not tables
    result = Type((rows, weights.shape[0] * weights.shape[-1]), INT32 if is_exact else FLOAT32)
    types = tuple(y.type for y in operands.values())
    (total,) = QuantizedGemm(types, (result,), tuple(operands), form).unpack(*operands.values())
    return resized(total, (rows, columns))


def _packed(codes: Node, form: Format, machine: Machine) -> Node:
    """Codes of (groups, group, columns) as words of (panels, groups, words, columns of a panel)."""
    parts = [_panels(codes, form.depth, term, machine) for term in range(form.depth)]
    if dtypes.is_float(codes.dtype):
        return parts[0]
    shift, mask = _shift(codes, form), (1 << form.bits) - 1
    if form.depth == 1:
        return (parts[0].astype(INT32) + shift).astype(form.word)
    fields = [((x.astype(INT32) + shift) & mask) << form.place(n) for n, x in enumerate(parts)]
    return reduce(operator.or_, fields).astype(form.word)


def _panels(x: Node, every: int, first: int, machine: Machine) -> Node:
    """Every so many rows of each group, with the columns cut into panels. Zeros fill the last."""
    (groups, group, columns), width = x.shape, PANEL_VECTORS * machine.lanes
    shape = ceil_div(columns, width), groups, ceil_div(group, every), width
    panel, g, row, column = each_index(4)
    at: list[Affine] = [g, row * every + first, panel * width + column]
    return view(x, shape, at)
