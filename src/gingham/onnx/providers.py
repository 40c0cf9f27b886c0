"""From ONNX Runtime's execution providers to Gingham's devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gingham import settings
from gingham.backends.device import Device, DeviceError
from gingham.runtime import choice

CPU = "CPUExecutionProvider"
_ON_CPU = {f"{x}ExecutionProvider" for x in ("CPU", "Dnnl", "Xnnpack", "OpenVINO", "Azure", "ACL")}

Provider = str | tuple[str, Mapping[str, Any]]


def get_available_providers() -> list[str]:
    """What can be passed as `providers`, best first: the id of each GPU, then the CPU's name."""
    return [*[device.id for device in choice.gpus()], CPU]


def get_device() -> str:
    """ "GPU" if the default device is one, and otherwise "CPU"."""
    return "GPU" if choice.place().kind == "gpu" else "CPU"


def name_of(device: Device) -> str:
    """The provider that stands for a device."""
    return CPU if device.id == "cpu" else device.id


def choose(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]]) -> Device | None:
    """The first provider's device that exists, or None to leave the choice to Gingham.

    Libraries often fix the names of providers in their code. So an enclosing `gingham.device` or
    GINGHAM_DEVICE outranks those names, though not an id of Gingham's own.
    """
    problems: list[str] = []
    for n, provider in enumerate(providers):
        name, own = (
            (provider, options[n] if options else {}) if isinstance(provider, str) else provider
        )
        id = name
        if name.endswith("ExecutionProvider"):
            if choice.scoped() or settings.device():
                return None
            id = "cpu" if name in _ON_CPU else f"gpu:{own.get('device_id', 0)}"
        try:
            device = choice.find(id)
        except DeviceError as error:
            problems.append(f"{name}: {error}")
            continue
        if problems:
            reason = problems[0].splitlines()[0]
            settings.notify(f"using {device.id}, a later one of the providers. {reason}")
        return device
    if problems:
        raise DeviceError("\n".join(problems))
    return None
