"""A model of sound, through every command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile

import edgeuq
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.errors import OptionError
from edgeuq.fit import fit_novelty
from edgeuq.tables import ReadOptions
from tests.audio.sounds import PITCHES, tone, write_folder
from tests.manual import ROOT, blocks, commands

RELEASED = ROOT / "tests/released/format-1"


def results(done):
    assert done.exit_code == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def damaged(tmp_path):
    """A folder whose first and last clips are good."""
    (folder := tmp_path / "damaged").mkdir()
    soundfile.write(folder / "a.wav", tone(300, 0.2, 8000), 8000)
    (folder / "b.wav").touch()
    soundfile.write(folder / "c.wav", np.zeros(0), 8000)
    (folder / "d.wav").write_bytes((folder / "a.wav").read_bytes()[:900])
    (folder / "e.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    soundfile.write(folder / "f.MP3", tone(1900, 0.3, 44100), 44100)
    return folder


def test_a_folder_a_table_and_one_file_give_the_same_results(run_cli, listener_bundle, tmp_path):
    folder = write_folder(tmp_path / "clips", 2, rate=22050)
    listed = results(run_cli("score", folder, "-b", listener_bundle))
    assert [row["prediction"] for row in listed] == [name for name in PITCHES for _ in range(2)]
    (folder / "a.csv").write_text("\n".join(["n,audio", *(f"1,{r['file']}" for r in listed)]))
    assert results(run_cli("score", folder / "a.csv", "-b", listener_bundle)) == listed
    (alone,) = results(run_cli("score", folder / listed[3]["file"], "-b", listener_bundle))
    assert alone["probabilities"] == pytest.approx(listed[3]["probabilities"], abs=1e-5)


def test_bad_clips_stop_the_run_or_keep_their_places(run_cli, listener_bundle, damaged):
    stopped = run_cli("score", damaged, "-b", listener_bundle)
    assert stopped.exit_code == 1 and "Row 2: Cannot read" in stopped.stderr
    done = run_cli("score", damaged, "-b", listener_bundle, "--on-error", "skip")
    first, *bad, last = results(done)
    assert (first["prediction"], last["prediction"]) == ("low", "high")
    causes = ["b.wav as audio", "c.wav is empty", "d.wav ends before", "FLAC, OGG or MP3"]
    assert all(cause in row["error"] for cause, row in zip(causes, bad, strict=True))
    assert "1 of 2 audio clips were cut to the model's limit of 0.25 s" in done.stderr


@pytest.mark.parametrize("name", ["text", "numbers", "image-int8"])
def test_other_models_refuse_sound_as_sound(run_cli, damaged, name):
    done = run_cli("score", damaged / "a.wav", "-b", RELEASED / f"{name}.edgeuq")
    assert done.exit_code == 1 and "read as audio, but this model takes" in done.stderr
    with pytest.raises(OptionError, match="Leave out `sample_rate`"):
        edgeuq.load(RELEASED / f"{name}.edgeuq").score(np.zeros(4), sample_rate=8000)


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_the_manual_runs(run_cli, listener_bundle, copy_of, hurried):
    copy_of(listener_bundle).rename("sounds.edgeuq")
    for seed, split in enumerate(("train", "validation", "test")):
        write_folder(Path("DATA", split), 20, seed)
    Path("DATA/noise").mkdir()
    for seed in range(12):
        noise = np.random.default_rng(seed).normal(0, 0.1, 2000)
        soundfile.write(f"DATA/noise/{seed}.wav", noise, 8000)
    soundfile.write("DATA/clip.wav", tone(900, 0.2, 48000), 48000)
    names, said = {}, {}
    for language, block in blocks((ROOT / "docs/audio.md").read_text()):
        if language == "python":
            exec(block, names)
        for command in (c for c in commands(block) if language == "sh" and c[0] != "export"):
            done = said[command[0]] = run_cli(*command)
            assert done.exit_code == 0, (command, done.stderr)

    assert names["scores"].prediction.tolist() == ["middle"]
    scored = results(said["score"])
    assert all(row["set"] in ([], [row["file"].partition("/")[0]]) for row in scored)
    assert min(edgeuq.load().score(Path("DATA/noise").iterdir()).novelty) > 0.95
    assert "an audio clip, in mono at 8,000 Hz, brought to 0.25 s" in run_cli("info").stdout
    assert "laplace" in said["bench"].stdout and "laplace" in Path("report.html").read_text()
    session = onnxruntime.InferenceSession("sounds.onnx", providers=["CPUExecutionProvider"])
    clip = soundfile.read(f"DATA/test/{scored[0]['file']}", 2000, dtype="float32", fill_value=0)[0]
    (found,) = session.run(["probabilities"], {"waveform": clip[None]})
    np.testing.assert_allclose(found[0], list(scored[0]["probabilities"].values()), atol=1e-4)


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_arrays_calibrate_and_fit_as_their_files_do(listener_bundle, tmp_path):
    paths = sorted(write_folder(tmp_path / "clips", 20, rate=11025).glob("*/*.wav"))
    arrays, labels = (
        [soundfile.read(p, dtype="int16")[0] for p in paths],
        [p.parent.name for p in paths],
    )
    encoded = edgeuq.load(listener_bundle).encode(arrays, sample_rate=11025)
    given = [tmp_path / "clips", (arrays, labels), (encoded, labels)]
    fields = []
    for number, rows in enumerate(given):
        copy, reading = tmp_path / f"{number}.edgeuq", ReadOptions(sample_rate=11025)
        calibrate(rows, listener_bundle, output=copy, reading=reading)
        fit_novelty(rows, copy, reading=reading)
        scores = edgeuq.load(copy).score(tone(600, 0.2, 8000), sample_rate=8000)
        fields.append([*scores.probabilities[0], *scores.novelty])
    np.testing.assert_allclose(fields[1:], [fields[0]] * 2, atol=1e-4)


def test_made_up_clips_serve_for_timing(meter_bundle):
    model = edgeuq.load(meter_bundle)
    clips = open_bundle(meter_bundle).manifest.modality.made_up_rows(np.random.default_rng(0))
    assert np.ptp(model.score(clips[:9]).samples[:, 0, 0]) > 0


def test_scoring_imports_no_training_library(listener_bundle, damaged):
    code = "import sys, edgeuq; edgeuq.load(sys.argv[1]).score(sys.argv[2]); print(*sys.modules)"
    arguments = [sys.executable, "-c", code, listener_bundle, damaged / "f.MP3"]
    loaded = set(subprocess.run(arguments, capture_output=True, cwd=ROOT).stdout.decode().split())
    assert {"soundfile", "soxr"} <= loaded
    assert not loaded & {"torch", "transformers", "onnx", "onnx_ir", "scipy"}


@pytest.mark.slow
def test_ray_gives_the_same_results(run_cli, listener_bundle, damaged, monkeypatch):
    write_folder(damaged / "more", 15)
    arguments = ("score", damaged, "-b", listener_bundle, "--on-error", "skip", "--method", "mc")
    here = run_cli(*arguments)
    # In a process of its own, since Ray would remember the token of an earlier test's HOME.
    with tempfile.TemporaryDirectory() as scratch:  # short, as a socket's path must be
        monkeypatch.setenv("HOME", scratch)
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        command = [sys.executable, "-m", "edgeuq", *arguments, "--engine", "ray", "--workers", "1"]
        there = subprocess.run(command, capture_output=True, text=True)
    assert there.returncode == 0, there.stderr
    found = map(json.loads, there.stdout.splitlines())
    for ours, theirs in zip(results(here), found, strict=True):
        assert theirs.pop("probabilities", 0) == pytest.approx(
            ours.pop("probabilities", 0), abs=1e-5
        )
        assert theirs == pytest.approx(ours, abs=1e-4)
    assert "1 of 47 audio clips were cut" in there.stderr
