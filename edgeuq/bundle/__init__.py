"""The bundle: its manifest, and reading and writing it safely."""

from edgeuq.bundle.manifest import (
    EarlyExit,
    Encoder,
    Exit,
    Graph,
    Head,
    HeadGraph,
    Manifest,
    Part,
    Policy,
    Precision,
    SamplerName,
    Site,
)
from edgeuq.bundle.reader import SUFFIX, Bundle, BundlePath, StoredGraph, open_bundle, open_snapshot
from edgeuq.bundle.writer import check_replaceable, content_name, seal, staged_bundle, update_bundle

__all__ = [
    "SUFFIX",
    "Bundle",
    "BundlePath",
    "EarlyExit",
    "Encoder",
    "Exit",
    "Graph",
    "Head",
    "HeadGraph",
    "Manifest",
    "Part",
    "Policy",
    "Precision",
    "SamplerName",
    "Site",
    "StoredGraph",
    "check_replaceable",
    "content_name",
    "open_bundle",
    "open_snapshot",
    "seal",
    "staged_bundle",
    "update_bundle",
]
