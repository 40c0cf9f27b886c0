"""Without gradients, a tensor that a compiled function changes is written where it is."""

import pytest
import torch
from torch.testing import assert_close

import gingham
from gingham.backends.cpu.program import CpuProgram


@pytest.fixture(autouse=True)
def on_cpu():
    with gingham.device("cpu"):
        yield


def by_index(cache, new, at):
    return cache.index_copy_(1, at, new)[:, :3].sum(1)


def by_slice(cache, new, at):
    before = cache[:, 5].clone()
    cache[:, 5:6] = new
    return before + cache[:, 5]


@pytest.mark.parametrize("write", [by_index, by_slice])
def test_writing_to_a_cache_touches_little_of_it(write, monkeypatch):
    cache, new, at = torch.randn(2, 4096, 8), torch.randn(2, 1, 8), torch.tensor([2])
    expected = cache.clone()
    plans, call = [], CpuProgram.__call__
    monkeypatch.setattr(CpuProgram, "__call__", lambda x, *y: plans.append(x.plan) or call(x, *y))
    assert_close(torch.compile(write, backend="gingham")(cache, new, at), write(expected, new, at))
    assert_close(cache, expected)
    assert 0 < sum(y.points for x in plans[-1].launches for y in x.kernel.stages) < 200


def test_an_index_out_of_range_writes_nothing():
    cache = torch.zeros(2, 4, 8)
    with pytest.raises(IndexError):
        torch.compile(by_index, backend="gingham")(cache, torch.ones(2, 1, 8), torch.tensor([4]))
    assert not cache.any()


def swap(a, b):
    old = a.clone()
    a.copy_(b.T)
    b.copy_(old + 1)
    return old


def keep_result(a, b):
    y = a * b
    a.copy_(y)
    return y, a[1], b.add_(a).T


def replace_storage(a, b):
    a.set_(a + b)


@pytest.mark.parametrize("function", [swap, keep_result, replace_storage])
@pytest.mark.parametrize("view", [lambda x: x[:4], lambda x: x[::2]], ids=["dense", "strided"])
def test_mutations_and_aliases_are_eagers(function, view):
    def outcome(run):
        torch.manual_seed(0)
        bases = torch.randn(8, 4), torch.randn(8, 4)
        arguments = [view(x).detach() for x in bases]
        results = run(*arguments)
        arguments[0].mul_(2)
        return bases, arguments, results

    assert_close(outcome(torch.compile(function, backend="gingham")), outcome(function))


@pytest.mark.parametrize("shift", [0, 100])
def test_an_argument_that_comes_to_share_memory_is_read_before_the_write(shift):
    add_flipped = torch.compile(lambda a, b: a.add_(b.flip(0)).sum(), backend="gingham")
    add_flipped(torch.zeros(4096), torch.zeros(4096))  # Dynamo keeps no guard on their overlap
    x = torch.arange(4096.0 + shift)
    add_flipped(x[:4096].detach(), x[shift:].detach())
    assert x[:4096].tolist() == [4095 + shift] * 4096
