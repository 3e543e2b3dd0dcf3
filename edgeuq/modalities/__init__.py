"""What a row is. Each modality is a folder, found by the `kind` of a manifest's `preprocess`."""

from edgeuq.modalities.audio import Audio, AudioSettings
from edgeuq.modalities.image import Images, ImageSettings
from edgeuq.modalities.modality import Modality
from edgeuq.modalities.tabular import NumberSettings, Tabular
from edgeuq.modalities.text import Text, TextSettings

# An export asks them in this order whether a model is theirs. The last takes any model.
MODALITIES: dict[str, type[Modality]] = {
    "text": Text,
    "image": Images,
    "audio": Audio,
    "numbers": Tabular,
}
Preprocess = TextSettings | ImageSettings | AudioSettings | NumberSettings

__all__ = ["MODALITIES", "Modality", "Preprocess"]
