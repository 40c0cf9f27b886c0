"""The code in the manual. A recipe is skipped without its library, and downloads its model."""

import re
from pathlib import Path

import pytest

import gingham

DOCS = Path(__file__).parents[3] / "docs"


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"))


def run(code):
    with gingham.record() as record:
        exec(code, {"__name__": __name__})
    assert record.launches
    assert not record.host_ops


def test_the_first_example():
    run("\n".join(blocks("pytorch.md")))


RECIPES = {
    "pipeline": "transformers",
    "Trainer": "accelerate",
    "peft": "peft",
    "Lightning": "lightning",
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(recipe, cpu, tmp_path, monkeypatch):
    pytest.importorskip(RECIPES[recipe])
    monkeypatch.chdir(tmp_path)
    prelude, *recipes = blocks("pytorch-recipes.md")
    run(prelude + dict(zip(RECIPES, recipes, strict=True))[recipe])
