import pickle

import numpy as np
import pytest

import edgeuq
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head, fit_novelty
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences

TEXTS = sentences([3, 30, 1, 12, 12, 50, 7])


@pytest.mark.parametrize("fixture", ["text_bundle", "sampled_everywhere"])
def test_encoded_rows_score_as_the_rows_do(fixture, request):
    model = edgeuq.load(request.getfixturevalue(fixture), max_batch_tokens=64)
    encoded = pickle.loads(pickle.dumps(model.encode(TEXTS)))
    for options in ({}, {"method": "mc", "k": 7, "seed": 3, "dropout_rate": 0.4}):
        expected = model.score(TEXTS, **options).samples
        for rows in (slice(None), slice(2, 5), [6, 0, 0, 3], np.arange(7) % 2 == 0):
            found = model.score(encoded[rows], **options).samples
            np.testing.assert_allclose(found, expected[rows], atol=1e-5)


def test_truncation_is_told_once_and_counted_in_every_selection(text_bundle, recwarn):
    model = edgeuq.load(text_bundle)
    encoded = model.encode(sentences([5, 200, 5]))
    assert [model.score(encoded[rows]).truncated for rows in ([0, 1], [0, 2])] == [1, 0]
    assert [str(each.message)[:12] for each in recwarn] == ["1 of 3 texts"]


def test_rows_from_another_model_are_refused(text_bundle, sampled_everywhere):
    encoded = edgeuq.load(text_bundle).encode(TEXTS)
    with pytest.raises(edgeuq.EdgeuqError, match="another model"):
        edgeuq.load(sampled_everywhere).score(encoded)


@pytest.mark.filterwarnings("ignore:The columns")
def test_a_file_arrays_and_encoded_rows_give_the_same_fits(mlp_bundle, tmp_path):
    model = edgeuq.load(mlp_bundle)
    (known, classes), (new, new_classes) = blobs(200, 1), blobs(200, 2)
    forms = {
        "file": (write_blobs(tmp_path / "a.csv", 200, 1), write_blobs(tmp_path / "b.csv", 200, 2)),
        "arrays": ((known, classes), (new.tolist(), np.array(model.labels)[new_classes])),
        "encoded": ((model.encode(known), classes), (model.encode(new), new_classes)),
    }
    results = []
    for name, (train, validation) in forms.items():
        fit_head("laplace", train, mlp_bundle, output=tmp_path / name)
        fit_novelty(train, tmp_path / name)
        calibrate(validation, tmp_path / name)
        scores = edgeuq.load(tmp_path / name).score(blobs(20, 3)[0], method="laplace")
        results.append(np.column_stack([scores.probabilities, scores.hybrid]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-4)
    with pytest.raises(edgeuq.RowError, match="200 of the 200 rows"):
        calibrate(forms["file"][0], tmp_path / "encoded", method="softmax")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (blobs(50)[0], r"Pass \(inputs, labels\)"),
        ((blobs(50)[0], [0, 1]), "50 rows, but the labels have shape"),
        ((blobs(50)[0], ["z"] * 50), "Row 1: the label 'z' is unknown"),
        ((*blobs(50), None), "A tuple is read as"),
        (([], []), "no rows"),
    ],
)
def test_bad_rows_in_memory_are_explained(mlp_bundle, data, message):
    with pytest.raises(edgeuq.EdgeuqError, match=message):
        calibrate(data, mlp_bundle)


def test_the_bench_needs_rows_that_it_can_time(mlp_bundle):
    with pytest.raises(edgeuq.EdgeuqError, match="not encoded"):
        bench(edgeuq.load(mlp_bundle).encode(blobs(9)[0]), mlp_bundle)
