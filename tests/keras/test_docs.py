"""The code in the Keras pages of docs/."""

import re
from operator import attrgetter
from pathlib import Path

import keras
import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["keras.md", "from-tf-keras.md", "gradient-tape.md"])
def test_the_code_runs(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"))
    assert blocks
    exec("\n".join(blocks), {})


def test_the_new_names_exist():
    porting = (DOCS / "from-tf-keras.md").read_text("utf-8").split("## Porting")[1]
    rows = re.findall(r"(?m)^\|.*\|(.*)\|$", porting)
    names = re.findall(r"`(?:keras\.|(?=ops\.))([\w.]+)", " ".join(rows))
    assert len(names) > 20
    for name in names:
        assert callable(attrgetter(name)(keras))
