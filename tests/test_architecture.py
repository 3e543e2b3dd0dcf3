"""What docs/architecture.md says of the code's shape, beyond the import contracts."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

import edgeuq
from edgeuq.folders import module_for
from edgeuq.modalities import MODALITIES
from edgeuq.tasks import TASKS
from tests.branches import branches

PACKAGE = Path(edgeuq.__file__).parent
FOR_A_COMMAND = re.compile(
    r"edgeuq\.(tasks|modalities)\.\w+\.(bench|charts|export|fit|pack|serve)\b"
)


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("edgeuq", cache_dir=None, exclude_type_checking_imports=True)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_imports_form_a_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_a_folders_module_for_a_command_is_only_loaded_by_that_command(imports):
    importers = {module for module, used in imports.items() if any(map(FOR_A_COMMAND.match, used))}
    assert importers and all(map(FOR_A_COMMAND.match, importers))


def test_every_task_and_modality_has_its_modules():
    offered = {"bench": "JUDGE", "charts": "charts", "export": "EXPORT", "fit": "TRAINING"}
    for task in TASKS.values():
        assert all(hasattr(module_for(command, task), name) for command, name in offered.items())
        assert hasattr(module_for("monitor", task), "WATCH")
        assert module_for("pack", task).NODES.keys() == task.kinds.keys()
    assert all(hasattr(module_for("export", each), "EXPORT") for each in MODALITIES.values())
    assert all(hasattr(module_for("serve", each), "INPUT") for each in MODALITIES.values())


def test_little_else_asks_which_task_or_modality_it_has(tmp_path):
    (tmp_path / "asking.py").write_text("a = x.kind == 'text'\nb = 1 if manifest.labels else 2")
    assert list(branches(tmp_path)) == ["asking.py:1", "asking.py:2"]
    assert len(list(branches(PACKAGE))) <= 15


def test_no_two_classes_share_a_name():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.parse(path.read_text()).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
