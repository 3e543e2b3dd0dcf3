import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from edgeuq import EdgeuqError
from edgeuq import bundle as stored
from edgeuq.bench.datasets import describe_dataset, generate_dataset
from edgeuq.errors import BadRowError
from edgeuq.modalities.image.pixels import ImageSettings
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.tabular.preprocessor import NumberSettings
from edgeuq.modalities.text.tokens import TextSettings
from edgeuq.tables import Rows


@pytest.mark.parametrize(
    ("settings", "dtype", "shape"),
    [
        (TextSettings(max_tokens=12), "int64", ("tokens",)),
        (ImageSettings(size=(6, 9), channels=1), "float32", (1, 6, 9)),
        (NumberSettings(mean=(900.0,) * 6, std=(2.0,) * 6), "float32", (2, 3)),
        (NumberSettings(), "int64", (5,)),
    ],
)
def test_generated_rows_suit_the_model(settings, dtype, shape, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    role = "ids" if "tokens" in shape else "values"
    inputs = (ModelInput(name="x", role=role, dtype=dtype, shape=("batch", *shape)),)
    manifest = stored.Manifest(labels=(), inputs=inputs, preprocess=settings, encoders=(), heads={})
    rows = generate_dataset(manifest).take(np.arange(3))
    prepared = manifest.modality.preprocessor(
        lambda n: (tmp_path / n, (tmp_path / n).read_bytes())
    )(rows.inputs)
    fed = prepared.feed(slice(0, 3))["x"]
    assert len(fed) == 3 and np.abs(fed).max() < 6 and not prepared.truncated


def test_the_id_follows_the_rows_and_labels_and_not_the_name():
    def id_of(name, texts, labels):
        return describe_dataset(Rows(np.arange(2), texts, truth=np.array(labels), source=name)).id

    first = id_of("a.csv", ["ab", "c"], [0, 1])
    assert first == id_of("b.csv", ["ab", "c"], [0, 1])
    assert first not in (id_of("a.csv", ["a", "bc"], [0, 1]), id_of("a.csv", ["ab", "c"], [1, 1]))


def test_a_bad_row_in_a_sample_keeps_its_number_in_the_file():
    sample = Rows(np.array([1, 2, 3]), list("abc"), source="d.csv").take(np.array([2, 0]))
    with pytest.raises(EdgeuqError, match=r"Row 3 of d\.csv: bad"), sample.naming_bad_rows():
        raise BadRowError(0, "bad")
