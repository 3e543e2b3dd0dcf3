"""What each modality's rows cost once they are decoded, told before they are."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from edgeuq.modalities import Modality, per_modality
from edgeuq.modalities.audio import Audio
from edgeuq.modalities.audio.sound_files import open_sound
from edgeuq.modalities.image import Images
from edgeuq.modalities.image.pixels import open_picture, resized_shape
from edgeuq.modalities.text import Text
from edgeuq.serve.requests import Refusal
from edgeuq.tables import Rows
from edgeuq.tables.table import FileContent

MOST_TEXT_BYTES = 2**17
# Each takes about 120 MB to decode, at worst.
MOST_PIXELS = {"JPEG": 13_000_000, "WEBP": 4_200_000, "AVIF": 4_200_000, "other": 8_400_000}
MOST_SAMPLES = 2**25  # of a clip, over all channels, up to where the model cuts it
MOST_IN_ALL = 2**27  # pixels or samples in one request

Cost = tuple[int, int, str]  # how much of a unit, the most that a row may have, and the unit


def turn_shares(rows: Rows, modality: Modality) -> list[float]:
    """Each row's share of one turn of the scoring thread. Rows past a limit are refused."""
    if isinstance(rows.inputs, np.ndarray):
        return [max(rows.inputs[:1].size / 2**18, 1 / 1024)] * len(rows)
    cost, in_a_turn = _COSTS[modality.settings.kind]
    shares, total = [], 0
    for number, row in zip(rows.numbers.tolist(), rows.inputs, strict=True):
        amount, most, unit = cost(row, modality)
        if amount > most:
            raise Refusal(
                413, f"Row {number} has {amount:,} {unit}, and may have {most:,}. Make it smaller."
            )
        if (total := total + amount) > MOST_IN_ALL:
            raise Refusal(413, f"A request may hold {MOST_IN_ALL:,} {unit} in all. Split it.")
        shares.append(max(amount / in_a_turn, 1 / min(modality.rows_at_once, 128)))
    return shares


def _of_text(row: str | tuple[str, str], modality: Text) -> Cost:
    return len("".join(row).encode(errors="replace")), MOST_TEXT_BYTES, "bytes of text"


def _of_picture(row: Any, modality: Images) -> Cost:
    size, most, remarks = (1, 1), MOST_PIXELS["other"], 0
    if not isinstance(row, FileContent):
        size = row.shape[1::-1]
    else:
        with suppress(Exception), open_picture(row) as picture:  # decoding will say what is wrong
            size = picture.size
            if picture.mode != "CMYK":
                most = MOST_PIXELS.get(str(picture.format).replace("MPO", "JPEG"), most)
            # A PNG's remarks are compressed too.
            remarks = sum(len(v) for v in picture.info.values() if isinstance(v, str | bytes))
    height, width = resized_shape((size[0] or 1, size[1] or 1), modality.settings)
    return max(size[0] * size[1], height * width, remarks), most, "pixels"


def _of_clip(row: Any, modality: Audio) -> Cost:
    settings, samples = modality.settings, 0
    if not isinstance(row, FileContent):
        samples = row.samples.size
    else:
        with suppress(Exception), open_sound(row) as file:
            read = settings.max_samples * file.rate // settings.sample_rate
            samples = min(file.most_frames, read) * file.channels
    return samples, MOST_SAMPLES, "samples"


_COSTS: dict[str, tuple[Callable[[Any, Any], Cost], int]] = per_modality(
    text=(_of_text, 2**14),
    image=(_of_picture, 2**23),
    audio=(_of_clip, 2**20),
    numbers=(lambda row, _: (row.size, MOST_IN_ALL, "numbers"), 2**18),
)
