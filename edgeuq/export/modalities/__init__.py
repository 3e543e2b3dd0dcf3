"""How an export works out each modality's inputs."""

from typing import Any

from edgeuq.export.modalities import audio, image, tabular, text
from edgeuq.export.modalities.plan import InputEvidence, InputPlan
from edgeuq.modalities import per_modality

INPUT_EXPORTS = per_modality(
    text=text.EXPORT, image=image.EXPORT, audio=audio.EXPORT, numbers=tabular.EXPORT
)


def plan_inputs(given: InputEvidence) -> tuple[InputPlan, Any]:
    return next(each for each in INPUT_EXPORTS.values() if each.claims(given)).plan(given)
