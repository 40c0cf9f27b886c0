"""The `onnx.backend.base` interface, by which ONNX's own tests run a backend.

    onnx.backend.test.BackendTest(gingham.onnx.backend, __name__)

"CPU" means Gingham's current device, so GINGHAM_DEVICE chooses where the tests run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from gingham.onnx.errors import UnsupportedError
from gingham.onnx.reading import NEWEST_OPSET
from gingham.onnx.session import InferenceSession
from gingham.runtime import choice


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, for inputs by name, in order, or as a single array."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [x.name for x in self.session.get_inputs()]
            if len(given) != len(names):
                raise ValueError(f"The model takes {len(names)} inputs, not {len(given)}.")
            inputs = dict(zip(names, given, strict=True))
        return tuple(self.session.run(None, inputs))


class Backend(base.Backend):
    """Gingham as an ONNX backend. A device is "CPU", "CUDA" for any GPU, or one of our ids."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the device exists."""
        if device.startswith("CUDA"):
            return bool(choice.gpus())
        return device == "CPU" or any(x.id == device for x in choice.devices())

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether Gingham has every op and type in the model."""
        try:
            InferenceSession(model)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """The model, loaded."""
        providers = [] if device == "CPU" else [device.replace("CUDA", "gpu")]
        return BackendRep(InferenceSession(model, providers=providers))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The outputs of one node, at `opset_version` or else the newest."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ins, outs = ([ValueInfoProto(name=x) for x in names if x] for names in (feeds, node.output))
        version = 1 if node.domain else kwargs.get("opset_version", NEWEST_OPSET)
        opsets: Sequence[Any] = [helper.make_opsetid(node.domain, version)]
        model = helper.make_model(
            helper.make_graph([node], "node", ins, outs), opset_imports=opsets
        )
        return cls.prepare(model, device).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
