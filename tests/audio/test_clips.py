"""Files and arrays as clips."""

import dataclasses
import struct
import sys
import tracemalloc
import wave

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import edgeuq
from edgeuq.bundle import open_bundle
from edgeuq.bundle.manifest import first_fault
from edgeuq.errors import EdgeuqError, EdgeuqWarning, OptionError, RowError
from edgeuq.modalities.audio import waveforms
from edgeuq.modalities.audio.clips import Clip, clip_rows, read_clip
from edgeuq.modalities.audio.filter_bank import FilterBank
from edgeuq.tables import ReadOptions
from edgeuq.tables.rows import row_hashes
from tests.audio.sounds import noisy_tones, tone

CLIP = tone(500, 0.5, 8000)


def levels(clips):
    """What the meter gives."""
    return [[np.mean(np.square(clip)), np.sum(clip)] for clip in clips]


@pytest.fixture
def meter(meter_bundle):
    return edgeuq.load(meter_bundle, device="cpu")


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_pcm_is_scaled_to_its_full_range(tmp_path, width):
    full = 2 ** (8 * width - 1)
    values = [-full, -full // 2, 0, full // 4]
    stored = [(v + 128 * (width == 1)).to_bytes(width, "little", signed=width > 1) for v in values]
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, width, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(stored))
    assert read_clip(tmp_path / "a.wav", 8000, 99).tolist() == [-1, -0.5, 0, 0.25]
    if width != 3:
        array = np.frombuffer(b"".join(stored), {1: "u1", 2: "<i2", 4: "<i4"}[width])
        assert read_clip(Clip(array, 8000), 8000, 99).tolist() == [-1, -0.5, 0, 0.25]


@pytest.mark.parametrize(
    ("suffix", "subtype", "tolerance"),
    [
        ("wav", "FLOAT", 1e-5),
        ("flac", None, 1e-4),
        ("aiff", None, 1e-4),
        ("ogg", None, 0.05),
        ("mp3", None, 0.03),
    ],
)
@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_any_form_gives_the_sound_at_the_models_rate(tmp_path, suffix, subtype, tolerance, rate):
    sound, other = tone(500, 1, rate), tone(900, 1, rate)
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.column_stack([sound + other, sound - other]), rate, subtype)
    nameless = path.rename(tmp_path / "0.row")  # as on a worker
    np.testing.assert_allclose(
        read_clip(nameless, 16000, 10**6), tone(500, 1, 16000), atol=tolerance
    )


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "flac"])
def test_reading_in_blocks_equals_reading_at_once(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", tone(500, 4, 44100), 44100)
    np.testing.assert_allclose(read_clip(path, 44100, 10**6), soundfile.read(path)[0], atol=1e-6)


def test_what_lies_above_the_models_range_does_not_fold_into_it():
    assert np.abs(read_clip(Clip(tone(9000, 0.5, 44100), 44100), 8000, 10**6)).max() < 1e-4


@pytest.mark.parametrize("seed", range(8))
def test_a_cut_clip_is_the_start_of_the_whole_one(seed):
    rng = np.random.default_rng(seed)
    clip = Clip(rng.normal(0, 0.1, (90_000, rng.integers(1, 4))), int(rng.integers(4000, 50_000)))
    whole, most = read_clip(clip, 16000, 10**7), int(rng.integers(1, 28_000))
    assert abs(len(whole) - 90_000 * 16000 / clip.rate) <= 1
    np.testing.assert_array_equal(read_clip(clip, 16000, most), whole[: most + 1])


def test_a_long_file_is_not_read_to_its_end(tmp_path, meter):
    soundfile.write(path := tmp_path / "long.wav", np.zeros((2_000_000, 2), np.int16), 44100)
    meter.score(CLIP, sample_rate=44100)
    tracemalloc.start()
    try:
        with pytest.warns(EdgeuqWarning, match="1 of 1 audio clips were cut .* limit of 1 s"):
            meter.encode([path])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_clips_keep_their_own_lengths_and_only_longer_ones_are_counted(meter, monkeypatch):
    monkeypatch.setattr(waveforms, "_KEPT_SAMPLES", 9000)  # the later ones are decoded twice
    clips = noisy_tones([8000, 8001, 30, 31, 30, 20_000, 1, 79, 80, 81], 8000)
    with pytest.warns(EdgeuqWarning, match="2 of 10 audio clips were cut"):
        scores = meter.score(clips, sample_rate=8000)
    assert scores.truncated == 2
    np.testing.assert_allclose(scores.samples[:, 0], levels(c[:8000] for c in clips), 1e-4, 1e-6)


def test_a_file_that_changes_between_its_two_readings_is_refused(tmp_path, meter, monkeypatch):
    monkeypatch.setattr(waveforms, "_KEPT_SAMPLES", 0)
    soundfile.write(path := tmp_path / "a.wav", CLIP, 8000)
    prepared = meter._engine.prepare([path])
    soundfile.write(path, CLIP[:100], 8000)
    with pytest.raises(RowError, match="changed while it was read"):
        prepared.feed(slice(0, 1))


def test_every_form_of_one_clip_scores_alike(tmp_path, meter):
    soundfile.write(path := tmp_path / "a.wav", CLIP, 8000, "FLOAT")
    stereo = np.column_stack([2 * CLIP, 0 * CLIP])
    forms = [
        *(path, str(path), np.array([str(path)]), pd.Series([path], index=[7])),
        pd.DataFrame({"id": [1], "Audio path": [str(path)]}),
        *(CLIP, CLIP.tolist(), CLIP.astype(float), torch.tensor(CLIP), CLIP[None], iter([CLIP])),
        *(stereo, [stereo], [stereo.T], stereo[None], stereo.T[None]),
    ]
    for form in forms:
        found = meter.score(form, sample_rate=8000).samples[:, 0]
        np.testing.assert_allclose(found, levels([CLIP]), atol=1e-5)
    own_rate = {"array": tone(500, 0.5, 22050), "sampling_rate": 22050}
    np.testing.assert_allclose(meter.score(own_rate).samples[:, 0], levels([CLIP]), atol=1e-4)


@pytest.mark.parametrize(
    ("values", "rate", "kind", "message"),
    [
        (CLIP, None, OptionError, "Add `sample_rate=`"),
        (CLIP, 44.1, OptionError, "whole number of Hz"),
        (CLIP, 0, OptionError, "whole number of Hz"),
        (CLIP, "8000", OptionError, "whole number of Hz"),
        (CLIP, 4, RowError, "too far from the model's 8,000 Hz"),
        ([CLIP, None], 8000, RowError, "Row 2: this NoneType is not a clip"),
        (b"RIFF", 8000, RowError, "bytes is not a clip"),
        ((CLIP, 8000), 8000, RowError, "Row 2: this int is not a clip"),
        ([CLIP, CLIP[:0]], 8000, RowError, "Row 2: the clip is empty"),
        ([CLIP * np.nan], 8000, RowError, "not finite"),
        ([1, 2, 3], 8000, RowError, "int64 samples have no known range"),
        ([np.zeros((40, 100))], 8000, RowError, r"\[40, 100\] is not a clip"),
        ([], 8000, RowError, "no rows"),
        ("absent.wav", None, RowError, "Cannot read absent.wav"),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), None, RowError, "which column"),
    ],
)
def test_bad_values_are_explained(meter, values, rate, kind, message):
    with pytest.raises(kind, match=message):
        meter.score(values, sample_rate=rate)


def test_floats_on_the_scale_of_integers_are_refused(meter, tmp_path):
    soundfile.write(tmp_path / "a.wav", CLIP * 32768, 8000, "FLOAT")
    for clip in (CLIP * 32768, tmp_path / "a.wav"):
        with pytest.raises(RowError, match="divide them by 32768"):
            meter.score(clip, sample_rate=8000)


def test_a_recording_whose_header_has_no_size_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", CLIP, 8000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + struct.pack("<I", 2**32 - 1) + content[44:])
    np.testing.assert_allclose(read_clip(path, 8000, 10**6), CLIP, atol=1e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_damaged_files_give_samples_or_a_row_error(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", CLIP, 8000)
    whole, rng, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(40):
        damaged = whole[: rng.choice([len(whole), rng.integers(1, len(whole))])].copy()
        damaged[rng.integers(min(64, len(damaged)), size=2)] = rng.integers(256, size=2)
        damaged.tofile(path)
        try:
            assert 0 < len(read_clip(path, 16000, 4000)) <= 4001
        except RowError as error:
            refused += 1
            assert str(path) in str(error)
    assert refused


def test_a_missing_extra_is_no_bad_row(tmp_path, meter, monkeypatch):
    for name in ("soundfile", "soxr"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(meter.score(CLIP, sample_rate=8000)) == 1
    for values in (tmp_path / "a.wav", CLIP):
        with pytest.raises(EdgeuqError, match=r'pip install "\.\[audio\]"') as caught:
            meter.score(values, sample_rate=16000)
        assert not isinstance(caught.value, RowError)


def test_arrays_are_hashed_by_their_samples():
    hashes = row_hashes(
        clip_rows([CLIP, CLIP.astype(float), CLIP[:-1], -CLIP], ReadOptions(sample_rate=8000))
    )
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


@pytest.mark.parametrize(
    "damage",
    [
        {"sample_rate": 0},
        {"min_samples": 0},
        {"min_samples": 9000},
        {"max_samples": 2**40},
        {"step": 0},
        {"step": -1},
        {"filter_bank": FilterBank(window=1, hop=0, bands=8, frames=8)},
    ],
    ids=str,
)
def test_impossible_settings_are_found(meter_bundle, damage):
    manifest = open_bundle(meter_bundle).manifest
    assert first_fault(manifest) is None
    settings = dataclasses.replace(manifest.preprocess, **damage)
    assert first_fault(dataclasses.replace(manifest, preprocess=settings)).startswith("its ")
