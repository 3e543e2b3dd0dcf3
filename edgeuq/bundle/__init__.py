"""The bundle: its manifest, and reading and writing it safely."""

from edgeuq.bundle.manifest import (
    Encoder,
    Graph,
    Head,
    HeadGraph,
    ImageSettings,
    Manifest,
    ModelInput,
    Noise,
    NumberSettings,
    Output,
    Part,
    Precision,
    Preprocess,
    Role,
    Site,
    TextSettings,
)
from edgeuq.bundle.reading import SUFFIX, Bundle, BundlePath, open_bundle
from edgeuq.bundle.writing import content_name, seal, staged_bundle, update_bundle

__all__ = [
    "SUFFIX",
    "Bundle",
    "BundlePath",
    "Encoder",
    "Graph",
    "Head",
    "HeadGraph",
    "ImageSettings",
    "Manifest",
    "ModelInput",
    "Noise",
    "NumberSettings",
    "Output",
    "Part",
    "Precision",
    "Preprocess",
    "Role",
    "Site",
    "TextSettings",
    "content_name",
    "open_bundle",
    "seal",
    "staged_bundle",
    "update_bundle",
]
