"""Joining models that were each exported alone into one bundle, with an `ensemble` head.

The first member keeps its files and its `softmax` head, so a plain pass costs one model.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from edgeuq.bundle import Bundle, Encoder, Graph, Head, HeadGraph, seal
from edgeuq.errors import EdgeuqError
from edgeuq.graph.storage import save_graph

AnyGraph = TypeVar("AnyGraph", bound=Graph)

_HIGHER_IS_BETTER = ("precision_agreement", "shrink_agreement", "shrink")


def check_newest_member(members: Sequence[Bundle]) -> None:
    *earlier, newest = members
    name = f"Member {len(members)} ({newest.manifest.source['name']})"
    for trait, value in _traits(newest).items():
        if value != (first := _traits(members[0]).get(trait)):
            raise EdgeuqError(
                f"{name} differs from the first in its {trait}: {_brief(value)} against "
                f"{_brief(first)}. Members must take the same rows and give the same outputs."
            )
    for number, other in enumerate(earlier, 1):
        if other.weights_id == newest.weights_id:
            raise EdgeuqError(
                f"{name} is the same model as member {number}, so they could never disagree. "
                "Give models that were trained apart."
            )


def join_members(members: Sequence[Bundle], folder: Path) -> Bundle:
    first = members[0].manifest
    for name in first.files:
        (members[0].folder / name).rename(folder / name)
    encoders = [first.encoders[0]]
    position = {_encoder_id(members[0]): 0}
    graphs = list(first.heads["softmax"].graphs)
    for number, member in enumerate(members[1:], 2):
        at = position.setdefault(_encoder_id(member), len(encoders))
        if at == len(encoders):
            encoder = member.manifest.encoders[0]
            stages = tuple(_copied(stage, member, number, folder) for stage in encoder.stages)
            encoders.append(Encoder(stages=stages, sites=encoder.sites))
        (graph,) = member.manifest.heads["softmax"].graphs
        graphs.append(_with_own_masks(_copied(graph, member, number, folder), number, at))

    manifests = [member.manifest for member in members]
    normalised = any(each.heads["softmax"].output.normalised for each in manifests)
    output = replace(first.heads["softmax"].output, normalised=normalised)
    heads = {"softmax": first.heads["softmax"]}
    if all(graph.noise for graph in graphs):
        heads["mc"] = Head(sampler="dropout", output=output, graphs=tuple(graphs))
    heads["ensemble"] = Head(sampler="members", output=output, graphs=tuple(graphs))
    names = ", ".join(dict.fromkeys(each.source["name"] for each in manifests))
    lines = (line for each in manifests for line in each.source.get("assumed", "").splitlines())
    assumed = {"assumed": text} if (text := "\n".join(dict.fromkeys(lines))) else {}
    joined = replace(
        first,
        encoders=tuple(encoders),
        heads=heads,
        source=first.source | assumed | {"name": names, "members": str(len(members))},
        checks=_worst([each.checks for each in manifests]),
    )
    return seal(folder, joined)


def _traits(member: Bundle) -> dict[str, object]:
    manifest = member.manifest
    settings, output = manifest.preprocess, manifest.heads["softmax"].output
    files = {setting: manifest.files[file] for setting, file in manifest.modality.files.items()}
    return {
        "labels": manifest.labels,
        "output": (output.kind, output.width),
        "inputs": [(item.name, item.dtype, item.shape) for item in manifest.inputs],
        **vars(settings),
        **{setting: f"checksum {file.sha256[:12]}" for setting, file in files.items()},
    }


def _brief(value: object) -> str:
    return text if len(text := str(value)) <= 80 else f"{text[:77]}..."


def _encoder_id(member: Bundle) -> tuple[str, ...]:
    files = member.manifest.files
    names = [s.file + end for s in member.manifest.encoders[0].stages for end in ("", ".data")]
    return tuple(files[name].sha256 for name in names if name in files)


def _copied(graph: AnyGraph, member: Bundle, number: int, folder: Path) -> AnyGraph:
    """Saved anew rather than renamed, since a graph holds the name of its weights' file."""
    file = f"{Path(graph.file).stem}-{number}.onnx"
    save_graph(ir.load(member.folder / graph.file), folder / file)
    return replace(graph, file=file)


def _with_own_masks(graph: HeadGraph, number: int, encoder: int) -> HeadGraph:
    noise = tuple(replace(each, key=f"{number}:{each.key}") for each in graph.noise)
    return replace(graph, encoder=encoder, noise=noise)


def _worst(checks: Sequence[dict[str, float]]) -> dict[str, float]:
    return {
        name: (min if name in _HIGHER_IS_BETTER else max)(c[name] for c in checks if name in c)
        for name in checks[0]
    }
