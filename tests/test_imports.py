"""No file imports itself by way of others, not for types and not inside a function."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import srforge


def test_files_import_no_cycle():
    root = Path(srforge.__file__).parent
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in root.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (each if each in files else node.module for each in members)

    graph = {module: set(imported(path)) & files.keys() for module, path in files.items()}
    assert "srforge.training.context" in graph["srforge.training.trainer"]
    TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the files.
