"""PyTorch on Gingham: the device "gingham", and a backend of that name for `torch.compile`.

PyTorch finds `backend` through its entry point. The device exists only after `install_device()`.
"""

from typing import TYPE_CHECKING, Any

from gingham.torch import versions

versions.warn_if_untested()
with versions.naming_untested_release():
    from gingham.torch import leftovers
    from gingham.torch.capture import backend as _backend

if TYPE_CHECKING:
    from gingham.torch.capture import backend

__all__ = ["backend", "install_device"]


def __getattr__(name: str) -> Any:
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with versions.naming_untested_release():
        leftovers.hook_into_dynamo(_backend)  # only now: importing changes nothing
    return _backend


def install_device() -> None:
    """Make "gingham" a device of PyTorch, so that `model.to("gingham")` works.

    Its tensors live on the device that Gingham has chosen. It also becomes `torch.accelerator`.
    Calling it again does nothing.
    """
    with versions.naming_untested_release():
        from gingham.torch.device.install import install

        install()
