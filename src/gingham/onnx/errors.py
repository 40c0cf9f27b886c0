"""The two ways in which a model is refused."""


class ModelError(ValueError):
    """The model is damaged, breaks ONNX's rules or a stated limit, or does not fit its inputs."""


class UnsupportedError(NotImplementedError):
    """The model is valid, but uses an op, an option or a type that Gingham lacks."""
