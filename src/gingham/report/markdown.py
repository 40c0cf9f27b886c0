"""A report as Markdown. Whatever a driver said stands in a code block, where it is not markup."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gingham.report import speed
from gingham.report.results import Kind, Part, Report, Result, Status

MOST_DETAILS = 25  # failures of one part that are shown in full; an issue has room for 64 KiB
_COUNTED = [x for x in Status if x is not Status.TIMED]


def render(report: Report) -> str:
    sections = [_opening(report), _machine(report), _checks(report), _speed(report), _notes(report)]
    return "\n\n".join(block for section in sections for block in section) + "\n"


def _opening(report: Report) -> Iterator[str]:
    yield "# Gingham report"
    yield f"**{report.summary}**"
    if report.running:
        yield "This report is not finished. If it has ended, it was killed in this task:"
        yield _code(report.running)
    elif report.is_interrupted:
        yield f"It was interrupted after {report.seconds:.0f} s."
    elif report.routes:
        yield f"It took {report.seconds:.0f} s, with a budget of {report.budget:.0f} s."
    if report.only:
        yield "Only some of the tasks were asked for, with `--only`."


def _machine(report: Report) -> Iterator[str]:
    lines = [f"{name}: {fact}" for name, fact in report.machine.items()]
    for x in report.routes:
        facts = filter(None, [x.gpu or x.kind, f"{x.memory / 2**30:.1f} GiB", x.driver])
        lines.append(f"{x.id}: {x.name} ({', '.join(facts)})")
        lines += [f"  {note}" for note in x.features]
    yield "## Machine"
    yield _code("\n".join(lines))
    if report.unusable:
        yield "These were found, but cannot be used:"
        yield _code("\n".join(f"{name}: {reason}" for name, reason in report.unusable))


def _checks(report: Report) -> Iterator[str]:
    if not (parts := [part for part in report.parts if part.is_checked]):
        return
    yield "## Checks against the reference"
    shown = [x for x in _COUNTED if x is Status.PASSED or any(p.counts[x] for p in parts)]
    rows = [[x.label, x.kind, *[str(x.counts[status]) for status in shown]] for x in parts]
    yield _table(["Device", "Part", *[x.capitalize() for x in shown]], rows)
    for part in report.parts:
        if not part.is_pytorch and (failures := _grouped(part, lambda x: x.is_failure)):
            yield f"### Failures: {part.kind} on {part.label}"
            yield _code(failures)
    for part in parts:
        if part.kind is Kind.TRAINING and (runs := _grouped(part, lambda x: x is Status.PASSED)):
            yield f"### Training that passed on {part.label}"
            yield _code(runs)


def _speed(report: Report) -> Iterator[str]:
    if not (parts := [part for part in report.parts if part.kind is Kind.SPEED]):
        return
    yield "## Speed"
    tables: list[tuple[str, Iterable[str], Callable[[dict[str, float]], str]]] = [
        ("GFLOP/s", speed.STACKS, lambda x: _number(x["gflops"])),
        (
            "Milliseconds for a step (seconds for the first)",
            [name for name in speed.TASKS if name not in speed.STACKS],
            lambda x: f"{_number(1e3 * x['step_seconds'])} ({x['first_step_seconds']:.1f})",
        ),
    ]
    for title, names, figure in tables:
        asked = [name for name in names if name in parts[0].results]
        if rows := [[name, *[_cell(x.results[name], figure) for x in parts]] for name in asked]:
            yield _table([title, *[part.label for part in parts]], rows)
    if used := [f"{part.label}: {part.ran_on}" for part in parts if part.ran_on]:
        yield _code("\n".join(used))
    if not any(part.is_pytorch for part in parts):
        yield "PyTorch is not installed, so it was not timed."


def _notes(report: Report) -> Iterator[str]:
    """All that is neither a pass nor a failure of ours."""
    for part in report.parts:

        def is_noted(status: Status, is_ours: bool = not part.is_pytorch) -> bool:
            is_left = status.is_open or status is Status.SKIPPED
            return is_left or (status.is_failure and not is_ours)

        if notes := _grouped(part, is_noted):
            yield f"## Not done: {part.kind} on {part.label}"
            yield _code(notes)
    if not report.running and any(part.pending for part in report.parts):
        yield "`--minutes` allows more time, and `--only NAME` runs the tasks that it names."


def _grouped(part: Part, is_wanted: Callable[[Status], bool]) -> str:
    """Tasks with the same status and detail are listed together."""
    groups = defaultdict(list)
    for name, result in part.results.items():
        if is_wanted(result.status):
            groups[result.status, result.detail].append(name)
    lines = []
    for n, ((status, detail), names) in enumerate(groups.items()):
        lines += [f"{status.upper()}  {name}" for name in names]
        shown = detail.splitlines()[: None if n < MOST_DETAILS else 1]
        lines += [f"    {line}" for line in shown]
    return "\n".join(lines)


def _cell(result: Result, figure: Callable[[dict[str, float]], str]) -> str:
    if not result.figures:
        return result.status
    return figure(result.figures) + (", **wrong**" if result.status is Status.WRONG else "")


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Only for our own words and numbers, since nothing is escaped."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _code(text: str) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}text\n{text}\n{fence}"
