"""`gingham verify`."""

import json
import math
from pathlib import Path
from typing import Any

import click

from gingham.cli.doctor import WrongUse, json_option, show


@click.command()
@click.argument(
    "path", metavar="MODEL.keras", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--device", "device_id", metavar="ID", help="Such as gpu or opencl:0.")
@click.option("--batch-size", type=click.IntRange(1, 4096), default=4, show_default=True)
@json_option
def verify(path: Path, device_id: str | None, batch_size: int, as_json: bool) -> None:
    """Compare a device with the reference, layer by layer, forward and backward.

    The model may also be an .h5 file, or an .onnx file, which is compared node by node, forward.
    The exit status is 1 if they differ, and 2 if they could not be compared.
    """
    from gingham import verify as verifier
    from gingham.backends.device import DeviceError
    from gingham.doctor.text import printable
    from gingham.runtime import choice

    rows = []
    try:
        device = choice.find(device_id) if device_id else choice.default()
        if is_onnx := verifier.is_onnx(path):
            comparisons = verifier.compare_onnx(verifier.load_onnx(path), device.id, batch_size)
        else:
            comparisons = verifier.compare(verifier.load(path), device.id, batch_size)
        heads = f"{'Forward':>8}" + f"  {'Backward':>8}" * (not is_onnx)
        show(f"{heads}  Relative error on {device.id}", err=as_json)
        for row in comparisons:
            rows.append(row)
            name = printable(f"{row.layer} ({row.kind}){'' if row.agrees else '  DIFFERS'}")
            backward = "" if row.backward is None else f"  {row.backward:8.1e}"
            show(f"{row.forward:8.1e}{backward}  {name}", err=as_json)
    except (verifier.ModelError, DeviceError, MemoryError) as error:
        raise WrongUse(printable(str(error))) from None

    first = next((row for row in rows if not row.agrees), None)
    if as_json:
        layers = [{k: _finite(x) for k, x in row._asdict().items()} for row in rows]
        verdict = {"agrees": not first, "first_difference": first and first.layer}
        click.echo(json.dumps({"device": device.id, **verdict, "layers": layers}, indent=2))
    elif first:
        direction = "forward" if first.forward > first.tolerance else "backward"
        show(printable(f"\nThe first to differ is {first.layer} ({first.kind}), {direction}."))
    else:
        show(f"\n{device.id} ({device.name}) agrees with the reference.")
    raise SystemExit(1 if first else 0)


def _finite(x: Any) -> Any:
    """JSON has no infinity."""
    return None if x == math.inf else x
