"""What docs/dev/architecture.md says of the code's shape, beyond the import contracts."""

import graphlib

import grimp


def test_no_imports_form_a_cycle():
    graph = grimp.build_graph("edgeuq", cache_dir=None, exclude_type_checking_imports=True)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
