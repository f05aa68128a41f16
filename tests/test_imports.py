"""The layers are checked by import-linter. This checks the modules within each of them too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_names(node):
    """All that `node` imports at run time, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from imported_names(child)


def check_acyclic(sources):
    graph = {
        module: {
            n if n in sources else n.rpartition(".")[0] for n in imported_names(ast.parse(text))
        }
        for module, text in sources.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other():
    names = {path: path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("nnlayers/**/*.py")}
    check_acyclic(
        {".".join(n.parts).removesuffix(".__init__"): p.read_bytes() for p, n in names.items()}
    )


def test_an_import_inside_a_function_counts():
    with pytest.raises(graphlib.CycleError):
        check_acyclic({"a": "from b import x", "b": "def f():\n    import a"})
