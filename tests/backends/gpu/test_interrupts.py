"""Ctrl-C abandons a run that has written no variable, and lets any other finish."""

import itertools
import signal

import numpy as np
import pytest

import gingham
from gingham import ops
from gingham.backends.gpu import queue
from gingham.tracing import control
from gingham.tracing.cell import Cell


@pytest.fixture
def ctrl_c_at(gpu, monkeypatch):
    """Arranges for the signal to come just after the Nth batch of launches. Gives their sizes."""
    before, launch = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        gpu.session.queue.launch,
    )

    def arrange(n):
        def launching(calls):
            launch(calls)
            batches.append(len(calls))
            if len(batches) == n:
                signal.raise_signal(signal.SIGINT)

        batches = []
        monkeypatch.setattr(gpu.session.queue, "launch", launching)
        return batches

    yield arrange
    signal.signal(signal.SIGINT, before)


def scan(x, length=10**8):
    return control.scan(lambda h, _: (h + 1, None), x, length=length)[0]


def endless_loop(x):
    return control.while_loop(lambda h: ops.max(h) >= 0, lambda h: h + 1, x)


@pytest.mark.parametrize("loop", [scan, endless_loop])
def test_a_loop_before_an_update_is_abandoned(ctrl_c_at, loop):
    weight = Cell(np.arange(4, dtype="f4"))
    step = gingham.jit(lambda: weight.assign(weight.read() * loop(weight.read())))
    batches = ctrl_c_at(20)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert len(batches) == 20
    np.testing.assert_array_equal(weight.read() + 1, [1, 2, 3, 4])


def test_wherever_it_lands_all_variables_are_updated_or_none(ctrl_c_at):
    first, second = Cell(np.zeros(4, "f4")), Cell(np.zeros(4, "f4"))

    @gingham.jit
    def step():
        first.assign(first.read() + ops.sum(scan(first.read() * 0, 3)))
        second.assign(second.read() + ops.sum(scan(first.read() * 0, 3)))

    step()
    outcomes = []
    for n in itertools.count(1):
        before, batches = first.numpy()[0], ctrl_c_at(n)
        try:
            step()
        except KeyboardInterrupt:
            outcomes.append(first.numpy()[0] - before)
        np.testing.assert_array_equal(first.numpy(), second.numpy())
        if len(batches) < n:
            break
    assert len(outcomes) == n - 1
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 12}


def test_a_long_loop_keeps_little_queued_that_could_not_be_recalled(gpu, monkeypatch):
    device, marks, waited, ahead = gpu.session.queue, [], [], []
    flush, wait = device.flush, device.wait

    def flushing():
        marks.append(flush())
        ahead.append(sum(mark > max(waited, default=0) for mark in marks))
        return marks[-1]

    monkeypatch.setattr(device, "most_launches", 4)
    monkeypatch.setattr(queue, "LIGHTEST_PART", 1 / 2)
    monkeypatch.setattr(device, "flush", flushing)
    monkeypatch.setattr(device, "wait", lambda mark: waited.append(mark) or wait(mark))
    result = gingham.jit(lambda x: scan(x, 200))(np.zeros(4, "f4"))
    np.testing.assert_array_equal(result, [200] * 4)
    assert len(marks) >= 50
    assert max(ahead) <= 2 * queue.MOST_PARTS_QUEUED + 1
