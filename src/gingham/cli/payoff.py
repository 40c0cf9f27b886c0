"""`gingham payoff`."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gingham.cli.bench import input_shape_option
from gingham.cli.doctor import WrongUse, json_option, show
from gingham.doctor.text import printable
from gingham.payoff import hardware
from gingham.support import files

if TYPE_CHECKING:
    from gingham.payoff.results import Study

LARGEST_BATCH = 1 << 20
MOST_BATCH_SIZES = 32
WIDTH = 100

_BATCH_SIZE = click.IntRange(1, LARGEST_BATCH)


def _sizes(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    parts = re.findall(r"[^,\s]+", text)
    if not 1 <= len(parts) <= MOST_BATCH_SIZES:
        raise click.BadParameter(f"give 1 to {MOST_BATCH_SIZES} sizes, such as 1,32,256.")
    return [_BATCH_SIZE.convert(part, option, context) for part in parts]


@click.command()
@click.argument("model", required=False, metavar="NAME|MODEL")
@click.option("--gpu", "gpus", multiple=True, metavar="NAME", help='Estimate a card: "RTX 3060".')
@click.option("--cpu", "cpus", multiple=True, metavar="NAME", help="Estimate a processor: i7-3770.")
@click.option("--list", "lists", is_flag=True, help="List the cards and processors, and stop.")
@click.option(
    "--os",
    "system",
    type=click.Choice(list(hardware.SYSTEMS), case_sensitive=False),
    default=hardware.this_system,
    help="Whose vendor stacks to estimate. By default, this system's.",
)
@input_shape_option
@click.option(
    "--train/--predict",
    "trains",
    default=None,
    help="By default it trains with --epochs, a compiled file, or a small model such as lenet.",
)
@click.option("--batch-size", type=_BATCH_SIZE, help="The one to answer for.")
@click.option(
    "--batch-sizes",
    default="1,4,16,64,256,1024",
    show_default=True,
    callback=_sizes,
    metavar="SIZES",
    help="The others to try.",
)
@click.option("--examples", type=click.IntRange(1, 10**12), help="In the data set.")
@click.option("--epochs", type=click.IntRange(1, 10**6), help="Passes over those examples.")
@click.option("--device", "devices", multiple=True, metavar="ID", help="Measure only these.")
@click.option("--no-measure", is_flag=True, help="Only estimate.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 86_400),
    default=20,
    show_default=True,
    help="About how long to measure each device for.",
)
@click.option(
    "--html",
    "page_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write a self-contained page with the chart.",
)
@json_option
def payoff(
    gpus: tuple[str, ...],
    cpus: tuple[str, ...],
    lists: bool,
    devices: tuple[str, ...],
    no_measure: bool,
    page_path: Path | None,
    as_json: bool,
    **asked: Any,
) -> None:
    """Say whether a GPU pays off for a model: one that is here, or one that you might buy.

    The model is a name that `gingham bench` knows, or a .keras, .h5 or .onnx file.
    """
    if lists:
        _list(as_json)
        return
    if not asked["model"]:
        raise click.UsageError("Name a model, such as lenet or model.keras.")
    if asked["epochs"] and not asked["examples"]:
        raise click.UsageError("--epochs needs --examples, the size of the data set.")
    if no_measure and (devices or not (gpus or cpus)):
        raise click.UsageError("--no-measure goes with --gpu or --cpu, and without --device.")
    page_path = page_path and _writable(page_path, asked["model"])

    from gingham import settings
    from gingham.backends.device import DeviceError
    from gingham.payoff import answer, study
    from gingham.payoff.results import Question
    from gingham.verify import ModelError

    try:
        settings.check()
        cards = [hardware.find(name, hardware.cards()) for name in gpus]
        processors = [hardware.find(name, hardware.processors()) for name in cpus]
        rows: list[hardware.Card | hardware.Processor] = [*cards, *processors]
        measured = () if no_measure else devices or None
        found = study.run(Question(**asked, devices=measured, hardware=list(dict.fromkeys(rows))))
    except (hardware.PayoffError, ModelError, DeviceError, settings.VariableError) as error:
        raise WrongUse(printable(str(error))) from None

    if as_json:
        click.echo(json.dumps(answer.document(found), indent=2))
    else:
        _print(found)
    if page_path:
        _write_page(found, page_path)
    if not any(series.points for series in found.series):
        raise click.ClickException("Nothing could be measured or estimated.")


def _writable(path: Path, model: str) -> Path:
    """The page's path, checked now and not after minutes of measuring."""
    path = files.expanded(path)
    if path.suffix.lower() in (".keras", ".h5", ".hdf5", ".onnx") or path == files.expanded(model):
        raise WrongUse(f"--html names the page to write, and {path} looks like a model.")
    try:
        if not path.parent.is_dir():
            raise WrongUse(f"--html: there is no folder {path.parent}.")
        if not path.exists():
            files.try_writing_in(path.parent)
    except OSError as error:
        raise WrongUse(f"--html: {path} cannot be written: {error.strerror}.") from None
    return path


def _write_page(found: Study, path: Path) -> None:
    from gingham.payoff import page

    try:
        path.write_text(page.html(found), "utf-8", errors="replace")
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error.strerror}.") from None
    show(f"Wrote {path}", err=True)


def _print(found: Study) -> None:
    from gingham.payoff import answer

    blocks = [f"{answer.title(found)}."]
    blocks += [textwrap.fill(x, WIDTH, break_on_hyphens=False) for x in answer.paragraphs(found)]
    blocks += [f"{answer.label(x)}\n{_columns(answer.table(x))}" for x in found.series]
    blocks.append("\n".join(answer.notes(found)))
    show(printable("\n\n".join(filter(None, blocks))))


def _columns(rows: list[list[str]]) -> str:
    """Rows of cells as aligned text. A row's last cell may be of any length."""
    widths = [max(len(row[n]) for row in rows if row[n + 1 :]) for n in range(len(rows[0]) - 1)]
    return "\n".join("  ".join(["", *map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)


def _list(as_json: bool) -> None:
    cards, processors = hardware.cards(), hardware.processors()
    if as_json:
        tables = {"cards": [*map(asdict, cards)], "processors": [*map(asdict, processors)]}
        click.echo(json.dumps(tables, indent=2))
        return
    for option, table in (("--gpu", cards), ("--cpu", processors)):
        rows = [[option, "GFLOP/s", "GB/s", "GiB", "Also called"]]
        for x in table:
            memory = f"{x.memory:g}" if isinstance(x, hardware.Card) else ""
            figures = f"{x.gflops:,.0f}", f"{x.bandwidth:,.0f}", memory
            rows.append([x.name + " *" * bool(x.assumed), *figures, ", ".join(x.aliases)])
        show("\n".join(map(str.rstrip, _columns(rows).splitlines())) + "\n")
    show("* Some figures are not confirmed. --json says which, and gives each row's source.")
