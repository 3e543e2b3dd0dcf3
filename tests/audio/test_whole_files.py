"""A sound file is read to its end, or refused."""

import io
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import edgeuq
from edgeuq import RowError
from edgeuq.calibration import calibrate
from tests.audio.sounds import tone

RATE = 16000
# Loud noise and then a quiet tone, so that an MP3's first frame is far larger than its others.
CLIP = np.append(np.random.default_rng(0).normal(0, 0.1, 1000), tone(300, 0.8, RATE))
FORMS = [("WAV", None), ("RF64", None), ("AIFF", None), ("FLAC", None), ("MP3", None)]
FORMS += [("OGG", "OPUS"), ("OGG", "VORBIS")]


def encoded(form, subtype=None, clip=CLIP, **more):
    soundfile.write(stream := io.BytesIO(), clip, RATE, subtype, format=form, **more)
    return stream.getvalue()


@pytest.fixture
def energy(meter_bundle, tmp_path):
    from edgeuq.modalities.audio.clips import read_clip

    def of(content):
        (tmp_path / "clip").write_bytes(content)
        return np.square(read_clip(tmp_path / "clip", RATE, 10 * RATE)).sum()

    return of


WHOLE = pytest.approx(np.square(CLIP).sum(), rel=0.1)


@pytest.mark.parametrize(("form", "subtype"), FORMS)
def test_a_file_that_was_cut_or_joined_is_refused(energy, form, subtype):
    whole = encoded(form, subtype)
    assert energy(whole) == WHOLE
    for damaged in (whole[: len(whole) * 9 // 10], whole + encoded(form, subtype)):
        with pytest.raises(RowError, match=r"ends before|holds more sound|Cannot read"):
            energy(damaged)


@pytest.mark.parametrize("before", [b"", b"ID3\3\0\0\0\0\x40\0" + bytes(8192)])
@pytest.mark.parametrize("after", [b"", b"TAG" + bytes(125)])
def test_an_mp3_is_whole_with_or_without_the_frame_that_counts(energy, before, after):
    counted = encoded("MP3")
    bare = counted[counted.index(counted[:2], counted.index(b"LAME")) :]
    assert b"Xing" not in bare
    assert energy(before + counted + after) == WHOLE
    assert energy(before + bare + after) == WHOLE


@pytest.mark.parametrize("stated", [0, 4000])
def test_a_recorder_that_was_cut_off_before_it_mended_the_header(energy, stated):
    content = bytearray(encoded("WAV"))
    content[4:8], content[40:44] = struct.pack("<I", 36 + stated), struct.pack("<I", stated)
    with pytest.raises(RowError, match="holds more sound"):
        energy(content)


@pytest.mark.parametrize("after", [bytes(4096), b"ID3\3" + b"a title" * 500, b"TAG" + bytes(125)])
def test_a_tag_or_padding_after_a_wav_is_no_sound(energy, after):
    assert energy(encoded("WAV") + after) == WHOLE


@pytest.mark.filterwarnings("ignore")
def test_clips_in_a_parquet_file_score_and_calibrate_as_their_files(
    listener_bundle, copy_of, run_cli, tmp_path
):
    bundle, cells = copy_of(listener_bundle), []
    for at in range(30):
        (path := tmp_path / f"{at}.wav").write_bytes(
            encoded("WAV", clip=tone(200 + 90 * at, 0.2, RATE))
        )
        cells.append({"bytes": path.read_bytes() if at % 2 else None, "path": path.name})
    labels = ["low"] * 10 + ["middle"] * 10 + ["high"] * 10
    pyarrow.parquet.write_table(pyarrow.table({"audio": cells, "label": labels}), "a.parquet")
    (tmp_path / "a.txt").write_text("".join(f"{cell['path']}\n" for cell in cells))
    found, expected = (run_cli("score", f"a.{n}", "-b", bundle).stdout for n in ("parquet", "txt"))
    assert found == expected and found.count("\n") == 30
    model = edgeuq.load(bundle)
    assert model.score(cells[:2]).records() == model.score(["0.wav", "1.wav"]).records()
    assert calibrate("a.parquet", bundle, method="softmax")[0].threshold_rows == 30
