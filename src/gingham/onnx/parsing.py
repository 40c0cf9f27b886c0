"""Bytes -> ModelProto, leaving the large weights where they are.

Parsed whole, a model's weights would be copied three times on their way to an array. So the fields
that lead to them are walked here, and protobuf is given the rest. Each such weight then says that
it lies in a side file, `ITSELF`, which stands for the model's own bytes.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from gingham.onnx.errors import ModelError
from gingham.onnx.functions import DEEPEST

ITSELF = ""
LARGEST_MODEL = 2**31 - 1  # bytes, as for any protobuf
SMALLEST_LEFT = 1 << 16  # bytes
MOST_WALKED = 100_000  # fields of one message. Protobuf is given any that follow
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5  # protobuf's wire types


def mapped(path: Path) -> memoryview:
    """A file's contents, which are read only where they are looked at."""
    with path.open("rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (ValueError, OSError):  # it is empty, or a pipe
            return memoryview(file.read(LARGEST_MODEL + 1))


def parse(data: memoryview, what: str) -> ModelProto:
    """The model in `data`. An error calls it `what`."""
    if len(data) > LARGEST_MODEL:
        raise ModelError(f"{what} is over 2 GiB, which no ONNX model is. Its side files may be.")
    proto = ModelProto()
    try:
        _merge(proto, data, 0, len(data))
    except (DecodeError, IndexError):
        proto.Clear()
    if proto.graph.output and proto.opset_import:
        return proto
    if bytes(data[:23]) == b"version https://git-lfs":
        raise ModelError(f"{what} is only a Git LFS pointer. Fetch the model with `git lfs pull`.")
    raise ModelError(
        f"{what} is not an ONNX model, or is damaged, cut short or nested more than {DEEPEST} "
        "deep. Download or export it again."
    )


def _leave_in_place(tensor: TensorProto, data: memoryview, start: int, end: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": ITSELF, "offset": start, "length": end - start}.items():
        tensor.external_data.add(key=key, value=str(value))


def _merge(message: Any, data: memoryview, start: int, end: int) -> None:
    """Parses `data[start:end]` into the message."""
    number, enter = _WAY_TO_WEIGHTS[type(message)]
    done = start
    for field, head, body, tail in _sized_fields(data, start, end):
        if field == number and tail - body >= SMALLEST_LEFT:
            message.MergeFromString(data[done:head])
            enter(message, data, body, tail)
            done = tail
    message.MergeFromString(data[done:end])


_WAY_TO_WEIGHTS: dict[type, tuple[int, Callable[..., None]]] = {
    ModelProto: (ModelProto.GRAPH_FIELD_NUMBER, lambda x, *at: _merge(x.graph, *at)),
    GraphProto: (
        GraphProto.INITIALIZER_FIELD_NUMBER,
        lambda x, *at: _merge(x.initializer.add(), *at),
    ),
    TensorProto: (TensorProto.RAW_DATA_FIELD_NUMBER, _leave_in_place),
}


def _sized_fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field that has a length: its number, where it and its contents start, and its end."""
    for _ in range(MOST_WALKED):
        if (head := at) >= end:
            return
        tag, at = _varint(data, at)
        if (kind := tag & 7) in (_FIXED_64, _FIXED_32):
            at += 8 if kind == _FIXED_64 else 4
        elif kind in (_VARINT, _SIZED):
            length, at = _varint(data, at)
            if kind == _SIZED:
                if at + length > end:
                    raise DecodeError
                yield tag >> 3, head, at, at + length
                at += length
        else:
            return


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for n in range(10):
        value |= (data[at + n] & 0x7F) << (7 * n)
        if data[at + n] < 0x80:
            return value, at + n + 1
    raise DecodeError
