"""Every row of the table against eager PyTorch, on PyTorch's own operator samples.

The samples come from the installed package. All of them run on `reference`, straight through
AOTAutograd. A few of each op's also go through `torch.compile` to compiled kernels on `cpu`.
"""

import warnings

import pytest
import torch
from opinfo_cases import CASES, DECOMPOSED, UNPREDICTABLE, compare, name_of, samples
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import DynamicOutputShapeException

import gingham
from gingham.torch.aten import table
from gingham.torch.capture import Compilers

aten = torch.ops.aten
COMPILED_SAMPLES = 2


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="gingham")


@pytest.fixture
def lowered(monkeypatch):
    """The names of the rows that have been used."""
    names, apply = set(), table.apply

    def watched(op, args, kwargs):
        result = apply(op, args, kwargs)
        names.add(name_of(op))
        return result

    monkeypatch.setattr(table, "apply", watched)
    warnings.simplefilter("ignore")  # the samples include deprecated and degenerate uses
    return names


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_sample_on_reference(case, lowered):
    source, call, rows = CASES[case]
    is_predictable, count = not UNPREDICTABLE.search(case), 0
    with gingham.device("reference"), gingham.record() as record:
        for function, tensors in samples(source, call):
            count += 1
            try:
                run = aot_function(function, **Compilers().hooks())
                compare(function, tensors, run, is_predictable)
            except DynamicOutputShapeException:  # only Dynamo can break the graph there
                compare(function, tensors, compiled(function), is_predictable)
    print(f"{count} samples, host ops: {sorted(record.host_ops)}")
    assert count
    assert rows <= lowered
    if source in DECOMPOSED.values():
        assert not record.host_ops


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_largest_samples_compiled_on_cpu(case, lowered):
    by_size = sorted(samples(*CASES[case][:2]), key=lambda s: sum(x.numel() for x in s[1]))
    with gingham.device("cpu"):
        for function, tensors in by_size[-COMPILED_SAMPLES:]:
            compare(function, tensors, compiled(function), not UNPREDICTABLE.search(case))


def core_ops():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield name_of(op)


def test_most_of_core_aten_is_covered():
    core = set(core_ops())
    missing = core - set(map(name_of, table.OPS)) - set(" ".join(DECOMPOSED).split())
    print(f"{len(core) - len(missing)} of {len(core)}; missing: {sorted(missing)}")
    assert len(core) > 150
    assert len(missing) <= 0.15 * len(core)
