"""`gingham devices`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from gingham.cli.doctor import json_option, show

if TYPE_CHECKING:
    from gingham.backends.device import Device


def say(text: str, *, err: bool = False) -> None:
    """For text that drivers and files have a say in."""
    from gingham.doctor.text import printable

    show(printable(text), err=err)


@contextmanager
def explaining_errors() -> Iterator[None]:
    from gingham.backends.device import DeviceError
    from gingham.doctor.text import printable
    from gingham.settings import VariableError

    try:
        yield
    except (DeviceError, VariableError) as error:
        raise click.ClickException(printable(str(error))) from None


@click.command()
@json_option
@explaining_errors()
def devices(as_json: bool) -> None:
    """List the devices, say which is the default, and why any that were found cannot be used."""
    from gingham import settings
    from gingham.backends import hangs
    from gingham.backends.gpu.device import GpuDevice
    from gingham.runtime import choice

    hangs.forget()
    for sentence in settings.misspellings():
        say(f"Warning: {sentence}", err=True)
    usable, default = _entries(), _default()
    if as_json:
        unusable = [x._asdict() for x in choice.unusable()]
        listing = {"devices": usable, "unusable": unusable, "default": default}
        click.echo(json.dumps(listing, indent=2))
        return
    rows = [("Id", "Kind", "Memory", "Name"), *map(_row, usable)]
    width = max(len(row[0]) for row in rows)
    for id, kind, memory, name in rows:
        say(f"{id:<{width}}  {kind:<8}  {memory:>10}  {name}")
    if cards := [x for x in choice.devices() if isinstance(x, GpuDevice) and x.kind == "gpu"]:
        say("\nSubgroups and matrix units")
    for line in (f"  {x.id} {note}" for x in cards for note in x.feature_notes()):
        say(line)
    if choice.unusable():
        say("\nNot usable")
    for name, reason in choice.unusable():
        say(f"  {name}: {reason}")
    if not choice.gpus():
        say("\nNo hardware GPU can be used. If this machine has one, `gingham doctor` says why.")
    if default["id"]:
        say(f"\nThe default is {default['id']}: {default['reason']}.")
    else:
        say(f"\nThere is no default device. {default['reason']}")


def _entries() -> list[dict[str, Any]]:
    """The routes to a card come together, after the one that its `gpu:N` takes."""
    from gingham.backends.driven import DrivenDevice
    from gingham.runtime import choice, preference

    def entry(device: Device, gpu: str | None = None, main: Device | None = None) -> dict[str, Any]:
        verdict = preference.known_verdict(device)
        return {
            "id": device.id,
            "name": device.name,
            "kind": device.kind,
            "memory": device.memory,
            "gpu": gpu,
            "same_card_as": main and main.id,
            "driver": device.driver if isinstance(device, DrivenDevice) else None,
            "problem": verdict and verdict.problem,
            **_features(device),
        }

    cpu, *others = [entry(x) for x in choice.devices() if x.kind != "gpu"]
    hardware = []
    for n, (main, card) in enumerate(zip(choice.gpus(), choice.all_cards(), strict=True)):
        hardware.append(entry(main, f"gpu:{n}"))
        hardware += [entry(x, f"gpu:{n}", main) for x in card if x is not main]
    return [cpu, *hardware, *others]


def _features(device: Device) -> dict[str, Any]:
    """A hardware GPU's subgroups and matrix unit. Each is tried now, unless it has been before."""
    from gingham.backends.gpu.device import GpuDevice

    if not (isinstance(device, GpuDevice) and device.kind == "gpu"):
        return {"subgroups": None, "matrix_unit": None}
    subgroups, unit = device.verdicts["subgroups"], device.verdicts["matrix_unit"]
    sizes = {"size": device.limits.subgroups and device.limits.subgroups.size}
    name = next((x.name for x in device.offered_matrix_units), None)
    return {
        "subgroups": sizes | {"problem": subgroups.problem} if device.offered_subgroups else None,
        "matrix_unit": name and {"name": name, "speedup": unit.speedup, "problem": unit.problem},
    }


def _row(entry: dict[str, Any]) -> tuple[str, str, str, str]:
    remarks = f" ({entry['driver']})" if entry["driver"] else ""
    remarks += f": it {entry['problem']}" if entry["problem"] else ""
    if entry["same_card_as"]:
        return f"  or {entry['id']}", "", "", f"the same card{remarks}"
    id = f"{entry['id']}, {entry['gpu']}" if entry["gpu"] else entry["id"]
    return id, entry["kind"], f"{entry['memory'] / 2**30:.1f} GiB", entry["name"] + remarks


def _default() -> dict[str, str | None]:
    from gingham.backends.device import DeviceError
    from gingham.runtime import choice

    try:
        device, reason = choice.foresee()
    except DeviceError as error:
        return {"id": None, "reason": str(error)}
    return {"id": device.id, "reason": reason}
