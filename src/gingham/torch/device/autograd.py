"""Backward passes, and the device guard that autograd calls around each node.

PyTorch asks the guard for its type from C++ that may not throw, so any exception there aborts the
process. One that a hook has raised is still pending while C++ unwinds: the guard takes it, to be
raised when the pass returns. Ctrl-C is held back until then too.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch

from gingham.backends import interrupts
from gingham.torch.device import queue

_raise_if_pending = ctypes.PYFUNCTYPE(None)(("PyErr_Occurred", ctypes.pythonapi))
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class _State(threading.local):
    depth = 0  # of backward passes
    error: BaseException | None = None


_state = _State()


def answers() -> Iterator[Any]:
    """The guard's type, for ever. It takes away any exception that is pending.

    A function would not do: Python raises Ctrl-C as one starts, but never inside `yield from`.
    """
    while True:
        try:
            yield from map({None: _DEVICE_TYPE}.get, iter(_raise_if_pending, True))
        except GeneratorExit:
            return
        except BaseException as error:
            _state.error = error if _state.depth else None


class Guard(torch._C._acc.DeviceGuard):
    type_: Any = answers().__next__
    type_()


def run_backward(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a backward pass on this thread, which knows Gingham's device, and then the queue."""
    creates_graph = args[3] if len(args) > 3 else kwargs.get("create_graph")
    is_seam = not creates_graph and not _state.depth
    waiting = queue.current
    try:
        _state.depth += 1
        waiting.precedes_backward |= is_seam
        with torch.autograd.set_multithreading_enabled(False), interrupts.deferred():
            found = stock(*args, **kwargs)
    except SystemError:  # C++ has no exception left to report
        if _state.error is None:
            raise
    finally:
        _state.depth -= 1
        waiting.precedes_backward &= not is_seam
        error, _state.error = _state.error, None
    if error:
        raise error
    if is_seam:
        queue.end_phase_of_training()
    return found
