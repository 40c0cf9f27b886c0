"""PyTorch's products with quantized weights, which torchao's CPU layouts call."""

from functools import cache

import torch

from gingham import ops
from gingham.graph.dtypes import FLOAT32
from gingham.ops import quantized
from gingham.torch.aten.table import lowers
from gingham.torch.values import Value
from gingham.tracing.tensor import Tensor


@lowers("_int_mm")
def integer_product(a: Value, b: Value) -> Tensor:
    return quantized.integer_matmul(a.logical, b.logical)


@lowers("_weight_int8pack_mm")
def int8_product(x: Value, weight: Value, scales: Value) -> Tensor:
    return quantized.weight_only_matmul(x.logical, weight.in_order((1, 0)), scales.logical)


@lowers("_weight_int4pack_mm_for_cpu")
def int4_product(x: Value, packed: Value, group: int, tables: Value) -> Tensor:
    """A weight is `(code - 8) * scale + offset`, and `tables` is (groups, columns, those two)."""
    rows, (scales, offsets) = x.logical.astype(FLOAT32), ops.unstack(tables.logical, axis=2)
    codes = _unpacked(packed.logical)
    scaled = quantized.weight_only_matmul(rows, codes, scales, 8, bits=4, group_size=group)
    sums = ops.sum(rows.reshape(x.shape[0], x.shape[1] // group, group), 2)
    return scaled + sums @ offsets.astype(FLOAT32)


def _unpacked(packed: Tensor) -> Tensor:
    """The codes as (depth, columns). They are stored in panels, of which the last may be short."""
    (columns, half_depth), (width, is_halved) = packed.shape, _int4_layout()
    depth, whole, parts = 2 * half_depth, columns - columns % width, []
    for start, stop in (0, whole), (whole, columns):
        if start < stop:
            panel = min(width, stop - start)
            codes = quantized.unpack_bits(packed[start:stop], 4).reshape(-1, depth, panel // 2, 2)
            order = (1, 0, 3, 2) if is_halved and panel == width else (1, 0, 2, 3)
            parts.append(ops.transpose(codes, order).reshape(depth, stop - start))
    return ops.concatenate(parts, 1) if parts[1:] else parts[0]


@cache
def _int4_layout() -> tuple[int, bool]:
    """A panel's columns, and whether a byte pairs its two halves rather than two neighbours.

    Both depend on the processor and on how PyTorch was built, so it is given something to pack.
    """
    codes = torch.zeros((128, 2), dtype=torch.int32, device="cpu")
    codes[1, 0], codes[:, 1] = 1, 15
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
    return 2 * packed.index(0xFF), packed[0] == 0
