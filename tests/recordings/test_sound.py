"""A long sound file, against clips that NumPy cuts from it."""

import json

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import edgeuq
from tests.models import quiet_export

RATE = 2000
SOUND = (np.random.default_rng(0).normal(size=3 * RATE) * np.linspace(0, 0.2, 3 * RATE)).astype("f")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """It takes clips of up to half a second, and hears any silence that is added."""
    torch.manual_seed(0)
    features = [nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(4, 2))
    model[1].weight.data *= 20
    settings = {"sample_rate": RATE, "seconds": 0.5, "pad": False}
    output = tmp_path_factory.mktemp("sound") / "m.edgeuq"
    return quiet_export(model, output, preprocess=settings).path


def scored(run_cli, bundle, sound):
    soundfile.write("long.wav", sound, RATE, "FLOAT")
    done = run_cli("score", "long.wav", "-b", bundle, "--hop", 0.25)
    assert done.exit_code == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_windows_are_those_of_numpy_from_a_file_and_a_stream(bundle, run_cli):
    model = edgeuq.load(bundle)
    clips = list(np.lib.stride_tricks.sliding_window_view(SOUND, RATE // 2)[:: RATE // 4])
    expected, stream = model.score(clips, sample_rate=RATE).confidence, model.stream(hop=0.25)
    assert np.ptp(expected) > 1e-3
    live = [each for piece in np.split(SOUND, [7, 1500, 1500, 4000]) for each in stream.add(piece)]
    for results in (scored(run_cli, bundle, SOUND), live):
        np.testing.assert_allclose([each["confidence"] for each in results], expected, atol=1e-5)
        assert [each["end"] for each in results] == np.arange(0.5, 3.1, 0.25).tolist()
    table = run_cli("score", "long.wav", "-b", bundle, "--hop", 0.25, "--format", "table").stdout
    assert "Clip" not in table and "2.75" in table


def test_a_short_file_scores_as_it_does_without_a_hop(bundle, run_cli):
    (result,) = scored(run_cli, bundle, SOUND[-300:])
    expected = edgeuq.load(bundle).score("long.wav").confidence
    assert result["confidence"] == pytest.approx(expected[0], abs=1e-6)


def test_a_stream_refuses_whole_numbers_of_no_known_range(bundle):
    with pytest.raises(edgeuq.RowError):
        edgeuq.load(bundle).stream(hop=0.25).add([1000, -2000, 3000])
