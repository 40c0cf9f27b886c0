"""Without PyTorch these tests are left out. With GINGHAM_TESTS_NEED_TORCH=1, that is an error."""

import importlib.metadata
import logging
import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "pytorch"))  # for its models
sys.path.append(str(Path(__file__).parent))

try:
    importlib.metadata.version("torch")
except importlib.metadata.PackageNotFoundError:
    if os.environ.get("GINGHAM_TESTS_NEED_TORCH") == "1":
        raise
    collect_ignore_glob = ["*.py"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    logging.getLogger("torch.__trace").handlers.clear()  # with pytest's there, it logs every graph
    torch.compiler.reset()
    torch.manual_seed(0)
