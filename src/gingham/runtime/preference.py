"""Picks the default device and the route to each card, and gives the reason.

A hardware GPU is taken only once it has passed the self-test, which runs in a child process. A
verdict on its results is kept for as long as the driver and Gingham stay the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gingham import settings
from gingham.backends import hangs, progress
from gingham.backends.device import Device
from gingham.backends.driven import DrivenDevice
from gingham.runtime.cards import Card
from gingham.support import child
from gingham.support.disk_cache import DiskCache
from gingham.support.version import installed_version

PATIENCE = 10.0  # seconds for which the self-test may stand still
LONGEST = 240.0  # seconds in all: a software driver can take minutes to build its kernels

_cache = DiskCache(settings.cache_dir, "selftest")


class Verdict(NamedTuple):
    """The result of a device's self-test."""

    problem: str | None = None
    seconds: float | None = None  # for a training step, if it was timed


# Given a device, and whether its time is needed. None stands for a test that is yet to be run.
SelfTest: TypeAlias = Callable[[Device, bool], Verdict | None]


class Choice(NamedTuple):
    device: Device
    reason: str


def choose(cards: Sequence[Card], cpu: Device, self_test: SelfTest) -> Choice:
    """The first route of the first card that is fit to use, or else the cpu, with the reason."""
    objections: list[str] = []
    for card in cards:
        for route in quickest_first(card):
            if reason := _recommendation(route, card, cpu, self_test, objections):
                return Choice(route, "; ".join([reason, *objections]))
    return Choice(cpu, "; ".join(objections) or "no hardware GPU was found")


def _recommendation(
    route: DrivenDevice, card: Card, cpu: Device, self_test: SelfTest, objections: list[str]
) -> str | None:
    """The reason to take this route. If there is none, it adds to `objections`."""
    is_layered = route.identity.is_layered
    must_beat_cpu = card[0].is_integrated or is_layered
    passing, verdict = first_passing([route], objections, self_test, must_beat_cpu)
    if not passing:
        return None
    if not must_beat_cpu:
        return f"a discrete GPU{' that passed' if verdict else ', if it passes'} the self-test"
    what = "a GPU behind a translation layer" if is_layered else "an integrated GPU"
    if not verdict or not (rival := self_test(cpu, True)):
        return f"{what}, if it passes the self-test and beats cpu at it"
    if (speed_up := (rival.seconds or math.inf) / (verdict.seconds or math.inf)) > 1:
        return f"{what}, {speed_up:.1f} times as fast as cpu in the self-test"
    objections.append(f"{route.id} ({route.name}) was slower in the self-test")
    return None


def first_passing(
    routes: Card, objections: list[str], self_test: SelfTest, is_timed: bool = False
) -> tuple[DrivenDevice | None, Verdict | None]:
    """The first route that has not failed the self-test, and its verdict.

    What is wrong with the routes before it is added to `objections`.
    """
    for route in routes:
        verdict = self_test(route, is_timed)
        if not (verdict and verdict.problem):
            return route, verdict
        objections.append(f"{route.title} {verdict.problem}")
    return None, None


def quickest_first(routes: Card) -> Card:
    """A card's routes: the timed ones by speed, then the untimed, then translation layers."""

    def rank(route: DrivenDevice) -> tuple[bool, float]:
        return route.identity.is_layered, (known_verdict(route) or Verdict()).seconds or math.inf

    return sorted(routes, key=rank)


def verdict(device: Device, is_timed: bool = False) -> Verdict:
    """A device's self-test result. The test is run if none is cached."""
    if known := known_verdict(device, is_timed):
        return known
    news = f"checking {device.id} ({device.name}), once for each driver version"
    with progress.showing(lambda: news):
        return examine(device, is_timed)


def known_verdict(device: Device, is_timed: bool = False) -> Verdict | None:
    """A device's cached self-test result, if it has one.

    A self-test that hung or crashed is tried again after an hour, since the device may only have
    been busy.
    """
    known = _cache.get_json(key(device))
    if not known or (known["stopped"] and not hangs.has_hung(key(device))):
        return None
    result = Verdict(known["problem"], known["seconds"])
    return result if result.problem or result.seconds or not is_timed else None


def examine(device: Device, is_timed: bool) -> Verdict:
    """Run a device's self-test, whatever is cached, and cache the result."""
    settings.check()  # or the device would be blamed for a bad variable
    arguments = [device.id.partition(":")[0], key(device), *["timed"] * is_timed]
    reports, failure = child.run(
        "gingham.selftest", arguments, LONGEST, {"GINGHAM_TUNE": None}, PATIENCE
    )
    if has_stopped := bool(failure or not reports):
        result = Verdict(f"{failure or 'gives no answer'} in the self-test")
        hangs.note(key(device))
    elif "error" in reports[-1]:  # not kept: the device may only be full
        return Verdict(f"fails the self-test: {reports[-1]['error']}")
    else:
        result = Verdict(**reports[-1])
    _cache.put_json(key(device), result._asdict() | {"stopped": has_stopped})
    return result


def key(device: Device) -> str:
    """The cache key of a device under one version of its driver, the same in every process."""
    if isinstance(device, DrivenDevice):
        return ascii((installed_version(), *device.identity, *device.revision))
    return ascii((installed_version(), device.id, device.name, settings.threads()))
