"""The recipes under export/ that need no download run as they are."""

import runpy
from pathlib import Path

import pytest

from edgeuq.bundle import open_bundle

RECIPES = Path(__file__).parent.parent / "export"


@pytest.mark.parametrize("recipe", ["tabular", "word_model", "own_cnn"])
def test_a_recipe_writes_a_bundle_and_scores_with_it(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = runpy.run_path(str(RECIPES / f"{recipe}.py"))["scores"]
    assert set(scores.prediction) <= set(open_bundle().manifest.labels)
    assert scores.mutual_information.max() > 0
