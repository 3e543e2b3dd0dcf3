"""Packed files in onnxruntime-web under Node, on the WebAssembly build that a browser gets."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import edgeuq
from edgeuq.pack import pack
from tests.pack.web import WEB, assert_same_outputs, tensors
from tests.released.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")

# Every task, with decisions, early exit and int8. `make test-web` runs the other methods.
PACKED = {
    f"{number}-{case['bundle']}": (folder / case["bundle"], case)
    for number, (folder, case) in enumerate(CASES)
    if folder.name == "format-2" and not case["bundle"].startswith(("audio", "image"))
    if "file" in case
    or (case["score"]["method"] in ("mc", "quantile") and "k" not in case["score"])
}


def rows_of(case):
    is_text = case["bundle"].startswith("text")
    return (
        [row for row in case["rows"] if isinstance(row, str)] if is_text else np.array(case["rows"])
    )


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """From one process, which takes longer to start than to run them all."""
    if not (shutil.which("node") and (WEB / "node_modules").is_dir()):
        pytest.skip("needs Node.js, and `npm ci` in export/web")
    folder, files = tmp_path_factory.mktemp("node"), []
    for number, (bundle, case) in enumerate(PACKED.values()):
        path = pack(folder / f"{number}.onnx", bundle, **case["load"], **case["score"]).path
        files.append({"url": str(path), "feed": tensors(path, rows_of(case))})
    # The optimising compiler would spend far longer on the runtime than these graphs take.
    node = ["node", "--liftoff-only", WEB / "run.js"]
    done = subprocess.run(node, input=json.dumps(files), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return dict(zip(PACKED, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("name", PACKED)
def test_a_pack_gives_what_score_gives(name, outputs):
    bundle, case = PACKED[name]
    scores = edgeuq.load(bundle, **case["load"]).score(rows_of(case), **case["score"])
    assert_same_outputs(outputs[name], scores, case["fields"] if "int8" in name else None)


def test_one_of_them_has_int8_early_exit_and_decisions(outputs):
    (found,) = (each for name, each in outputs.items() if "int8" in name and "exit" in each)
    assert {0, 4} <= set(found["exit"]) and set(found["defer"]) == {0, 1}
