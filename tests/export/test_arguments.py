"""`export` as it is called from Python."""

import pytest
import torch

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.export import export
from tests.blob_files import write_blobs
from tests.models import mlp, quiet_export


def test_names_may_be_a_list_or_written_as_in_a_flag(tmp_path):
    names = {"labels": "no, yes", "sample": ["4"], "model_output": [0]}
    result = quiet_export(mlp(outputs=2), tmp_path / "m.edgeuq", **names)
    assert edgeuq.load(result.path).labels == ("no", "yes")
    assert result.sampled == ("4",)


def test_a_string_is_never_a_label_for_each_character(tmp_path):
    with pytest.raises(EdgeuqError, match="3 different names"):
        quiet_export(mlp(), tmp_path / "m.edgeuq", labels="a,b")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: mlp().state_dict(), {}, "Cannot export this OrderedDict.*state_dict"),
        (lambda: [mlp(), None], {}, "Cannot export this NoneType"),
        (list, {}, "no model to export"),
        (mlp, {"add_dropout": "0.1"}, "above 0 and below 1"),
        (mlp, {"preprocess": {"size": 8, "channels": 0}}, "not positive"),
        (mlp, {"preprocess": {"vocabulary": {"<unk>": 0, "a": -1}}}, "negative or too large"),
    ],
)
def test_a_wrong_argument_is_named(source, options, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        export(source(), tmp_path / "m.edgeuq", **options)


def test_a_warning_about_the_example_is_heard_and_the_name_loses_its_suffixes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.save(mlp(), "best-v1.5.pth.tar")
    with pytest.warns(EdgeuqWarning) as notes:
        result = export("best-v1.5.pth.tar", example=write_blobs(tmp_path / "rows.csv", 9))
    assert sum("are read in that order" in str(note.message) for note in notes) == 1
    assert result.path.name == "best-v1.5.edgeuq"
