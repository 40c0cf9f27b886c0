"""The table from ONNX's ops to functions over `gingham.ops`.

A function's signature is its op's schema. Positional parameters are the inputs, and keyword-only
ones the attributes. An attribute that it does not name is refused, never ignored. An input's
annotation says in what form it arrives:

    Tensor    always as a tensor
    Operand   as an array if the whole node is being folded, so the function must suit both
    Array     as an array. If the device computes it, the model is cut there to read it back
    Value     as it is: an array, a tensor, a sequence or None

Where an older opset has an input as an attribute of the same name, it arrives as that input. The
keywords `outputs` and `context` are the number of outputs wanted and the `Context`. Several results
are a tuple.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gingham.onnx.errors import ModelError
from gingham.onnx.graphs import NOTHING, Operator, Step

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own ops

_TABLE: dict[tuple[str, str], dict[int, Operator]] = {}


def operator(function: Callable[..., Any], folds: bool = True, on_host: bool = False) -> Operator:
    """The row that a function's signature describes."""
    parameters = inspect.signature(function).parameters.values()
    inputs = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
    return Operator(
        function,
        {p.name: p.annotation.removesuffix(" | None") for p in inputs},
        sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in inputs),
        any(p.kind == p.VAR_POSITIONAL for p in inputs),
        {p.name: p.default is p.empty for p in parameters if p.kind == p.KEYWORD_ONLY},
        folds,
        on_host,
    )


def lowers(
    *names: str, since: int = 1, domain: str = "", folds: bool = True, on_host: bool = False
) -> Callable[[F], F]:
    """Decorator: the function is these ops, from opset `since` until another takes over."""

    def register(function: F) -> F:
        row = operator(function, folds, on_host)
        for name in names:
            _TABLE.setdefault((domain, name), {})[since] = row
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    """The op as it is in this opset."""
    versions = _TABLE.get((domain, name), {})
    return versions.get(max([since for since in versions if since <= opset], default=0))


def title(domain: str, name: str) -> str:
    """An op's full name, quoted unless it is plain."""
    text = f"{domain}.{name}" if domain else f"{name}"
    return text if text.replace(".", "_").isidentifier() else repr(text)


def absence(domain: str, name: str, opset: int) -> str:
    """How to name an op that is not in the table."""
    return title(domain, name) + (f" of opset {opset}" if (domain, name) in _TABLE else "")


def check(step: Step) -> Iterator[str]:
    """What the step uses that its function lacks. A step that no op could be is an error."""
    row = step.operator
    missing = [k for k, needed in row.attributes.items() if needed and k not in step.attributes]
    if missing := [name for name in missing if name != "context"]:
        raise ModelError(f"The attribute {missing[0]} is missing from {step}.")
    if len(step.inputs) < row.required:
        raise ModelError(f"There must be {row.required} inputs to {step}, not {len(step.inputs)}.")
    if not row.is_variadic and any(x != NOTHING for x in step.inputs[len(row.inputs) :]):
        yield f"{step.op_type} with more than {len(row.inputs)} inputs"
    for name in step.attributes.keys() - (row.attributes.keys() - {"context"}):
        yield f"{step.op_type} with the attribute {name!r}"


def one_of(name: str, value: Any, choices: dict[Any, Any]) -> Any:
    """What `choices` holds for an attribute's value."""
    if value not in choices:
        raise ModelError(f"Its {name} is {value!r}, and not one of {', '.join(map(str, choices))}.")
    return choices[value]
