"""`nnabla.experimental.viewers`: pictures of a graph, drawn by Graphviz."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnlayers.graph.node import Node
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.io.files import FilePath
from nnlayers.parameter import get_parameters

__all__ = ["SimpleGraph"]

_FUNCTION_COLOUR, _VARIABLE_COLOUR = "lightblue", "pink"


def _graphviz() -> Any:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError("SimpleGraph needs graphviz: pip install 'nnlayers[nnabla]'") from error
    return graphviz


def _label(*lines: str) -> str:
    """Names stay text, whatever they would mean to Graphviz."""
    graphviz = _graphviz()
    text = r"\n".join(map(graphviz.escape, lines)).replace("&", "&amp;")
    label: str = graphviz.nohtml(text)
    return label


class SimpleGraph:
    """Draws functions as boxes, and Variables as ellipses that are bold if they need a gradient.

    Args:
        format: any that Graphviz writes, such as "png", "svg" or "pdf".
        verbose: also show the shapes of Variables and the arguments of functions.
        fname_color_map, vname_color_map: Graphviz's colours, by function and by Variable name.
    """

    def __init__(
        self,
        format: str = "png",
        verbose: bool = False,
        fname_color_map: Mapping[str, str] | None = None,
        vname_color_map: Mapping[str, str] | None = None,
    ) -> None:
        self._format, self._verbose = format, verbose
        self._function_colours = fname_color_map or {}
        self._variable_colours = vname_color_map or {}

    def create_graphviz_digraph(
        self,
        vleaf: Variable,
        params: Mapping[str, Variable] | None = None,
        format: str | None = None,
    ) -> Any:
        """A `graphviz.Digraph` of all behind `vleaf`.

        `params` names the parameters, by default as the current scope does.
        """
        params = get_parameters(grad_only=False) if params is None else params
        # By storage, since `fix_parameters` uses a parameter through an unlinked Variable.
        names = {parameter._data._storage: name for name, parameter in params.items()}
        graph = _graphviz().Digraph(format=format or self._format)
        drawn: dict[int, tuple[str, Variable]] = {}  # Holding a Variable keeps its id its own.

        def draw(x: Variable) -> str:
            if id(x) not in drawn:
                drawn[id(x)] = (f"v{len(drawn)}", x)
                name = x.name if x.parent else names.get(x._data._storage, x.name)
                graph.node(drawn[id(x)][0], **self._variable_style(x, name))
            return drawn[id(x)][0]

        for number, node in enumerate(ordered_nodes([vleaf])):
            graph.node(box := f"f{number}", **self._function_style(node))
            graph.edges([(draw(x), box) for x in node.inputs])
            graph.edges([(box, draw(y)) for y in node.outputs])
        draw(vleaf)
        return graph

    def save(
        self, vleaf: Variable, fpath: FilePath, cleanup: bool = False, format: str | None = None
    ) -> None:
        """Write the picture to `fpath.FORMAT` and, unless `cleanup`, its source to `fpath`."""
        self.create_graphviz_digraph(vleaf, format=format).render(fpath, cleanup=cleanup)

    def view(
        self,
        vleaf: Variable,
        fpath: FilePath | None = None,
        cleanup: bool = True,
        format: str | None = None,
        params: Mapping[str, Variable] | None = None,
    ) -> None:
        """Save the picture, and open it in the system's viewer."""
        self.create_graphviz_digraph(vleaf, params, format).view(fpath, cleanup=cleanup)

    def _variable_style(self, x: Variable, name: str) -> dict[str, str]:
        lines = [name, str(x.shape) if self._verbose else ""]
        colours = self._variable_colours
        return {
            "label": _label(*filter(None, lines)),
            "style": "filled,bold" if x.need_grad else "filled",
            "fillcolor": colours.get(name) or colours.get(x.name, _VARIABLE_COLOUR),
        }

    def _function_style(self, node: Node) -> dict[str, str]:
        arguments = node.info.args if self._verbose else {}
        return {
            "label": _label(node.name, *(f"{key}: {value}" for key, value in arguments.items())),
            "shape": "box",
            "style": "filled",
            "fillcolor": self._function_colours.get(node.name, _FUNCTION_COLOUR),
        }
