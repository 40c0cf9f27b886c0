"""`bench`, `verify` and `payoff` on .onnx files."""

import json

import pytest
from click.testing import CliRunner

from gingham.backends.cpu.device import CpuDevice
from gingham.cli import main
from gingham.graph.node import Elementwise, Node

onnx = pytest.importorskip("onnx")

from onnx_cases import floats, parsed  # noqa: E402

TEXT = """g (int64[batch, length] ids, float[batch, length, 1] mask) => (float[batch, 6] y) {
    [words] rows = Gather(table, ids)
    [project] mixed = MatMul(rows, w)
    [squash] squashed = Tanh(mixed)
    [hide] kept = Mul(squashed, mask)
    [pool] y = ReduceMean<axes = [1], keepdims = 0>(kept)
}"""


@pytest.fixture
def path(tmp_path):
    onnx.save(parsed(TEXT, 17, table=floats(10, 8), w=floats(8, 6)), tmp_path / "Model.ONNX")
    return tmp_path / "Model.ONNX"


@pytest.fixture
def faulty_tanh(monkeypatch):
    """Makes `cpu` compute sin for tanh."""
    compile = CpuDevice.compile

    def rule(node, inputs):
        return Node(
            Elementwise("sin") if node.op == Elementwise("tanh") else node.op, inputs, node.type
        )

    monkeypatch.setattr(
        CpuDevice, "compile", lambda self, graph, *more: compile(self, graph.rewrite(rule), *more)
    )


def command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("shape", ["5", "ids=5", "length=5", "mask=5,1"])
def test_bench(shape, path, bench):
    done = bench(path, "--input-shape", shape, "--batch-size", 3, "-n", 6, "--profile", "--json")
    (result,) = done.results
    assert (done.exit_code, result["correct"], result["batch_size"]) == (0, True, 3)
    assert list(result["record"]["launches"]) == ["cpu"]
    assert any("project" in row["layers"] for row in result["profile"])


def test_bench_beside_onnx_runtime(path, bench):
    pytest.importorskip("onnxruntime")
    done = bench(path, "--input-shape", 5, "-n", 2, "--backend", "onnxruntime", "--json")
    assert [(x["backend"], x["correct"]) for x in done.results] == [
        ("gingham", True),
        ("onnxruntime", True),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "as in --input-shape ids=128"),
        (["--input-shape", "5,2"], "does not fit ids"),
        (["--input-shape", "width=5"], "does not match the model's inputs"),
        (["--input-shape", "5", "--train"], "can only predict"),
        (["--input-shape", "5", "--fp16"], "has its own dtypes"),
    ],
)
def test_bench_refuses(flags, message, path, bench):
    done = bench(path, *flags)
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_a_fault_is_found(path, bench, faulty_tanh):
    assert bench(path, "--input-shape", 5, "-n", 1).exit_code == 1
    done = command("verify", path, "--device", "cpu", "--json")
    assert (done.exit_code, json.loads(done.stdout)["first_difference"]) == (1, "squash")


def test_verify(path):
    done = command("verify", path, "--device", "cpu")
    assert done.exit_code == 0
    assert all(x in done.stdout for x in ("words (Gather)", "pool (ReduceMean)", "the whole model"))


def test_random_draws_can_be_checked(tmp_path, bench):
    model = parsed("g (float[N, 50] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    onnx.save(model, path := tmp_path / "noisy.onnx")
    assert bench(path, "-n", 2, "--json").results[0]["correct"]
    assert command("verify", path, "--device", "cpu").exit_code == 0


def test_payoff_counts_the_arithmetic(path):
    flags = "--input-shape 1000 --batch-size 4 --batch-sizes 4 --gpu RTX3060 --no-measure --json"
    done = command("payoff", path, *flags.split())
    operations = json.loads(done.stdout)["step"]["operations"]
    assert 2 * 4000 * 8 * 6 <= operations < 4 * 2 * 4000 * 8 * 6


@pytest.mark.parametrize("name", ["bench", "verify", "payoff"])
def test_a_damaged_file(name, path):
    path.write_bytes(path.read_bytes()[:200])
    done = command(name, path, "--device", "cpu")
    assert (done.exit_code, "damaged" in done.stderr) == (2, True)
