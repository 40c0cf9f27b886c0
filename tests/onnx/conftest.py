from importlib.util import find_spec

# The `test` extra brings onnx. The runs under emulation do without it.
collect_ignore_glob = [] if find_spec("onnx") else ["test_*.py"]
