"""A report before any work is done: the machine, the routes to check, and the parts to run."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata, util
from typing import Any

from gingham import settings
from gingham.backends import hangs
from gingham.backends.device import Device, DeviceError
from gingham.backends.driven import DrivenDevice
from gingham.backends.gpu.device import GpuDevice
from gingham.report import worker
from gingham.report.privacy import scrubbed
from gingham.report.results import Kind, Part, Report, Result, Status, Target
from gingham.runtime import choice, inventory, preference
from gingham.support import child

MINUTES_FOR_A_ROUTE, MINUTES_FOR_COMPARISONS = 5.0, 2.0
PACKAGES = ("gingham", "keras", "numpy", "llvmlite", "pyopencl", "wgpu", "torch")
BUSY = 1.5  # times as many running threads as cores


class PlanError(ValueError):
    """There is nothing to report on."""


def make(device: str | None, minutes: float | None, only: Sequence[str] = ()) -> Report:
    """With no device, for every route to every hardware GPU. No route is refused for a fault."""
    settings.check()  # or the device would be blamed for a bad variable
    chosen = {kind: _selected(kind, only) for kind in Kind}
    for text in only:
        if not any(_selected(kind, [text]) for kind in Kind):
            raise PlanError(f"No check or timing has {text!r} in its name. Try 'ops' or 'lenet'.")
    hangs.forget()
    devices, apis = _devices(device)
    routes = [_target(x) for x in devices]
    unusable = [(scrubbed(name), scrubbed(why)) for name, why in inventory.unusable(apis)]
    budget = 60 * (minutes or MINUTES_FOR_A_ROUTE * len(routes) + MINUTES_FOR_COMPARISONS)
    return Report(_machine(), routes, unusable, _parts(routes, chosen), budget, tuple(only))


def _selected(kind: Kind, only: Sequence[str]) -> list[str]:
    """The tasks that have one of these texts in their names, or all if the part is named."""
    texts = [text.strip().lower() for text in only]
    is_whole = not texts or kind in texts
    texts = [text for text in texts if text not in list(Kind)]  # "ops" is also in "loops"
    return [x for x in worker.tasks(kind) if is_whole or any(text in x.lower() for text in texts)]


def _devices(id: str | None) -> tuple[Sequence[Device], Sequence[str]]:
    """And the APIs that were asked. If a driver was found but is of no use, that is the report."""
    if id is None or id.strip().lower() in ("gpu", "gpu:0"):
        cards = choice.all_cards()
        if not cards and not inventory.unusable():
            raise PlanError(_no_gpu())
        return [x for card in (cards[:1] if id else cards) for x in card], inventory.APIS
    try:
        routes = choice.routes(id)
    except DeviceError as error:
        raise PlanError(str(error)) from None
    if choice.REFERENCE in routes:
        raise PlanError("reference cannot be compared with itself. Name another device.")
    api = routes[0].id.partition(":")[0]
    return routes, [x for x in inventory.APIS if x == api or routes[0].kind == "gpu"]


def _no_gpu() -> str:
    others = [f"  gingham report --device {x.id}  ({x.name})" for x in inventory.devices()]
    return "\n".join(
        [
            "No hardware GPU was found. If this machine has one, `gingham doctor` says what is "
            "missing. To check a device that computes on the processor, name it:",
            *others,
            "  gingham report --device cpu",
        ]
    )


def _target(device: Device) -> Target:
    target = Target(device.id, scrubbed(device.name), device.kind, memory=device.memory)
    if not isinstance(device, DrivenDevice):
        return target
    cards = enumerate(choice.all_cards() if device.kind == "gpu" else [])
    return target._replace(
        driver=scrubbed(device.driver),
        gpu=next((f"gpu:{n}" for n, card in cards if device in card), None),
        vendor_id=device.identity.vendor_id,
        key=preference.key(device),
        features=[*map(scrubbed, device.feature_notes())] if isinstance(device, GpuDevice) else [],
    )


def _parts(routes: Sequence[Target], tasks: dict[Kind, list[str]]) -> list[Part]:
    """Every check comes before any timing."""

    def part(kind: Kind, target: Target, **options: Any) -> Part:
        return Part(kind, target, dict.fromkeys(tasks[kind], Result(Status.NOT_REACHED)), **options)

    parts = [part(kind, route) for kind in Kind for route in routes]
    if any(route.kind != "cpu" for route in routes):
        parts.append(part(Kind.SPEED, _target(choice.cpu()), is_checked=False))
    if util.find_spec("torch"):
        cards = {route.gpu: route for route in reversed(routes)}  # the first route to each
        for route in reversed(cards.values()):
            parts.append(part(Kind.SPEED, route, is_checked=False, is_pytorch=True))
    return [x for x in parts if x.results]


def _machine() -> dict[str, str]:
    cpu, versions = choice.cpu(), []
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    facts = {
        "system": platform.platform(),
        "processor": cpu.name,
        "memory": f"{cpu.memory / 2**30:.1f} GiB",
        "python": platform.python_version(),
        "packages": ", ".join(versions),
    }
    if settings.lowers_webgpu_limits():
        facts["webgpu limits"] = "lowered to the defaults"
    if (crowding := child.crowding()) > BUSY:
        facts["load"] = f"busy at the start, with {crowding:.1f} or more threads for each core"
    return {name: scrubbed(fact) for name, fact in facts.items()}
