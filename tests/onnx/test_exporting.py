"""Export's probes, on plain functions. `tests/keras/test_export.py` has whole models."""

import numpy as np
import pytest
from onnx_cases import assert_close, floats, peer

from gingham import ops
from gingham.onnx.export.model import save
from gingham.onnx.export.probing import LONG, Spec

SPECS = [Spec("x", (None, None), np.dtype("float32"))]


@pytest.mark.parametrize("part", [slice(512), slice(100), slice(2048), slice(1, -1)], ids=str)
def test_a_slice_keeps_a_bound_that_the_usual_probes_do_not_reach(part, tmp_path, capsys):
    save(lambda xs: {"y": ops.mean(xs[0][:, part], 1)}, SPECS, tmp_path / "m.onnx", "m", None)
    assert "another rule" not in capsys.readouterr().err
    session = peer(tmp_path / "m.onnx")
    for x in floats(2, 7), floats(2, 300), floats(2, 6000):
        assert_close(session.run(None, {"x": x}), [x[:, part].mean(1)])


def test_another_rule_at_a_far_length_is_reported(tmp_path, capsys):
    def function(xs):
        return {"y": xs[0] * 2 if xs[0].shape[1] > 1000 else xs[0] + 2}

    save(function, SPECS, tmp_path / "m.onnx", "m", None)
    assert f"when a free size is {LONG}," in capsys.readouterr().err
