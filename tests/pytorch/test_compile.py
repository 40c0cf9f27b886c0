"""What users do with a compiled model, on `cpu`, against eager PyTorch."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gingham
from gingham.backends.device import DeviceError

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def on_cpu():
    with gingham.device("cpu"):
        yield


def ours(function, **options):
    return torch.compile(function, backend="gingham", **options)


def agree(function, *arguments, compiled=None, **options):
    """Results with their strides, and gradients. Returns the record."""
    compiled = compiled or ours(function, **options)
    sources = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    sources += function.parameters() if isinstance(function, nn.Module) else []

    def observe(run):
        y = run(*arguments)
        if not (isinstance(y, torch.Tensor) and y.requires_grad):
            return y, []
        return y, torch.autograd.grad(y.sin().sum(), sources)

    with gingham.record() as record:
        found = observe(compiled)
    expected = observe(function)
    assert_close(found[0], expected[0], check_stride=True)
    assert_close(found[1], expected[1], rtol=1e-4, atol=1e-4)
    assert record.launches["cpu"]
    return record


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))


def test_training_follows_eager_with_its_optimizer_and_statistics():
    model = convnet()
    twin, batches = copy.deepcopy(model), torch.randn(3, 4, 3, 6, 6)
    for run in ours(model), twin:
        optimizer = torch.optim.SGD(run.parameters(), 0.1, momentum=0.9)
        for x in batches:
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize(
    "lay",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, :, 1::2, 2:],
        lambda x: x[:1].expand(2, -1, -1, -1),
    ],
    ids=["channels last", "sliced", "expanded"],
)
def test_strided_inputs(lay):
    agree(nn.Conv2d(3, 4, 3), lay(torch.randn(2, 3, 8, 8, requires_grad=True)))


def test_outputs_share_memory_where_they_would_in_eager():
    def views(x):
        y = x + 1
        return y, y.t(), y[1:, 1], x[2], (x * 2)[:1].expand(5, 4), y.clone()

    x = torch.randn(3, 4)
    agree(views, x)
    y, transposed, column, row, _, clone = ours(views)(x)
    y.zero_()
    row.fill_(7)
    assert not transposed.any() and not column.any() and clone.all()
    assert (x[2] == 7).all()


def test_inputs_are_not_copied_and_may_be_written_to():
    def bump(x):
        x[:, 1].add_(1)
        return x.sum()

    x = torch.zeros(2, 3)
    with gingham.record() as record:
        assert ours(bump)(x) == 2
    assert x.tolist() == [[0, 1, 0]] * 2
    assert record.bytes_in == record.bytes_out == 0


def test_graph_breaks_and_control_flow():
    def branching(x):
        y = x.tanh()
        torch._dynamo.graph_break()
        return y * 2 if y.sum() > 0 else y.exp()

    compiled = ours(branching)
    for sign in (1, -1):
        agree(branching, torch.full((3,), 0.5 * sign, requires_grad=True), compiled=compiled)


def test_batch_sizes_share_two_passes_once_the_size_has_changed():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    compiled = ours(model)
    compiles = [
        agree(model, torch.randn(n, 3, 4, 4), compiled=compiled).compiles for n in (2, 3, 5, 3, 5)
    ]
    assert compiles == [2, 2, 0, 0, 0]


@pytest.mark.parametrize("kind", ["lstm", "convolution"])
def test_so_do_more_lengths_than_dynamo_would_compile(kind):
    layer = nn.LSTM(4, 3) if kind == "lstm" else nn.Conv1d(2, 3, 3, stride=2, padding=1)
    model = nn.Sequential(layer)
    compiled = ours(model)
    shapes = [(n, 2, 4) if kind == "lstm" else (4, 2, n) for n in range(21, 8, -1)]
    records = [agree(model, torch.randn(x), compiled=compiled) for x in shapes]
    assert [x.compiles for x in records[2:]] == [0] * 11
    assert all(x.launches for x in records)


@pytest.mark.parametrize(
    "function", [lambda x, n: x * (1 - 0.9**n), lambda x, n: (x + n).sin()], ids=["decay", "sum"]
)
def test_a_step_count_becomes_data(function):
    compiled, x = ours(function), torch.randn(8, 4, requires_grad=True)
    compiles = [agree(function, x, n, compiled=compiled).compiles for n in range(2, 10)]
    assert compiles[0] and not any(compiles[3:])


def test_sizes_strides_and_numbers_that_change():
    def measured(x, count, scale):
        torch._check(count > 1)
        y = x.t()[1:] * scale
        return y * (x.numel() + y.stride(1) + x.t()[1:].storage_offset()) / x.size(0) ** 0.5 + count

    compiled = ours(measured, dynamic=True)
    for rows, columns in (3, 4), (5, 3), (5, 6):
        x = torch.randn(rows, columns, requires_grad=True)
        assert not agree(measured, x, rows + 4, columns / 8, compiled=compiled).host_ops


def test_two_forward_passes_and_a_retained_graph():
    weight = torch.randn(1 << 15, requires_grad=True)  # large enough for memory to be recycled
    compiled = ours(lambda x: (x * weight).exp().sin())
    inputs = torch.rand(3, 1 << 15)
    expected = [torch.autograd.grad((x * weight).exp().sin().sum(), weight) for x in inputs]
    first, second = compiled(inputs[0]).sum(), compiled(inputs[1]).sum()
    found = [torch.autograd.grad(y, weight, retain_graph=True) for y in (first, second)]
    found.append(torch.autograd.grad(compiled(inputs[2]).sum(), weight))
    assert_close(torch.autograd.grad(first, weight), expected[0])
    assert_close(found, expected)


def test_a_result_is_recycled_only_after_its_last_view():
    compiled, x = ours(lambda x: x + 1), torch.zeros(1 << 15)
    kept = compiled(x)[:4].numpy()
    address = compiled(x + 1).data_ptr()
    assert compiled(x + 2).data_ptr() == address
    assert kept.tolist() == [1] * 4


def test_writing_to_a_tensor_between_the_passes():
    weight, x = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([3.0, 4.0])
    y = ours(lambda x: (x + 1) * weight)(x)  # eager saves the sum, so `x` is free
    x.zero_()
    y.add_(5).sum().backward()
    assert weight.grad.tolist() == [4, 5]

    y = ours(lambda x: x * weight)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpoints_inside_and_outside():
    block = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    x, compiled = torch.randn(3, 4, requires_grad=True), ours(block)
    agree(lambda x: checkpoint(block, x, use_reentrant=False) * 2, x)
    agree(block, x, compiled=lambda x: checkpoint(compiled, x, use_reentrant=False))


def test_a_hook_that_drops_the_ticket_is_named():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        y = ours(lambda x: x.exp().sin())(torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="saved-tensor hook"):
        y.sum().backward()


def test_a_weight_that_is_used_many_times():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.cell = nn.Embedding(20, 12), nn.RNNCell(12, 12)

        def forward(self, tokens):
            state = None
            for step in self.table(tokens):
                state = self.cell(step, state)
            return functional.linear(state, self.table.weight)

    agree(Tied(), torch.randint(20, (6, 2)))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_encoder_layers_fast_path_with_masks(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    with torch.no_grad():
        assert not agree(layer, x, None, padding).host_ops
        assert not agree(layer, x, causal, padding).host_ops
        assert not agree(layer.self_attn, x, x, x, padding).host_ops


def test_an_encoder_that_is_told_that_its_mask_is_causal_is_one_graph():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert not agree(encoder, torch.randn(2, 3, 8), mask, None, True, fullgraph=True).host_ops


def test_a_graph_can_be_retained_after_the_batch_size_has_changed():
    w = torch.randn(4, requires_grad=True)
    compiled = ours(lambda x: (x * w).exp().sum())
    for x in torch.randn(2, 4), torch.randn(3, 4):
        y, expected = compiled(x), (x * (x * w).exp()).sum(0)
        for _ in range(2):
            assert_close(torch.autograd.grad(y, w, retain_graph=True)[0], expected)


def test_numbers_wrap_into_an_integers_range():
    def hashes(byte, word):
        return byte == -1, byte + 300, word & 0xFFFFFFFF, word * 2654435761, 7 % word

    assert not agree(hashes, torch.tensor([255, 3]).byte(), torch.tensor([-5, 9]).int()).host_ops


def test_shift_counts_wrap_as_in_eager():
    def shifts(byte):
        return byte << 257, byte >> 257, byte << 9

    assert not agree(shifts, torch.tensor([255, 3]).byte()).host_ops


def test_an_exponent_that_overflows_is_refused_as_in_eager():
    for power in lambda x: x**256, ours(lambda x: x**256):
        with pytest.raises(RuntimeError, match="overflow"):
            power(torch.tensor([2]).byte())


def test_a_range_of_floats_has_pytorchs_bits():
    assert torch.equal(ours(lambda: torch.arange(0, 10, 0.1))(), torch.arange(0, 10, 0.1))


@pytest.mark.parametrize("axis", [0, 1])
def test_weight_norm(axis):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3), dim=axis)
    assert not agree(layer, torch.randn(2, 4)).host_ops


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    x = torch.ones(10_000, requires_grad=True)
    compiled = ours(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    torch.manual_seed(1)
    (first, sibling), (second, _) = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, sibling)
    assert float((first == 0).float().mean()) == pytest.approx(0.25, abs=0.02)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_samplers_have_pytorchs_distributions():
    def draws(x):
        fills = x.clone().uniform_(2, 5), x.clone().normal_(1, 3), x.clone().exponential_(4)
        whole = torch.randint(3, 9, x.shape), torch.randint_like(x, 5), x.clone().bernoulli_(0.2)
        return *fills, *whole, torch.rand_like(x), torch.randn(x.shape), torch.randperm(len(x))

    x = torch.zeros(20_000)
    with gingham.device("reference"), gingham.record() as record:
        found = ours(draws)(x)
    assert not record.host_ops
    for a, b in zip(found, draws(x), strict=True):
        assert_close(torch.std_mean(a.float()), torch.std_mean(b.float()), rtol=0.05, atol=0.05)
    assert torch.equal(found[-1].sort().values, torch.arange(len(x)))


def test_64_bits_keep_every_digit():
    agree(lambda x: (x * 3 + 1) // 2 + x.sum(), torch.tensor([2**60 + 1, -(2**40) - 7]))
    x = torch.tensor([1 + 2.0**-45], dtype=torch.float64)
    assert ours(lambda x: x * 0.1 - 0.1)(x) == x * 0.1 - 0.1


def test_autocast():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU()), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = ours(model)(x), model(x)
    assert_close(found, expected, rtol=0.02, atol=0.02)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (found, expected)]
    assert_close(*gradients, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("token", [5, -1, 2**32])
def test_an_index_out_of_range_raises(token):
    with pytest.raises(IndexError, match="out of range for a dimension of size 5"):
        ours(nn.Embedding(5, 2))(torch.tensor([0, token]))


def test_assertions_and_integer_division_raise():
    def checked(x):
        torch._assert_async((x < 9).all(), "too large")
        return 12 // x

    compiled = ours(checked)
    assert compiled(torch.tensor([3, -5])).tolist() == [4, -3]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([3, 0]))
    with pytest.raises(RuntimeError, match="too large"):
        compiled(torch.tensor([3, 9]))


def test_an_op_that_we_lack_is_in_the_record():
    record = agree(lambda x: (x * 2).lgamma() + 1, torch.rand(4).add(1).requires_grad_())
    assert record.host_ops == {"aten.lgamma": 1, "aten.digamma": 1}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x[x > 0].exp().sum() + x, "aten.index"),
        (lambda x: x.cos() * (x > 0).sum().item(), "aten._local_scalar_dense"),
        (lambda x: torch.fft.rfft(x / 4).cos().abs() + 1, "aten.cos"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1, "cond"),
        (lambda x: torch.linalg.inv(x.view(2, 2) * 2).flatten(), "aten._linalg_check_errors"),
    ],
    ids=["mask", "item", "complex", "cond", "effect"],
)
def test_a_graph_is_cut_where_a_program_cannot_go_on(function, name):
    compiled = ours(function, fullgraph=True)
    for values in [1.0, -2, 3, 4], [1.0, -2, -3, 0.5]:
        x = torch.tensor(values, requires_grad=True)
        assert name in agree(function, x, compiled=compiled).host_ops


def test_as_strided_may_read_beyond_its_operand():
    agree(lambda x: x.as_strided((3,), (2,), 1) + 1, torch.arange(8.0)[2:4])
    agree(lambda x: (x + 1)[2:4].as_strided((3,), (2,), 1) + 1, torch.arange(8.0))


def test_refusals_say_what_to_do():
    with pytest.raises(Exception, match="has no options, and was given fast"):
        ours(torch.sin, options={"fast": True})(torch.ones(2))
    with pytest.raises(Exception, match="Leave the model and its inputs") as refusal:
        ours(torch.sin)(torch.ones(2, device="meta"))
    assert isinstance(refusal.value.inner_exception, DeviceError)


def test_the_code_in_the_manual_runs():
    page = (ROOT / "docs/pytorch-compile.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?s)```python\n(.*?)```", page)
    assert blocks
    exec("\n".join(blocks), {"__name__": __name__})


@pytest.mark.slow
def test_the_example_learns_and_keras_is_not_imported():
    script = (
        "import runpy, sys; sys.argv[1:] = ['1']; "
        f"runpy.run_path({str(ROOT / 'examples/pytorch_digits.py')!r}, run_name='__main__'); "
        "assert 'keras' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy ([\d.]+)", done.stdout)[1]) > 0.8
