"""The interface, and what happens to bad files and bad feeds."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_cases import assert_close, floats, one_node, parsed, peer

import gingham
import gingham.onnx as ort
from gingham.backends.device import DeviceError
from gingham.onnx import InferenceSession, ModelError, UnsupportedError, functions

W = floats(4, 5000)


def dense():
    text = """g (float[batch, 4] x) => (float[batch, 5000] y, float[?, 4] same) {
        y = MatMul(x, w)
        same = Identity(x)
    }"""
    return parsed(text, w=W)


def test_it_describes_itself_as_onnx_runtime_does():
    model = dense()
    helper.set_model_props(model, {"labels": "größe\n名"})
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    sessions = (
        InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]),
        peer(model),
    )
    ours, theirs = (
        [(x.name, x.type, x.shape) for x in (*s.get_inputs(), s.get_outputs()[0])]
        + [s.get_modelmeta().custom_metadata_map, s.get_modelmeta().graph_name]
        for s in sessions
    )
    assert ours == theirs


def test_outputs_are_picked_by_name_and_owned_by_the_caller():
    session, x = InferenceSession(dense()), floats(3, 8)[:, ::2]
    same, y = session.run(["same", "y"], {"x": x})
    assert_close([same, y], [x, x @ W])
    same[...] = 0
    assert x.any()
    assert_close(session.run(["y"], {"x": x.tolist()}), [y])
    assert_close(session.run(["y"], {"x": x.astype(">f4")}), [y])


def test_weights_go_to_a_device_once_whatever_the_shape(opencl):
    session = InferenceSession(dense())
    with gingham.record() as record:
        for rows in (1, 2, 1):
            session.run(None, {"x": floats(rows, 4)})
    assert W.nbytes < record.bytes_in < 1.1 * W.nbytes
    assert session.get_providers() == [opencl.id] == list(record.launches)


def test_a_bound_output_stays_on_the_device(opencl):
    session = InferenceSession(parsed("g (float[N] x) => (y) { y = Add(x, x) }"))
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2]))
    binding.bind_output("y")
    with gingham.record() as record:
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
    assert (record.bytes_out, value.device_name()) == (0, opencl.id)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [8, 16]
    target = np.zeros(2, np.float32)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(target))
    session.run_with_iobinding(binding)
    assert target.tolist() == [8, 16]


def test_an_ort_value_shares_nothing_with_the_model_or_a_feed():
    text = "g (float[2] x) => (a, b, c) { a = Identity(x) b = Shape(x) c = Identity(w) }"
    session, x = InferenceSession(parsed(text, w=np.float32([1, 2]))), np.float32([3, 4])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name in "abc":
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    runs = binding.get_outputs(), session.run_with_ort_values(None, {"x": ort.OrtValue(x)})
    x[...] = 0
    for same, shape, weight in runs:
        assert same.numpy().tolist() == [3, 4]
        shape.update_inplace(np.int64([9]))
        weight.update_inplace(np.float32([9, 9]))
    assert [y.tolist() for y in session.run(["b", "c"], {"x": x})] == [[2], [1, 2]]
    target = ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    binding.bind_ortvalue_output("c", target)
    session.run_with_iobinding(binding)
    assert target.numpy().tolist() == [1, 2]


def test_options_that_are_not_met_are_reported_once(capsys):
    for _ in range(2):
        InferenceSession(dense(), ort.SessionOptions(intra_op_num_threads=1025))
    assert capsys.readouterr().err.count("Set GINGHAM_THREADS=1025") == 1


def test_providers(monkeypatch, capsys):
    monkeypatch.delenv("GINGHAM_DEVICE", raising=False)
    absent = "CUDAExecutionProvider", {"device_id": 99}
    with pytest.raises(DeviceError, match="CUDAExecutionProvider"):
        InferenceSession(dense(), providers=[absent])
    session = InferenceSession(dense(), providers=[absent, "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert "using cpu, a later one of the providers" in capsys.readouterr().err
    with gingham.device("reference"):
        assert InferenceSession(dense(), providers=["CPUExecutionProvider"]).get_providers() == [
            "reference"
        ]
        assert InferenceSession(dense(), providers=["cpu"]).get_providers() == [
            "CPUExecutionProvider"
        ]


def test_threads_share_a_session():
    session, feeds = InferenceSession(dense()), [floats(1 + n % 2, 4) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: session.run(["y"], {"x": x})[0], feeds)
    assert_close(list(results), [x @ W for x in feeds])


def test_it_imports_no_other_framework():
    program = """if True:
        import sys, numpy as np, gingham.onnx
        session = gingham.onnx.InferenceSession(sys.stdin.buffer.read())
        session.run(None, {"x": np.ones((1, 4), "f4")})
        assert not {"keras", "torch", "onnxruntime"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], input=dense().SerializeToString(), check=True)


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "not fed: 'x'"),
        (None, {"x": floats(1, 4), "z": 1}, "no input 'z'. It has 'x'"),
        (["z"], {"x": floats(1, 4)}, "no output 'z'"),
        (None, {"x": np.ones((1, 4))}, "takes float32, but was fed float64"),
        (None, {"x": floats(1, 5)}, r"has shape \['batch', 4\], but was fed \[1, 5\]"),
        (None, {"x": floats(4)}, "has shape"),
        (None, {"x": "text"}, "was fed a str"),
        (None, {"x": [[1], [2, 3]]}, r"was fed no tensor\(float\)"),
    ],
)
def test_a_wrong_feed(names, feed, message):
    with pytest.raises(ValueError, match=message):
        InferenceSession(dense()).run(names, feed)


def test_feeds_that_do_not_fit_a_node_name_it():
    model = parsed("g (float[N] a, float[M] b) => (y) { [join] y = Add(a, b) }")
    with pytest.raises(ModelError, match=r"Add node 'join', given float32\[2\], float32\[3\]"):
        InferenceSession(model).run(None, {"a": floats(2), "b": floats(3)})


@pytest.mark.parametrize("index", [4, -5, 2**32])
def test_an_index_out_of_range(index, device):
    session = InferenceSession(parsed("g (int64[N] i) => (y) { [words] y = Gather(w, i) }", w=W))
    assert_close(session.run(None, {"i": [3, -4]}), [W[[3, 0]]])
    with pytest.raises(ModelError, match="Gather node 'words': An index is out of range"):
        session.run(None, {"i": [0, index]})


def test_all_that_is_lacking_is_named_on_loading():
    model = parsed("""g (bool c, float[2] x, string[1] s) => (y) {
        a = local.Mystery(x)
        b = Relu<novel = 1>(a)
        y = If(c) <
            then_branch = yes () => (z) { z = TfIdfVectorizer(b) },
            else_branch = no () => (z) { z = com.microsoft.BeamSearch(b) }
        >
    }""")
    with pytest.raises(UnsupportedError) as refusal:
        InferenceSession(model)
    parts = "local.Mystery", "TfIdfVectorizer", "com.microsoft.BeamSearch", "'novel'", "string"
    assert all(part in str(refusal.value) for part in parts)
    with pytest.raises(UnsupportedError, match="opset 99"):
        InferenceSession(one_node("Relu", [floats(1)], opset=99)[0])


def test_options_that_are_lacking_are_named_on_loading():
    model = parsed("""g (float[2] x) => (a, b, c, d, e, f) {
        a = RoiAlign<mode = "max">(x, x, x)
        b = Dropout(x, , yes)
        c = com.microsoft.MultiHeadAttention<num_heads = 1>(x)
        d = com.microsoft.RotaryEmbedding<scale = 2.0>(x, x, x, x)
        e = com.microsoft.MatMulNBits<K = 2, N = 2, block_size = 16, bits = 3>(x, x, x)
        f, mean = BatchNormalization(x, x, x, x, x)
    }""", opset=13, yes=np.array(True))  # fmt: skip
    with pytest.raises(UnsupportedError) as refusal:
        InferenceSession(model)
    parts = (
        "max mode",
        "sampling_ratio",
        "Dropout",
        "packed inputs",
        "a scale",
        "3 bits",
        "opset 14",
    )
    assert [part for part in parts if part not in str(refusal.value)] == []


def test_names_stay_text(every_device):
    model, name = dense(), '*/ "); \n\x1b[2J{0}%s\\ 名 \0'
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    x = floats(2, 4)
    assert_close(InferenceSession(model).run([name], {"x": x}), [x @ W])
    model.graph.node[0].op_type = name
    with pytest.raises(UnsupportedError) as refusal:
        InferenceSession(model)
    assert str(refusal.value).isprintable()


@pytest.fixture
def with_side_file(tmp_path):
    """Saves the model in a folder of its own, saying that its weights are at a location."""
    path = tmp_path / "modèle" / "m.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="w.data")
    (tmp_path / "outside").write_bytes(W.tobytes())

    def save(**entries):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())
        return path

    return save


def test_the_file_may_be_overwritten_once_it_is_loaded(tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx")
    session, x = InferenceSession(path), floats(2, 4)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(session.run(["y"], {"x": x}), [x @ W])


def test_side_files(with_side_file):
    x, path = floats(2, 4), with_side_file()
    assert_close(InferenceSession(path).run(["y"], {"x": x}), [x @ W])
    with pytest.raises(ModelError, match="load it by its path"):
        InferenceSession(path.read_bytes())
    (path.parent / "odd").write_bytes(b"?" + W.tobytes())
    session = InferenceSession(with_side_file(location="odd", offset=1))
    assert_close(session.run(["y"], {"x": x}), [x @ W])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "outside the model's folder"),
        ({"location": "..\\outside"}, "outside the model's folder"),
        ({"location": "{folder}/outside"}, "outside the model's folder"),
        ({"location": "missing"}, "is not in"),
        ({"location": "long" * 100}, "is not in"),
        ({"offset": 8}, "cut short"),
        ({"offset": -8}, "cut short"),
        ({"offset": "far"}, "does not hold"),
        ({"length": 8}, "does not hold"),
    ],
)
def test_bad_side_files(entries, message, with_side_file, tmp_path):
    path = with_side_file(**{k: str(x).format(folder=tmp_path) for k, x in entries.items()})
    with pytest.raises(ModelError, match=message):
        InferenceSession(path)


@pytest.mark.skipif(os.name == "nt", reason="making a link needs a privilege on Windows")
def test_links_are_followed_only_as_far_as_the_model(with_side_file, tmp_path):
    path, snapshot = with_side_file(), tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("m.onnx", "w.data"):  # as in Hugging Face's cache
        (snapshot / name).symlink_to(path.parent / name)
    InferenceSession(snapshot / "m.onnx")
    (path.parent / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(with_side_file(location="link"))
    (path.parent / "loop").symlink_to(path.parent / "loop")
    with pytest.raises(ModelError, match="is not in"):
        InferenceSession(with_side_file(location="loop"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not an ONNX model"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (dense().SerializeToString()[:-100], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (parsed("g (float[1] x) => (y) { y = Relu(z) }"), "reads 'z', which nothing"),
        (parsed("g (float[1] x) => (y) { y = Add(x, y) }"), "its own output"),
        (parsed("g (float[1] x) => (y) { y = Add(x) }"), "must be 2 inputs"),
        (parsed("g (float[1] x) => (y) { y = Concat(x, x) }"), "attribute axis is missing"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_damaged_model(contents, message):
    with pytest.raises(ModelError, match=message):
        InferenceSession(contents)


def test_any_damage_is_explained():
    model = parsed("""g (float[N, 2, 5] x, bool c) => (y) <int64[2] flat = {0, -1}> {
        a = Conv<pads = [1, 1], strides = [2]>(x, w)
        b = Reshape(a, flat)
        d = Mish(b)
        y = If(c) <
            then_branch = yes () => (z) { z = Softmax<axis = 1>(d) },
            else_branch = no () => (z) { z = Cast<to = 7>(d) }
        >
    }""", w=floats(2, 2, 3))  # fmt: skip
    whole, chance = model.SerializeToString(), random.Random(0)
    feed, explained = {"x": floats(1, 2, 5), "c": np.array(True)}, 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice([0, 1, 2, 9, 100, 200])
        try:
            InferenceSession(damaged, providers=["reference"]).run(None, feed)
        except (ValueError, UnsupportedError) as error:
            assert type(error) in (ValueError, ModelError, UnsupportedError)
            explained += 1
    assert explained > 300


def calling(depth, calls):
    """A model whose functions each call the next so many times."""
    text = "g (float[1] x) => (y) { y = local.F0(x) }"
    for n in range(depth):
        op = f"local.F{n + 1}" if n + 1 < depth else "Neg"
        body = " ".join(f"v{k + 1} = {op}(v{k})" for k in range(calls))
        text += f'<domain: "local", opset_import: ["": 20]> F{n} (v0) => (v{calls}) {{ {body} }}'
    return parsed(text)


def test_limits_on_nesting_and_size():
    assert InferenceSession(calling(functions.DEEPEST, 1)).run(None, {"x": [2]})[0] == -2
    with pytest.raises(ModelError, match="more than 24 deep"):
        InferenceSession(calling(functions.DEEPEST + 1, 1))
    with pytest.raises(ModelError, match="more than 1,000,000 nodes"):
        InferenceSession(calling(20, 10))
    recursive = calling(2, 1)
    recursive.functions[0].node[0].op_type = "F0"
    with pytest.raises(ModelError, match="calls itself"):
        InferenceSession(recursive)
    huge = dense()
    huge.graph.initializer[0].dims[:] = [2**40, 2**40]
    with pytest.raises(ModelError, match="at most 32 axes and 2,147,483,647 elements"):
        InferenceSession(huge)
