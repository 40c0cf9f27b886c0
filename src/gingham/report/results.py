"""What a report holds: parts, each of named tasks with a result, and the verdict on them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple


class Status(StrEnum):
    PASSED = "passed"
    TIMED = "timed"  # for comparison only, and not checked
    WRONG = "wrong"
    ERROR = "error"
    HUNG = "hung"
    CRASHED = "crashed"
    SKIPPED = "skipped"  # it does not apply, as with float64 on a device that has none
    UNFINISHED = "unfinished"  # stopped while it was still computing
    NOT_REACHED = "not reached"

    @property
    def is_failure(self) -> bool:
        return self in (Status.WRONG, Status.ERROR, Status.HUNG, Status.CRASHED)

    @property
    def is_open(self) -> bool:
        return self in (Status.UNFINISHED, Status.NOT_REACHED)


class Kind(StrEnum):
    TRAINING = "training"
    OPS = "ops"
    SPEED = "speed"


class Verdict(IntEnum):
    """The value is the command's exit status."""

    PASSED = 0
    FAILED = 1
    INCOMPLETE = 3  # nothing failed, but some checks were not made


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)


class Target(NamedTuple):
    """One of Gingham's devices, or the hardware that PyTorch is to use."""

    id: str
    name: str
    kind: str
    driver: str = ""
    memory: int = 0
    gpu: str | None = None  # such as "gpu:0": the card that it is a route to
    vendor_id: int = 0
    key: str = ""  # finds it in a child process, where the ids may have shifted
    features: Sequence[str] = ()  # what came of the trials of its subgroups and matrix unit


@dataclass
class Part:
    """One kind of work on one device."""

    kind: Kind
    target: Target
    results: dict[str, Result]  # by task, in the order of running
    is_checked: bool = True  # against `reference`
    is_pytorch: bool = False
    ran_on: str = ""  # PyTorch's own name for its device

    @property
    def label(self) -> str:
        if self.is_pytorch:
            return f"PyTorch on {self.target.gpu or 'cpu'}"
        return self.target.id

    @property
    def pending(self) -> list[str]:
        return [name for name, x in self.results.items() if x.status is Status.NOT_REACHED]

    @property
    def counts(self) -> Counter[Status]:
        return Counter(x.status for x in self.results.values())


@dataclass
class Report:
    machine: dict[str, str]
    routes: list[Target]
    unusable: list[tuple[str, str]]  # each device or driver that was left out, and why
    parts: list[Part]
    budget: float  # seconds
    only: tuple[str, ...] = ()
    seconds: float = 0.0
    running: str | None = None  # the task in hand
    is_interrupted: bool = False

    @property
    def failures(self) -> list[tuple[Part, str, Result]]:
        """PyTorch's failures say nothing of Gingham, and are not among them."""
        ours = [part for part in self.parts if not part.is_pytorch]
        return [(part, *x) for part in ours for x in part.results.items() if x[1].status.is_failure]

    @property
    def checks(self) -> Counter[Status]:
        """Those of ops and training. A timing that there was no time for leaves nothing open."""
        return sum((x.counts for x in self.parts if x.kind is not Kind.SPEED), Counter())

    @property
    def verdict(self) -> Verdict:
        if self.failures or not self.routes:
            return Verdict.FAILED
        has_passed = any(part.counts[Status.PASSED] for part in self.parts)
        is_open = any(status.is_open for status in self.checks)
        return Verdict.PASSED if has_passed and not is_open else Verdict.INCOMPLETE

    @property
    def summary(self) -> str:
        if not self.routes:
            return "No GPU could be checked, since no driver offers one that can be used."
        counts = Counter(result.status for _, _, result in self.failures)
        passed = sum(part.counts[Status.PASSED] for part in self.parts)
        failed = ", ".join(f"{n} {status}" for status, n in counts.items())
        sentences = [f"Checks: {passed} passed, {counts.total()} failed"]
        sentences[0] += f" ({failed})." if failed else "."
        if left := sum(n for status, n in self.checks.items() if status.is_open):
            sentences.append(f"Checks not made: {left}.")
        timings = [
            x for part in self.parts if part.kind is Kind.SPEED for x in part.results.values()
        ]
        if left := sum(x.status.is_open for x in timings):
            sentences.append(f"Timings not made: {left}.")
        return " ".join(sentences)

    def as_dict(self) -> dict[str, Any]:
        shown = ("id", "name", "kind", "driver", "memory", "gpu", "features")
        return {
            "verdict": self.verdict.name.lower(),
            "summary": self.summary,
            "interrupted": self.is_interrupted,
            "seconds": round(self.seconds, 1),
            "only": list(self.only),
            "machine": self.machine,
            "devices": [{name: getattr(x, name) for name in shown} for x in self.routes],
            "unusable": [{"name": name, "reason": reason} for name, reason in self.unusable],
            "parts": [
                {
                    "part": part.kind,
                    "device": part.label,
                    "ran_on": part.ran_on or None,
                    "results": [{"name": name, **asdict(x)} for name, x in part.results.items()],
                }
                for part in self.parts
            ],
        }
