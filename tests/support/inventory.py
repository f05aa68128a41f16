"""What the table's rows exercise: the public functions, operations and Function classes."""

import functools
from typing import NamedTuple

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.function import BUILDER
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes


class Reach(NamedTuple):
    """The names of the nodes, and the classes of the Functions, under a row and its gradient."""

    names: set
    classes: set


class _Recorder(Tracer):
    def __init__(self):
        super().__init__()
        self.reach = Reach(set(), set())

    def call(self, function, inputs):
        self.reach.names.add(function.name)
        self.reach.classes.add(function._definition)
        return super().call(function, inputs)

    def apply(self, call, inputs):
        function, _, specs = call._prepared(CONTEXT.get(), inputs)
        if function._overrides("expand"):
            function.expand(inputs)
        return self.add_node(call, function, inputs, specs)


def reach(cases):
    recorder = _Recorder()
    for case in cases:
        inputs = case.variables()
        roots = case(*inputs)
        if wanted := [x for x in inputs if x is not None and x.need_grad]:
            roots += nn.grad(roots, wanted)
        for node in ordered_nodes(roots):
            blanks = [nn.Variable._blank(x.shape, x.dtype) for x in node.inputs]
            with BUILDER.scope(recorder), recorder.isolated({}):
                recorder.call(node._call, blanks)
    return recorder.reach


def public(module=F):
    return {name: f for name, f in vars(module).items() if callable(f) and name[0] != "_"}


def rows_of(name, cases):
    """The rows that call `F.name` directly, or whose own name starts with that word."""
    function = getattr(F, name)
    return [case for case in cases if case.op is function or _subject(str(case)) == name]


@functools.cache
def _subject(title):
    return title.replace("-", " ").split()[0]
