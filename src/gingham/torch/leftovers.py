"""Work that `torch.compile` does not capture, and so leaves to eager PyTorch on the host.

Dynamo tells a backend nothing of it. So while a compiled function runs for a device with memory of
its own, we watch for ops that compute on the host, and treat each as a host op.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._dynamo import config, eval_frame
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from gingham import activity
from gingham.runtime import choice, execute
from gingham.torch import recurrent

_LAYERS = re.compile(r"mm$|conv|attention|transformer|rnn|embedding|_norm$|softmax|pool")


class _Watcher(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _computes(op) and any(map(_is_host_array, pytree.tree_leaves(args))):
            name = str(op.overloadpacket)
            execute.permit_host_op(f"{name}, which torch.compile left to eager,", choice.place())
            activity.count_host_op(name)
        return op(*args, **(kwargs or {}))


@functools.cache
def _computes(op: Any) -> bool:
    """Whether an op does arithmetic, and does not only make, move or look at a tensor."""
    if not isinstance(op, OpOverload) or op.overloadpacket is torch.ops.aten.clone:
        return False
    is_tagged = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    return is_tagged or bool(_LAYERS.search(op.overloadpacket.__name__))


def _is_host_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_cpu and x.numel() > 1


def _is_watching() -> bool:
    return any(isinstance(mode, _Watcher) for mode in _get_current_dispatch_mode_stack())


def _watching() -> AbstractContextManager[Any]:
    return nullcontext() if choice.place().shares_host_memory or _is_watching() else _Watcher()  # type: ignore[no-untyped-call]


def unwatched() -> AbstractContextManager[Any]:
    """A block for our own work, which counts its host ops itself."""
    return _disable_current_modes() if _is_watching() else nullcontext()


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with its leftovers watched. Dynamo captures recurrent layers inside it."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with config.patch(allow_rnn=True), recurrent.kept_whole(), _watching():
            return function(*args, **kwargs)

    return run


@functools.cache
def hook_into_dynamo(backend: Callable[..., Any]) -> None:
    """Wrap what `torch.compile` returns for `backend`. Other backends are not affected."""
    decorate, find = eval_frame.OptimizeContext.__call__, eval_frame.OptimizedModule.__getattr__

    def is_ours(context: Any) -> bool:
        callback = getattr(context, "callback", None)
        given = eval_frame.innermost_backend(callback) if callable(callback) else None
        return getattr(given, "compiler_fn", given) is backend

    def compile(context: Any, target: Any) -> Any:
        compiled = decorate(context, target)
        is_function = isinstance(compiled, types.FunctionType)  # a module's `forward` comes too
        return _watched(compiled) if is_function and is_ours(context) else compiled

    def get_attribute(compiled: Any, name: str) -> Any:
        """A compiled module's `generate` is the original's, which calls no compiled code."""
        found = find(compiled, name)
        if not isinstance(found, types.MethodType) or torch.compiler.is_compiling():
            return found
        return _watched(found) if is_ours(vars(compiled).get("dynamo_ctx")) else found

    eval_frame.OptimizeContext.__call__ = compile  # type: ignore[method-assign, assignment]
    eval_frame.OptimizedModule.__getattr__ = get_attribute  # type: ignore[method-assign]
