"""What a row is. Each modality is a folder, found by the `kind` of a manifest's `preprocess`."""

from typing import TypeVar

from edgeuq.modalities.audio import Audio, AudioSettings
from edgeuq.modalities.image import Images, ImageSettings
from edgeuq.modalities.modality import Modality, Preprocess
from edgeuq.modalities.tabular import NumberSettings, Tabular
from edgeuq.modalities.text import Text, TextSettings

T = TypeVar("T")


def per_modality(*, text: T, image: T, audio: T, numbers: T) -> dict[str, T]:
    """A table by `kind`. With a new argument here, mypy names each table that lacks its entry."""
    # An export asks them in this order whether a model is theirs. The last takes any model.
    return {"text": text, "image": image, "audio": audio, "numbers": numbers}


MODALITIES: dict[str, type[Modality]] = per_modality(
    text=Text, image=Images, audio=Audio, numbers=Tabular
)
SETTINGS: dict[str, type[Preprocess]] = per_modality(
    text=TextSettings, image=ImageSettings, audio=AudioSettings, numbers=NumberSettings
)

__all__ = ["MODALITIES", "SETTINGS", "Modality", "Preprocess", "per_modality"]
