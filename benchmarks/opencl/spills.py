"""Do the default kernels fit the registers of real cards? Asks LLVM and ptxas; runs nothing.

    python benchmarks/opencl/spills.py [NAME ...]

It takes the workloads named, or all. `compilers.py` says what to install. The exit status is 1 if
any kernel spills.
"""

import runpy
import sys
from pathlib import Path
from unittest import mock

from compilers import compiled

import gingham.keras

CARDS = "gfx803", "gfx1100", "sm_75"


class Found(BaseException):
    pass


def step_of(workload):
    """The graph of its step, and the donations."""

    def intercept(graph, donations):
        raise Found(graph, donations)

    with gingham.device("reference"):
        job = workload()
        if job.y is not None:
            job.model.optimizer.build(job.model.trainable_weights)
    try:
        with gingham.device("cpu") as cpu, mock.patch.object(cpu, "compile", intercept):
            is_training = job.y is not None
            job.model.train_on_batch(job.x, job.y) if is_training else job.model.predict_on_batch(
                job.x
            )
    except Found as found:
        return found.args
    raise RuntimeError("It compiled nothing.")


def main(*names):
    gingham.keras.install_backend()
    workloads = runpy.run_path(str(Path(__file__).parent.parent / "workloads.py"))["WORKLOADS"]

    spills = 0
    for name in names or workloads:
        step = step_of(workloads[name])
        for card in CARDS:
            found = compiled(card, step)
            spilling, most = [x for x in found if x.spilled], max(x.registers for x in found)
            summary = f"{len(found):4} kernels, at most {most:3} registers, {len(spilling)} spill"
            print(f"{name:16} {card:8} {summary}", flush=True)
            for x in spilling:
                print(f"    {x.spilled} bytes: {x.schedule}")
            spills += len(spilling)
    sys.exit(spills > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
