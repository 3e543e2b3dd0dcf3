"""ONNX files, alone or in a folder exported by Optimum."""

from pathlib import Path

import onnx

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.pretrained import has_config, load_config
from edgeuq.export.sources.source import Source
from edgeuq.export.sources.unsupported import refuse_unsupported_task
from edgeuq.export.sources.weights import listed

SCIKIT_LEARN, BOOSTED_TREES = "scikit-learn", "boosted trees"  # forms of source
_FORMS = {"skl2onnx": SCIKIT_LEARN, "OnnxMLTools": BOOSTED_TREES, "CatBoost": BOOSTED_TREES}


def load_onnx(path: Path, description: str) -> Source:
    # Repositories on the hub keep their graphs in onnx/, and the config one level up.
    folders = [path.parent, path.parent.parent] if path.parent.name == "onnx" else [path.parent]
    folder = next(filter(has_config, folders), None)
    config = None
    if folder is not None:
        config = load_config(str(folder))
        refuse_unsupported_task(str(path), config.architectures or ())
    form = _FORMS.get(_producer(path), "onnx")
    return Source(
        description=description,
        form=form if folder is None else "optimum",
        onnx_path=path,
        config=config,
        assets=None if folder is None else str(folder),
    )


def find_graph(folder: Path) -> Path | None:
    graphs = [*folder.glob("*.onnx")] or [*folder.glob("onnx/*.onnx")]
    graphs = [path for path in graphs if path.name == "model.onnx"] or graphs
    if len(graphs) > 1:
        names = listed(path.name for path in graphs)
        raise EdgeuqError(f"{folder} holds several graphs: {names}. Give one as the source.")
    return graphs[0] if graphs else None


def _producer(path: Path) -> str:
    """Also checks that the file is whole."""
    with explained(f"{path} is not a whole ONNX model", "Copy or export it again."):
        model = onnx.load(path, load_external_data=False)
        graph = model.graph
        if not graph.output:
            raise ValueError("it has no graph")
    for tensor in graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location" and not (path.parent / entry.value).is_file():
                raise EdgeuqError(f"{path} keeps its weights in {entry.value}. Put that beside it.")
    return str(model.producer_name)
