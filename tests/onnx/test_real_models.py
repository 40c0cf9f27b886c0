"""Published models beside ONNX Runtime, at three input sizes each. They are downloaded."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_cases import assert_agrees, assert_close, floats, peer, rng

from gingham.onnx import InferenceSession

pytestmark = pytest.mark.slow
MINILM = "Xenova/all-MiniLM-L6-v2"


def from_hub(repository, name):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)


def from_package(package, name):
    try:
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"pip install --no-deps {package}")
    return next(str(x.locate()) for x in files if x.match(name))


def sentences():
    for batch, length in (1, 9), (2, 17), (3, 30):
        mask = np.ones((batch, length), np.int64)
        mask[-1, -2:] = 0
        ids = rng.integers(1000, 20000, mask.shape)
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def test_minilm():
    assert_agrees(from_hub(MINILM, "onnx/model.onnx"), *sentences())


def test_quantized_minilm():
    """A value that rounds to the neighbouring integer moves everything that follows it."""
    path = from_hub(MINILM, "onnx/model_quantized.onnx")
    ours, theirs, exact = (
        InferenceSession(path),
        peer(path),
        peer(from_hub(MINILM, "onnx/model.onnx")),
    )
    for feed in sentences():
        (a,), (b,), (c,) = (session.run(None, feed) for session in (ours, theirs, exact))
        assert np.linalg.norm(a - b) < np.linalg.norm(b - c)
        assert np.linalg.norm(a - c) < 1.1 * np.linalg.norm(b - c)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("*cls*.onnx", [(1, 3, 48, 192), (2, 3, 48, 96), (3, 3, 48, 130)]),
        ("*det*.onnx", [(1, 3, 64, 96), (2, 3, 32, 64), (1, 3, 128, 128)]),
        ("*rec*.onnx", [(1, 3, 48, 160), (2, 3, 48, 96), (1, 3, 48, 320)]),
    ],
)
def test_ocr(name, shapes):
    images = [floats(*shape) for shape in shapes]
    for image in images:  # dark strokes on a light ground, so that there is text to detect
        image[...] = 1 + image / 10
        image[:, :, 12:24, 8:-8] = np.sign(floats(12, image.shape[3] - 16))
    assert_agrees(from_package("rapidocr", name), *[{"x": x} for x in images], tolerance=2e-4)


def test_magika():
    feeds = [{"bytes": rng.integers(0, 256, (batch, 2048), np.int32)} for batch in (1, 2, 5)]
    assert_agrees(from_package("magika", "model.onnx"), *feeds)


def test_silero():
    feeds = [
        {
            "input": floats(batch, size) / 10,
            "state": floats(2, batch, 128) / 10,
            "sr": np.array(rate),
        }
        for batch, size, rate in [(1, 576, 16000), (3, 576, 16000), (2, 288, 8000)]
    ]
    assert_agrees(from_package("silero-vad", "silero_vad.onnx"), *feeds)


def test_piper():
    path = from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    no_noise = np.float32([0, 1, 0])
    feeds = [
        {"input": rng.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": no_noise}
        for n in (7, 12, 20)
    ]
    assert_agrees(path, *feeds, tolerance=1e-4)


def test_kokoro():
    """In three parts, each from ONNX Runtime's values, since two steps magnify any rounding.

    It sums its pitch into angles of thousands of radians, and it takes the phase of spectra that
    are all rounding error.
    """
    model = onnx.load(from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    cuts = [x for x in model.graph.node if x.name.endswith(("f0_upsamp/Resize", "/STFT"))]
    names = [node.output[0] for node in cuts]
    outputs = [model.graph.output.add(name=name) for name in names]
    theirs = peer(model)
    for node, name, output in zip(cuts, names, outputs, strict=True):
        node.output[0] = output.name = f"own {name}"
        model.graph.input.add(name=name)
    ours = InferenceSession(model)
    for length in (4, 6, 9):
        ids, speed = rng.integers(1, 150, (1, length)), np.float32([1.5])
        feed = {"input_ids": ids, "style": floats(1, 256) / 10, "speed": speed}
        expected = theirs.run(None, feed)
        results = ours.run(None, feed | dict(zip(names, expected[1:], strict=True)))
        assert_close(results, expected, 2e-3)


def test_the_example():
    pytest.importorskip("tokenizers")
    script = Path(__file__).parents[2] / "examples" / "embed_sentences.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert "Kittens" in done.stdout.splitlines()[1]
