"""What crosses to the host, what is submitted together, and what memory is held."""

import gc
from dataclasses import replace

import gpu_cases
import numpy as np
import pytest
from opencl_drivers import script

import gingham.keras
from gingham import ops, selftest
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.graph.node import Type


def test_a_loop_of_known_length_never_waits(gpu):
    loop = gingham.jit(lambda x: ops.scan(lambda total, row: (total + row, None), x[0], x)[0])
    x = gingham.tensor(np.ones((3000, 2), "f4"))
    assert loop(x).tolist() == [3001, 3001]
    waits = gpu.session.queue.waits
    with gingham.record() as record:
        loop(x)
    assert (record.launches[gpu.id] >= 3000, gpu.session.queue.waits) == (True, waits)


def test_a_repeated_step_binds_only_its_input_and_its_result(gpu, monkeypatch):
    builder, bound = gpu.session._builder, []
    calls = builder.calls

    def watched(*arguments):
        for call in (made := calls(*arguments)):
            call.bind = lambda slot, buffer, bind=call.bind: (
                bound.append(slot) or bind(slot, buffer)
            )
        return made

    monkeypatch.setattr(builder, "calls", watched)
    w = gingham.tensor(np.eye(64, dtype="f4"))
    step = gingham.jit(lambda x, w: x @ w @ w @ w @ w @ w @ w)
    step(np.ones((64, 64), "f4"), w).numpy()
    assert len(bound) >= 6 * 3
    for n in range(4):
        bound.clear()
        assert step(np.full((64, 64), n, "f4"), w).numpy()[0, 0] == n
        assert len(bound) <= 2


def test_a_step_moves_only_the_batch_and_the_metrics_and_waits_once(gpu):
    gingham.keras.install_backend()
    import model_cases

    with gingham.device("reference"):
        model = model_cases.lenet_model(side=8, dropout=0.25)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.optimizer.build(model.trainable_weights)
    x, y = np.ones((4, 8, 8, 1), "f4"), np.ones(4, "i4")
    for _ in range(2):
        model.train_on_batch(x, y)
    waits = gpu.session.queue.waits
    with gingham.record() as record:
        model.train_on_batch(x, y)
    assert gpu.session.queue.waits - waits == 1
    assert (record.bytes_in, record.bytes_out) == (x.nbytes + y.nbytes, 2 * 4)
    assert (record.compiles, dict(record.host_ops), list(record.launches)) == (0, {}, [gpu.id])
    assert record.launches[gpu.id] <= 45


def test_an_array_may_change_as_soon_as_it_has_been_given(gpu):
    arrays = [np.full(1 << 18, n, "f4") for n in range(5)]
    total, results = gingham.jit(lambda x: gingham.ops.sum(x)), []
    with gingham.device(gpu.id):
        for array in arrays:
            view = array[:]
            view.setflags(write=False)
            results.append(total(view))
            array[:] = -1
    assert [float(x) for x in results] == [n << 18 for n in range(5)]


def test_the_self_test_passes(gpu):
    assert selftest.disagreement(selftest.train(gpu.id), selftest.train("reference")) is None


def test_memory_levels_off_over_many_shapes(gpu):
    pool, held = gpu.session.pool, []
    for size in range(100_000, 400_000, 1000):
        assert (gingham.tensor(np.ones(size, "f4")) + 1).numpy()[-1] == 2
        held.append(pool.held)
    assert max(held) - held[0] < 64 << 20  # of 600 MB in all


def powers(x):
    return x @ x @ x @ x @ x @ x @ x


def test_no_more_than_a_launchs_worth_of_work_is_submitted_together(gpu, monkeypatch):
    queue, submitted = gpu.session.queue, [0]
    launch, flush = queue.launch, queue.flush

    def noting(calls):
        submitted[-1] += len(calls)
        launch(calls)

    x = gingham.tensor(np.eye(64, dtype="f4"))
    monkeypatch.setattr(Limits, "launch_work", 5 * 64**3 // 2)
    monkeypatch.setattr(queue, "launch", noting)
    monkeypatch.setattr(queue, "flush", lambda: submitted.append(0) or flush())
    np.testing.assert_array_equal(gingham.jit(powers)(x), np.eye(64))
    assert submitted == [2, 2, 2, 0]


def test_temporaries_are_kept_for_the_next_run_until_their_memory_is_needed(gpu):
    x = np.eye(64, dtype="f4")
    device = gpu_cases.variant(gpu, replace(gpu.facts, memory=9 * x.nbytes // 2))
    pool, program = device.session.pool, device.compile(gpu_cases.graph_of(powers, x), {})
    given = device.upload(x)
    for _ in range(2):
        program([given])
        assert pool.held == 4 * x.nbytes  # the argument, the result and two temporaries
    large = device.upload(np.tile(x, 3))
    with pytest.raises(MemoryError, match="needs 49,152 bytes, and 8,192 of its 73,728 are free"):
        program([given])
    del large
    (result,) = program([given])
    np.testing.assert_array_equal(result.read(Type(x.shape, x.dtype)), x)
    del program, result, given
    gc.collect()
    assert pool.held == 0


@pytest.mark.parametrize("function", [lambda x: x @ x @ x, powers])
def test_working_memory_goes_with_its_program_however_much_is_free(gpu, function):
    device, x = gpu_cases.variant(gpu), np.eye(64, dtype="f4")
    program, given = device.compile(gpu_cases.graph_of(function, x), {}), device.upload(x)
    program([given])
    assert device.session.pool.held >= 3 * x.nbytes
    del program
    gc.collect()
    assert device.session.pool.held == x.nbytes


@pytest.mark.slow
def test_5000_shapes_leave_memory_and_mappings_level(gpu):
    source = f"""
    import psutil
    process, levels = psutil.Process(), []
    with gingham.device("{gpu.id}"):
        for size in range(1000, 6000):
            assert (gingham.tensor(np.ones(size, "f4")) + 1).numpy().sum() == 2 * size
            if size in (1999, 5999):
                levels.append((process.memory_info().rss, len(process.memory_maps(False))))
    print(*np.subtract(*levels[::-1]))
    """
    memory, mappings = map(int, script(source, {}).stdout.split())
    assert memory < 32 << 20 and mappings < 100


def test_the_buffer_of_a_tensor_in_a_cycle_can_be_used_again(gpu):
    for n in range(3):
        cycle = [gingham.tensor(np.full(77, n, "f4")) + 1]
        np.testing.assert_array_equal(cycle[0], np.full(77, n + 1))
        cycle.append(cycle)
        del cycle
        gc.collect()


def test_an_interrupt_that_lands_as_a_tensor_is_freed_is_not_lost(gpu):
    source = f"""
    import signal, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with gingham.device("{gpu.id}") as device:
        x = gingham.tensor(np.ones(3, "f4")) + 1
        x.storage._pool._collect = lambda: signal.raise_signal(signal.SIGINT)
        try:
            del x
            for _ in range(3000):
                time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert script(source, {}).stdout == "interrupted\n"


def test_machine_code_for_one_shape_goes_with_its_program(gpu):
    device = gpu_cases.variant(gpu)
    graph = gpu_cases.graph_of(lambda x: x @ x, np.ones((8, 8), "f4"))
    with gingham.record() as record:
        programs = [device.compile(graph, {}) for _ in range(2)]
        assert record.compiles == 1
        programs.clear()
        gc.collect()
        device.compile(graph, {})
    assert record.compiles == 2
