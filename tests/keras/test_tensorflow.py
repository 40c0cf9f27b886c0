"""TensorFlow's programs. Its functions are replaced for good, so each part has its own process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def needs_tensorflow():
    if not importlib.util.find_spec("tensorflow"):
        assert not os.environ.get("GINGHAM_TESTS_NEED_TENSORFLOW")
        pytest.skip("pip install tensorflow-cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "parts"), [("1", "rows programs inputs"), ("0", "refusals inputs")]
)
def test_beside_tensorflow(option, parts):
    needs_tensorflow()
    files = [TESTS / "tensorflow_programs" / f"check_{part}.py" for part in parts.split()]
    command = [sys.executable, "-m", "pytest", "-n0", "-q", *files]
    done = subprocess.run(
        command, env=os.environ | {"GINGHAM_TENSORFLOW": option}, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["keras, tensorflow as tf", "tensorflow as tf, keras"])
def test_the_variable_alone_runs_a_script_that_asks_for_tensorflow(imports, tmp_path):
    needs_tensorflow()
    (tmp_path / "gingham.pth").write_bytes((TESTS.parent / "src" / "gingham.pth").read_bytes())
    script = f"""
import os, site
site.addsitedir({str(tmp_path)!r})  # as Python does when it starts
os.environ["KERAS_BACKEND"] = "tensorflow"
import {imports}
print(type(tf.keras.backend.mean(tf.exp(keras.ops.ones(2)))).__module__)
"""
    settings = {k: x for k, x in os.environ.items() if not k.startswith("KERAS_")}
    settings["GINGHAM_TENSORFLOW"] = "1"
    printed = subprocess.check_output([sys.executable, "-c", script], env=settings, text=True)
    assert printed.strip() == "gingham.tracing.tensor"
