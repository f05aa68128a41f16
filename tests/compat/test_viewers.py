import re
import shutil
from xml.etree import ElementTree

import pytest
from nnabla.experimental.viewers import SimpleGraph

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF

pytest.importorskip("graphviz")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")


def labelled_edges(graph):
    labels = dict(re.findall(r'(\w+) \[label="?(.*?)"? \w+=', graph.source))
    return [(labels[a], labels[b]) for a, b in re.findall(r"(\w+) -> (\w+)", graph.source)]


def test_each_function_and_variable_is_drawn_once():
    x = nn.Variable((2, 3)).apply(name="x")
    h = PF.affine(x, 3, with_bias=False, fix_parameters=True, name="fc").apply(name="h")
    graph = SimpleGraph().create_graphviz_digraph((h + x).apply(name="y"))
    assert labelled_edges(graph) == [
        *[("x", "Affine"), ("fc/affine/W", "Affine"), ("Affine", "h")],
        *[("h", "Add2"), ("x", "Add2"), ("Add2", "y")],
    ]
    assert graph.source.count("label=") == 6


def test_shapes_arguments_and_colours():
    x = nn.Variable((2, 3))
    viewer = SimpleGraph("pdf", True, {"Softmax": "red"}, {"mine": "green"})
    graph = viewer.create_graphviz_digraph(F.softmax(x, axis=1), {"mine": x})
    assert labelled_edges(graph)[0] == (r"mine\n(2, 3)", r"Softmax\naxis: 1")
    assert re.findall(r"fillcolor=(\w+)", graph.source) == ["red", "green", "pink"]
    assert graph.format == "pdf"


@needs_dot
@pytest.mark.parametrize("name", ['a"]; b [label="c', "<b>&lt;</b>", "a\\N\\"])
def test_a_saved_picture_shows_a_name_as_text(tmp_path, name):
    y = F.relu(nn.Variable((2,)).apply(name=name))
    SimpleGraph().save(y, tmp_path / "net", cleanup=True, format="svg")
    (picture,) = tmp_path.iterdir()
    assert {text.text for text in ElementTree.parse(picture).iterfind(".//{*}text")} == {
        name,
        "ReLU",
    }
