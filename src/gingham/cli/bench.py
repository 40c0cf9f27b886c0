"""`gingham bench`. It also takes every command line that plaidbench 0.7 took."""

from __future__ import annotations

import json
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gingham.cli.devices import say
from gingham.cli.doctor import WrongUse, json_option, show_progress
from gingham.doctor.text import printable
from gingham.support import files

if TYPE_CHECKING:
    from gingham.bench.jobs import Options
    from gingham.bench.report import Outcome

FRONTENDS = ("keras", "ops")
PLAIDBENCH_EXAMPLES = 1024
BLANKET_EXAMPLES = 256
_COUNT = click.IntRange(1, 10**9)

input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[INPUT=]SIZES",
    help="One example's shape, such as 224,224,3, where a file leaves it open. One for each input.",
)


def _ignored(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        say(f"gingham: {option.opts[0]} was for plaidbench, and has no effect.", err=True)


def _refused(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        raise WrongUse(f"{option.opts[0]} is not a backend of Keras. See --backend.")


def _plaidbench_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that only plaidbench's old command lines need."""
    unused: dict[str, Any] = {"expose_value": False, "callback": _ignored}
    options: dict[str, dict[str, Any]] = {
        "--epochs": {"type": _COUNT, "expose_value": False},  # --examples counts over all of them
        "--kernel-timing/--no-kernel-timing": {"default": True},
        "--large-ops/--no-large-ops": {"default": True},
        "--tensorflow --tf only_tensorflow": {"is_flag": True},
        "--plaid --plaid-edsl": {"is_flag": True, "expose_value": False},
        "-v --verbose": {"count": True, "expose_value": False},
        "--fix-learn-phase/--no-fix-learn-phase": {"expose_value": False},  # it always is
        "--tvm": unused | {"is_flag": True, "callback": _refused},
        "--tc": unused | {"is_flag": True, "callback": _refused},
    }
    for name in ("callgrind", "cuda-profile", "tc-autotune"):
        options[f"--{name}/--no-{name}"] = unused
    for name in ("tile", "tvm-driver", "tc-cachedir", "tc-at-generations", "tc-at-population"):
        options[f"--{name}"] = unused
    for names, settings in options.items():
        command = click.option(*names.split(), hidden=True, **settings)(command)
    return command


@click.command()
@click.argument("names", nargs=-1, metavar="NAME|MODEL.keras...")
@click.option("--train/--no-train", help="Time training, and not inference.")
@click.option("--device", "device_id", metavar="ID", help="Such as cpu, gpu or opencl:0.")
@click.option("--batch-size", type=_COUNT, metavar="N", help="By default, the model's usual one.")
@click.option("-n", "--examples", type=_COUNT, metavar="N", help="By default, 3 seconds' worth.")
@input_shape_option
@click.option(
    "--backend",
    "peers",
    multiple=True,
    type=click.Choice(
        ["gingham", "jax", "onnxruntime", "tensorflow", "torch"], case_sensitive=False
    ),
    help="Time this backend of Keras too, or ONNX Runtime. It may be repeated.",
)
@click.option("--profile", is_flag=True, help="Show time and GFLOP/s by layer.")
@click.option("--fp16/--no-fp16", help="Compute a named model in float16.")
@click.option("--check/--no-check", "checks", default=True, help="Compare with the reference.")
@click.option("--warmup/--no-warmup", default=True, help="Run 32 examples before timing.")
@click.option(
    "--timeout-secs",
    "timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    metavar="SECONDS",
    help="Time fewer examples, if they would take longer than this.",
)
@click.option(
    "--results",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for result.json and result.npy.",
)
@click.option("--blanket-run", is_flag=True, help="All of plaidbench's, at four batch sizes.")
@click.option("--print-stacktraces/--no-print-stacktraces", help="Show an error's traceback.")
@_plaidbench_options
@json_option
def bench(names: tuple[str, ...], folder: Path | None, as_json: bool, **flags: Any) -> None:
    """Time a model's inference or training, and check its answer against the reference.

    A model is a .keras, .h5 or .onnx file, or has a name:

    \b
      plaidbench's  densenet121 densenet169 densenet201 imdb_lstm
                    inception_resnet_v2 inception_v3 mobilenet mobilenet_v2
                    nasnet_large nasnet_mobile resnet50 vgg16 vgg19 xception
      single ops    conv2d_odd_sml conv2d_odd_med conv2d_resnet50_med
                    conv2d_vgg_lrg dense_odd_sml dense_odd_med dense_odd_lrg
      small models  lenet tiny_cnn autoencoder tiny_lstm char_lstm recommender
                    transformer mobilenet_train vector_sum

    plaidbench's command lines work too, as in `gingham bench -n 8 keras mobilenet`.
    The exit status is 1 if a check fails, and 2 if something could not be run.
    """
    from gingham.bench import jobs, report

    frontend = names[0] if names and names[0] in FRONTENDS else None
    names, is_blanket = names[bool(frontend) :], flags["blanket_run"]
    if bool(names) == is_blanket:
        raise click.UsageError("Either name a model, such as mobilenet, or give --blanket-run.")
    if is_blanket:
        flags |= {"examples": BLANKET_EXAMPLES, "batch_size": None}
    if frontend or is_blanket:
        folder = folder or Path(tempfile.gettempdir(), "plaidbench_results")
        flags["examples"] = flags["examples"] or PLAIDBENCH_EXAMPLES
    options, frontend = _options(flags), frontend or "keras"
    sizes = [(name, options.batch_size) for name in names]
    if folder:
        with _explaining_failure_to_write(folder := files.expanded(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            files.try_writing_in(folder)

    outcomes: list[Outcome] = []
    for name, size in sizes or jobs.blanket(frontend, flags["large_ops"]):
        new = _run(name, replace(options, batch_size=size), flags["print_stacktraces"])
        if not as_json and (results := [x for x in new if isinstance(x, jobs.Result)]):
            text = "\n".join(report.as_text(results, flags["profile"]))
            say(f"\n{text}" if outcomes else text)
        outcomes += new
        with _explaining_failure_to_write(folder):
            if folder and is_blanket:
                report.save_blanket(folder, outcomes, frontend, options)
            elif folder:
                report.save(folder, new[0])
    if as_json:
        documents = [report.as_json(x, flags["profile"]) for x in outcomes]
        click.echo(json.dumps({"results": documents}, indent=2))
    raise SystemExit(_status(outcomes))


def _options(flags: dict[str, Any]) -> Options:
    from gingham.backends.device import DeviceError
    from gingham.bench import jobs, peers
    from gingham.runtime import choice

    if (flags["examples"] or 0) % (flags["batch_size"] or 1):
        raise click.UsageError(
            f"{flags['examples']} examples do not divide into batches of {flags['batch_size']}. "
            "Change --examples or --batch-size."
        )
    if math.isnan(flags["timeout"] or 0):
        raise click.UsageError("--timeout-secs nan is not a number of seconds.")
    first = "tensorflow" if flags["only_tensorflow"] else "gingham"
    backends = list(dict.fromkeys([first, *flags["peers"]]))
    try:
        for backend in backends:
            peers.require(backend)
        device = choice.find(flags["device_id"]) if flags["device_id"] else choice.default()
    except (peers.PeerError, DeviceError, ValueError) as error:
        raise WrongUse(printable(str(error))) from None
    return jobs.Options(
        device,
        backends,
        times_kernels=flags["kernel_timing"] or flags["profile"],
        keeps_peers_on_cpu=bool(flags["device_id"]) and device.id == "cpu",
        **{x.name: flags[x.name] for x in fields(jobs.Options) if x.name in flags},
    )


def _run(name: str, options: Options, shows_tracebacks: bool) -> list[Outcome]:
    """An outcome for each backend: one that fails does not cost the others their results."""
    from gingham import verify
    from gingham.backends.device import DeviceError
    from gingham.bench import jobs, peers, report

    explained = verify.ModelError | peers.PeerError | DeviceError | MemoryError

    def failure(backend: str, error: Exception) -> report.Failure:
        cause = str(error) if isinstance(error, explained) else f"{name}: {verify.summary(error)}"
        details = "".join(traceback.format_exception(error)) if shows_tracebacks else ""
        say(f"{details}Error: {cause}", err=True)
        return report.Failure(name, backend, options.batch_size, cause)

    try:
        job = jobs.Job(name, options, lambda message: show_progress(printable(message)))
    except Exception as error:  # Keras raises whatever a model's layers do
        return [failure(options.backends[0], error)]
    for note in job.notes:
        say(f"gingham: {note}", err=True)
    outcomes: list[Outcome] = []
    for backend in options.backends:
        try:
            outcomes.append(job.run(backend))
        except Exception as error:
            outcomes.append(failure(backend, error))
    return outcomes


@contextmanager
def _explaining_failure_to_write(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot write in {folder}: {error.strerror}. Give --results another folder."
        raise WrongUse(printable(cause)) from None


def _status(outcomes: list[Outcome]) -> int:
    from gingham.bench.jobs import Result

    results = [x for x in outcomes if isinstance(x, Result)]
    if any(x.verdict and not x.verdict.correct for x in results):
        return 1
    return 2 if len(results) < len(outcomes) else 0
