"""`save`: graphs as Network messages."""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnlayers.graph.context import AUTO_FORWARD
from nnlayers.graph.node import Node
from nnlayers.graph.spec import DType, is_float
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.io.files import File, by_extension
from nnlayers.io.nnp import calls, container, exact
from nnlayers.io.nnp.batch import unbatched_nodes
from nnlayers.io.nnp.executors import add_executor
from nnlayers.io.nnp.substitutes import substitute
from nnlayers.io.nnp.training import SECTIONS, add_training, require
from nnlayers.io.parameters import snapshot
from nnlayers.io.schema import messages
from nnlayers.io.schema.catalog import catalog
from nnlayers.parameter import ParameterName, get_parameters

# The operations whose `shape` argument is that of their result.
_SHAPED = {"Reshape", "Broadcast", "Constant", "Rand", "Randint", "Randn"}
_TO_THE_END = 2**31 - 1


def save(
    filename: File,
    contents: Mapping[str, Any],
    include_params: bool = False,
    variable_batch_size: bool = True,
    extension: str = ".nnp",
    parameters: Mapping[str, Variable] | None = None,
    parameter_format: str = ".h5",
    include_solver_state: bool = False,
    solver_state_format: str = ".h5",
) -> None:
    """Write networks to an .nnp, .nntxt, .prototxt or .protobuf file. A failure keeps the old one.

    Args:
        contents: "networks" lists {"name", "batch_size", "outputs", "names"}, of which the last
            two map names to Variables. "executors" lists {"name", "network"}, with any of an
            executor's settings, such as the names of its "data" and "output". nnabla's training
            set-up is stored too: "global_config", "training_config", "datasets", "optimizers" and
            "monitors".
        include_params: also store the parameters, as an .nnp always does.
        variable_batch_size: let a reader choose the batch size.
        extension: the format, where `filename` does not name one.
        parameters: by name; by default all under the current scope.
    """
    if include_solver_state:
        raise ValueError(
            "save: a network file gets a solver's settings, but not its state: use "
            "solver.save_states or nn.save_checkpoint for that"
        )
    if unsupported := sorted(contents.keys() - {"networks", "executors", *SECTIONS}):
        # A script often saves last, when an error would lose its training.
        warnings.warn(f"save: a network file has no sections {unsupported}", stacklevel=2)
    known = dict(get_parameters(grad_only=False) if parameters is None else parameters)
    proto, constants = messages().NNablaProtoBuf(), {}
    for description in contents.get("networks", ()):
        require(description, "a network", "name", "batch_size", "outputs")
        if any(network.name == description["name"] for network in proto.network):
            raise ValueError(f"save: two networks are named {description['name']!r}")
        recorder = _Recorder(proto.network.add(), description, known, variable_batch_size)
        constants.update(recorder.constants)
    if not proto.network:
        raise ValueError("save: contents lists no network")
    for description in contents.get("executors", ()):
        require(description, "an executor", "name", "network")
        add_executor(proto, description)
    add_training(proto, contents, known)
    whole = include_params or by_extension(container.EXTENSIONS, filename, extension) == ".nnp"
    stored = snapshot(known | constants if whole else constants)
    container.write(filename, container.Contents(proto, stored), extension, parameter_format)


class _Recorder:
    """Fills one Network message."""

    def __init__(
        self,
        network: Any,
        description: Mapping[str, Any],
        parameters: Mapping[str, Variable],
        variable_batch_size: bool,
    ) -> None:
        network.name, network.batch_size = description["name"], description["batch_size"]
        self._network = network
        batch = (network.batch_size,) if variable_batch_size else None
        # By storage, since `fix_parameters` uses a parameter through an unlinked Variable.
        self._parameters = {(p._data._storage, p.shape): name for name, p in parameters.items()}
        outputs = description["outputs"]
        named = {**description.get("names", {}), **outputs}
        self._chosen: dict[Variable, str] = {x: name for name, x in named.items()}
        # One whose name an output took is still an input, and must not be stored as a constant.
        self._listed = set(description.get("names", {}).values())
        self._taken = {*named, *parameters}
        self._declared: set[str] = set()
        self._counts: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._names: dict[Any, str] = {}
        #: The types of the stored integers and truth values.
        self._exact: dict[str, DType] = {}
        #: Leaves that hold values and have no name, which are stored as parameters.
        self.constants: dict[str, Variable] = {}

        unbatched = unbatched_nodes(outputs.values(), network.batch_size, self._is_input)
        with AUTO_FORWARD.scope(False):
            for node in ordered_nodes(outputs.values()):
                self._batch = None if node in unbatched else batch
                self._record(node)
            self._batch = batch
            for name, y in outputs.items():
                if self._name_of(y) != name:  # It is also known by another name.
                    self._add_function("Identity", [self._name_of(y)], [self._buffer(name, y)])

    def _fresh(self, stem: str) -> str:
        names = (
            f"@{self._network.name}/{stem}" + (f"_{n}" if n else "") for n in self._counts[stem]
        )
        return next(name for name in names if name not in self._taken)

    def _declare(self, name: str, kind: str, shape: Sequence[int]) -> str:
        if name in self._declared:
            raise ValueError(
                f"save: in network {self._network.name!r}, {name!r} names both a parameter and "
                "another variable"
            )
        self._declared.add(name)
        variable = self._network.variable.add(name=name, type=kind)
        variable.shape.SetInParent()
        variable.shape.dim[:] = shape
        self._taken.add(name)
        return name

    def _buffer(self, name: str, x: Variable) -> str:
        batched = x.shape[:1] == self._batch
        return self._declare(name, "Buffer", (-1, *x.shape[1:]) if batched else x.shape)

    def _own_name(self, x: Variable) -> str | None:
        usable = x.name and x.name not in self._taken and not isinstance(x.name, ParameterName)
        return self._chosen.get(x) or (x.name if usable else None)

    def _is_input(self, leaf: Variable) -> bool:
        storage = leaf._data._storage
        if (storage, leaf.shape) in self._parameters:
            return False
        # A parameter of another scope holds values even while they are its first zeros.
        is_empty = not storage.has_value and not isinstance(leaf.name, ParameterName)
        return leaf in self._listed or bool(self._own_name(leaf)) or is_empty

    def _name_of(self, x: Variable, reader: str = "") -> str:
        if x._parent is not None:
            return self._names[x._parent, x._parent._position(x)]
        key = (x._data._storage, x.shape)
        if key not in self._names:
            if key in self._parameters:
                name = self._declare(self._parameters[key], "Parameter", x.shape)
            elif self._is_input(x):
                name = self._buffer(self._own_name(x) or self._fresh(f"{reader}_in"), x)
            else:
                name = self._declare(self._fresh(f"{reader}_in"), "Parameter", x.shape)
                self.constants[name] = x
            self._names[key] = name
            if not is_float(x.dtype) and not self._is_input(x):
                self._exact[name] = x.dtype
        return self._names[key]

    def _add_function(self, type_name: str, inputs: list[str], outputs: list[str]) -> Any:
        name = self._fresh(type_name)
        return self._network.function.add(name=name, type=type_name, input=inputs, output=outputs)

    def _record(self, node: Node) -> None:
        if not calls.is_storable(node):
            raise ValueError(
                f"save: {node.name}, built at {node._line[0]}:{node._line[1]}, is no named "
                "operation, and a network file holds only those: save the parameters instead"
            )
        inputs = [self._name_of(x, node.name) for x in node.inputs]
        if self._record_substitute(node, inputs):
            return
        for position, y in enumerate(node.outputs):
            name = self._own_name(y) or self._fresh(f"{node.name}_out")
            self._names[node, position] = self._buffer(name, y)
        outputs = [self._name_of(y) for y in node.outputs]
        message = self._add_function(node.name, inputs, outputs)
        stored = {i: self._exact[name] for i, name in enumerate(inputs) if name in self._exact}
        message.name += "".join(exact.notes(node, stored))
        try:
            calls.describe(node, message)
        except ValueError as error:
            raise ValueError(f"save: {node.name}: {error}") from error
        self._follow_the_batch(node, message)

    def _record_substitute(self, node: Node, names: list[str]) -> bool:
        placeholders = [Variable(x.shape) for x in node.inputs]
        results = substitute(node, placeholders)
        if results is None:
            return False
        results = results if isinstance(results, tuple) else (results,)
        for x, name in zip(placeholders, names, strict=True):
            self._names[x._data._storage, x.shape] = name
        for y, result in zip(node.outputs, results, strict=True):
            self._chosen[result] = self._own_name(y) or ""
        for part in ordered_nodes(results):
            self._record(part)
        self._names.update({(node, i): self._name_of(y) for i, y in enumerate(results)})
        return True

    def _follow_the_batch(self, node: Node, message: Any) -> None:
        """Rewrite the arguments that hold the batch size, so that a reader can change it."""
        shape = node.outputs[0].shape
        batched = shape[:1] == self._batch
        if node.name in _SHAPED:
            dims = getattr(message, catalog()[node.name].field).shape.dim
            dims[:] = (-1, *shape[1:]) if batched else shape
        elif node.name == "Slice" and batched and node.inputs[0].shape[0] == shape[0]:
            bounds = message.slice_param
            is_part = node.arguments["whole"][:1] == (False,)
            if len(bounds.stop) == len(shape) and bounds.step[0] == 1 and not is_part:
                bounds.stop[0] = _TO_THE_END
