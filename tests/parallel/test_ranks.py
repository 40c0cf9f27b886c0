"""One script under `mpiexec`, against one process on the whole batch."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import parallel_cases as cases
import pytest
from opencl_drivers import environment

SLOW = pytest.mark.slow
START = """
import os, signal, sys
import numpy as np, gingham, parallel_cases as cases
from parallel_cases import keras
keras.distribution.initialize()
distribution = keras.distribution.DataParallel()
keras.distribution.set_distribution(distribution)
rank = distribution.data_shard_id
"""
TRAINING = """
    with gingham.record() as record:
        results = cases.outcome(cases.convolutional, seed=rank, verbose=2)
    assert record.launches["cpu"] > 100
    np.savez(f"rank{rank}", *results)
"""


@pytest.fixture
def mpiexec(tmp_path):
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not launcher or not importlib.util.find_spec("mpi4py"):
        pytest.skip('no MPI: pip install ".[test]"')

    def run(source, ranks=2, *, before="", wrappers=(), **variables):
        (tmp_path / "job.py").write_text(before + START + textwrap.dedent(source))
        each = [["-n", "1", *x, sys.executable, "job.py", ":"] for x in wrappers or [[]] * ranks]
        settings = environment({"GINGHAM_DEVICE": "cpu", **variables})
        command = [launcher, *[word for part in each for word in part][:-1]]
        return subprocess.run(
            command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=300
        )

    return run


def assert_each_rank_has(expected, done, folder, ranks=2):
    assert done.returncode == 0, done.stdout + done.stderr
    for rank in range(ranks):
        with np.load(folder / f"rank{rank}.npz") as saved:
            cases.assert_same([saved[name] for name in saved], expected)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=SLOW)])
def test_ranks_start_alike_and_end_as_one_device_does(mpiexec, tmp_path, ranks):
    done = mpiexec(TRAINING, ranks)
    assert_each_rank_has(cases.outcome(cases.convolutional), done, tmp_path, ranks)
    assert done.stdout.count("Epoch 1/2") == 1
    assert "different batches" not in done.stderr


@SLOW
def test_ranks_that_shuffle_differently_are_told_once(mpiexec):
    done = mpiexec("""
        model, (x, y, _) = cases.make(cases.masked)
        model.fit(x[:: 1 - 2 * rank], y[:: 1 - 2 * rank], batch_size=8, verbose=0)
    """)
    assert done.returncode == 0 and done.stderr.count("different batches") == 1, done.stderr


@SLOW
def test_the_ranks_of_a_machine_take_its_gpus_in_turn(mpiexec):
    two_cards = """
from gingham.backends.reference import ReferenceDevice
from gingham.runtime import choice
cards = {f"gpu:{n}": ReferenceDevice() for n in range(2)}
for card in cards.values():
    card.kind = "gpu"
choice._found.update({None: cards["gpu:0"], **cards})
choice.gpus = cards.values
"""
    source = """
        assert keras.distribution.list_devices() == ["gpu:0", "gpu:1", "gpu:0"]
        assert choice.default() is cards[f"gpu:{rank % 2}"]
    """
    done = mpiexec(source, 3, before=two_cards, GINGHAM_DEVICE="")
    assert done.returncode == 0, done.stderr


@contextmanager
def two_hosts():
    """Network namespaces joined by a virtual cable. Gives the command that enters each."""
    names = [f"gingham{os.getpid()}{x}" for x in "ab"]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need Linux, iproute2 and root")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for n, name in enumerate(names, 1):
            ip(f"-n {name} address add 192.0.2.{n}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@SLOW
def test_across_network_namespaces(mpiexec, tmp_path):
    with two_hosts() as hosts:
        apart = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
        done = mpiexec(TRAINING, wrappers=hosts, FI_TCP_IFACE="cable", **apart)
        counter = [*hosts[0], "cat", "/sys/class/net/cable/statistics/rx_bytes"]
        carried = int(subprocess.check_output(counter))
    assert_each_rank_has(cases.outcome(cases.convolutional), done, tmp_path)
    assert carried > 20_000


@SLOW
def test_ranks_that_bring_their_own_rows(mpiexec, tmp_path):
    source = """
        distribution.auto_shard_dataset = False
        model, (x, y, _) = cases.make(cases.masked)
        own = slice(5, None) if rank else slice(5)
        losses = [model.train_on_batch(x[own], y[own]) for _ in range(3)]
        assert len(model.predict(x[own], verbose=0)) == len(x[own])
        np.savez(f"rank{rank}", losses, *model.get_weights())
    """
    model, (x, y, _) = cases.make(cases.masked)
    losses = [model.train_on_batch(x, y) for _ in range(3)]
    assert_each_rank_has([losses, *model.get_weights()], mpiexec(source), tmp_path)


@SLOW
def test_one_rank_saves_and_all_can_load_it(mpiexec, tmp_path):
    source = """
        model, (x, y, _) = cases.make(cases.masked)
        writers = [keras.callbacks.CSVLogger(f"log{rank}.csv")]
        writers += [keras.callbacks.ModelCheckpoint(f"checkpoint{rank}.keras")]
        model.fit(x, y, epochs=2, callbacks=writers, verbose=0)
        model.save_weights(f"own{rank}.weights.h5")
        model.save("model.keras")
        cases.assert_same(keras.saving.load_model("model.keras").get_weights(), model.get_weights())
        if rank == 0:
            model.save("alone.keras")
    """
    done = mpiexec(source)
    assert done.returncode == 0, done.stderr
    saved = {"log0.csv", "checkpoint0.keras", "own0.weights.h5", "model.keras", "alone.keras"}
    assert {x.name for x in tmp_path.iterdir()} == {"job.py", *saved}


@SLOW
def test_a_rank_waits_for_the_very_file_and_hears_if_it_failed(mpiexec):
    done = mpiexec("""
        import time
        model, _ = cases.make(cases.masked)
        if rank == 0:
            model.save("alone.keras")
            time.sleep(1)
        model.save("all.keras")
        assert os.path.exists("all.keras")
        try:
            model.save("no/such/folder.keras")
        except Exception as error:
            assert ("could not save" in str(error)) == bool(rank)
        else:
            raise AssertionError("the failure was lost")
    """)
    assert done.returncode == 0, done.stderr


@SLOW
def test_a_rank_that_cannot_compile_ends_the_job_though_the_error_is_caught(mpiexec):
    done = mpiexec(
        """
        model, (x, y, _) = cases.make(cases.masked)
        if rank == 1:
            gingham.parallel.shards.shard = lambda *_: 1 / 0
        try:
            model.train_on_batch(x, y)
        except Exception:
            sys.exit(1)
    """,
        before="import gingham.parallel.shards",
    )
    assert done.returncode and "rank 1 of 2 failed" in done.stderr


@pytest.mark.slow
def test_a_killed_job_resumes_from_its_last_checkpoint(mpiexec, tmp_path):
    source = """
        model, (x, y, _) = cases.make(cases.masked)
        epochs = []

        def maybe_die(batch, logs):
            if "DIES" in os.environ and rank == 1 and (epochs[-1], batch) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)

        watch = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch), on_train_batch_end=maybe_die
        )
        callbacks = [watch, keras.callbacks.BackupAndRestore("backup")]
        model.fit(x, y, batch_size=8, epochs=4, shuffle=False, callbacks=callbacks, verbose=0)
        assert epochs == [2, 3]
        np.savez(f"rank{rank}", *model.get_weights())
    """
    killed = mpiexec(source, DIES="1")
    assert killed.returncode and "signal 9" in killed.stdout + killed.stderr
    model, (x, y, _) = cases.make(cases.masked)
    model.fit(x, y, batch_size=8, epochs=4, shuffle=False, verbose=0)
    assert_each_rank_has(model.get_weights(), mpiexec(source), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("x, y = x[:16], y[:16]", "Rank 1 is at: the end of its train data"),
        pytest.param("x, y = x[:-1], y[:-1]", "float32[2, 4, 2]", marks=SLOW),
        pytest.param("model.compile('sgd', 'mae')", "must build the same model", marks=SLOW),
        pytest.param("raise OSError('no data')", "rank 1 of 2 failed", marks=SLOW),
        pytest.param("sys.exit()", "Rank 1 is at: the end of the program", marks=SLOW),
    ],
)
def test_ranks_that_differ_get_an_error_not_a_hang(mpiexec, change, message):
    done = mpiexec(f"""
        model, (x, y, _) = cases.make(cases.masked)
        if rank == 1:
            {change}
        model.fit(x, y, batch_size=8, verbose=0)
    """)
    assert done.returncode and message in done.stderr
