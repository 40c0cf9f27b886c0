"""PyTorch on Gingham: the device "gingham", and a backend of that name for `torch.compile`.

PyTorch finds `backend` through its entry point. The device exists only after `install_device()`.
"""

from gingham.torch import versions

versions.warn_if_untested()
with versions.naming_untested_release():
    from gingham.torch.capture import backend

__all__ = ["backend", "install_device"]


def install_device() -> None:
    """Make "gingham" a device of PyTorch, so that `model.to("gingham")` works.

    Its tensors live on the device that Gingham has chosen. It also becomes `torch.accelerator`.
    Call this before any backward pass. Calling it again does nothing.
    """
    with versions.naming_untested_release():
        from gingham.torch.device.install import install

        install()
