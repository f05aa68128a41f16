"""NnpLoader: Network messages as graphs."""

from __future__ import annotations

import graphlib
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from nnlayers.graph.spec import Shape, is_float
from nnlayers.graph.variable import Variable
from nnlayers.io.files import File, FileFormatError, name_of
from nnlayers.io.nnp import calls, container
from nnlayers.io.nnp.editing import NnpNetworkPass, StoredFunction, StoredVariable
from nnlayers.io.parameters import check_fit
from nnlayers.io.stored import StoredParameter
from nnlayers.parameter import Scope, get_parameter, parameter_scope, set_parameter

MAX_ELEMENTS = 2**34
MAX_AXES = 32
# What an operation raises for arguments that make no sense.
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


class NnpLoader:
    """Reads a network file. `extension` names its format where `filepath` does not.

    `scope`, a dictionary as for `nn.parameter_scope`, gets all the file's parameters at once.
    """

    def __init__(self, filepath: File, scope: Scope | None = None, extension: str = ".nntxt"):
        self._origin = name_of(filepath)
        contents = container.read(filepath, extension)
        self.proto = contents.proto
        self._parameters = {
            name: Variable.from_numpy_array(values, need_grad=need_grad and is_float(values.dtype))
            for name, (values, need_grad) in contents.parameters.items()
        }
        if scope is not None:
            with parameter_scope("", scope):
                _register(self._parameters, self._origin)

    def get_network_names(self) -> list[str]:
        return [network.name for network in self.proto.network]

    def get_network(
        self, name: str, batch_size: int | None = None, callback: NnpNetworkPass | None = None
    ) -> NnpNetwork:
        """Build a network's graph, and put its parameters in the current scope."""
        for network in self.proto.network:
            if network.name == name:
                return NnpNetwork(network, batch_size, callback, self._parameters, self._origin)
        raise KeyError(f"{self._origin} has no network {name!r}, only {self.get_network_names()}")


def _register(parameters: Mapping[str, Variable], origin: str) -> None:
    """Put all of `parameters` in the current scope, or none."""
    new = (name for name in parameters if get_parameter(name) is None)
    check_fit({n: StoredParameter(parameters[n].data.get_data("r"), None) for n in new}, origin)
    for name, parameter in parameters.items():
        set_parameter(name, parameter)


class NnpNetwork:
    """A built network. `inputs`, `outputs` and `variables` map names to Variables.

    The outputs are the results that no function reads.
    """

    def __init__(
        self,
        proto_network: Any,
        batch_size: int | None = None,
        callback: NnpNetworkPass | None = None,
        parameters: Mapping[str, Variable] | None = None,
        origin: str = "the file",
    ) -> None:
        self.proto = type(proto_network)()
        self.proto.CopyFrom(proto_network)
        self.name: str = self.proto.name
        if batch_size is None or batch_size < 0:
            batch_size = int(self.proto.batch_size)
        self.batch_size = batch_size
        self.inputs: dict[str, Variable] = OrderedDict()
        self.outputs: dict[str, Variable] = OrderedDict()
        self.variables: dict[str, Variable] = OrderedDict()
        self.parameters: dict[str, Variable] = OrderedDict()
        self._origin = f"{origin}: network {self.name!r}"
        self._changes = callback or NnpNetworkPass()
        self._stored = parameters or {}
        self._declared = {v.name: StoredVariable(v) for v in self.proto.variable}
        if self.proto.repeat_info:
            raise FileFormatError(f"{self._origin} has loops (repeat_info): unroll them first")

        self._build()
        if unfilled := [n for n, p in self.parameters.items() if not p._data._storage.has_value]:
            message = f"{self._origin} has no values for {unfilled}: load them, or they are zero"
            warnings.warn(message, stacklevel=3)
        _register(self.parameters, self._origin)
        if self._changes._fixes_parameters:
            for parameter in self.parameters.values():
                parameter.need_grad = False

    def _ordered(self) -> list[Any]:
        """The functions, each after those that it reads from."""
        functions = [f for f in self.proto.function if f.name not in self._changes._dropped]
        makers: dict[str, int] = {}
        for position, function in enumerate(functions):
            for name in (*function.input, *function.output):
                if name not in self._declared:
                    raise FileFormatError(f"{self._origin} does not declare the variable {name!r}")
            for name in function.output:
                if name in makers:
                    raise FileFormatError(f"{self._origin} computes {name!r} twice")
                makers[name] = position
        needs = {i: [makers[x] for x in f.input if x in makers] for i, f in enumerate(functions)}
        if all(j < i for i, earlier in needs.items() for j in earlier):
            return functions
        try:
            return [functions[i] for i in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            name = functions[error.args[1][0]].name
            raise FileFormatError(f"{self._origin} has a cycle through {name!r}") from None

    def _build(self) -> None:
        changes = self._changes
        beyond = set(changes._ends)
        results: dict[str, None] = {}
        read = set()
        renamed: dict[str, str] = {}
        for proto in self._ordered():
            proto.input[:] = [renamed.get(name, name) for name in proto.input]
            if proto.name in changes._bypassed:
                i, o = changes._bypassed[proto.name]
                renamed[proto.output[o]] = proto.input[i]
            elif beyond.intersection(proto.input):
                beyond.update(proto.output)
            else:
                self._call(proto)
                read.update(proto.input)
                results.update(dict.fromkeys(proto.output))
        self.outputs.update((name, self.variables[name]) for name in results if name not in read)

    def _call(self, proto: Any) -> None:
        inputs = [self._variable(name) for name in proto.input]
        sides = ([self._declared[name] for name in side] for side in (proto.input, proto.output))
        function, changes = StoredFunction(proto, *sides), self._changes
        changes._notify("pass by type", proto.type, function, self._declared, self.parameters)
        changes._notify("pass by name", proto.name, function, self._declared, self.parameters)
        changes._notify("type", proto.type, function)
        changes._notify("name", proto.name, function)
        try:
            outputs = calls.call(proto, inputs, self.batch_size)
        except _REFUSALS as error:
            raise FileFormatError(
                f"{self._origin}, with batch size {self.batch_size}, cannot call {proto.name!r} "
                f"({proto.type}): {error}"
            ) from error
        for stored, y in zip(function.outputs, outputs, strict=True):
            self._checked(stored.name, y.shape)
            y.name = stored.name
            stored.variable = y
            changes._notify("variable", stored.name, stored)
            self.variables[stored.name] = stored.variable

    def _variable(self, name: str) -> Variable:
        """The Variable `name`. One that no function has made is an input or a parameter."""
        if name not in self.variables:
            stored = self._declared[name]
            self._changes._notify("variable", name, stored)
            is_parameter = stored.proto.type == "Parameter"
            if stored.variable is None:
                shape = tuple(self.batch_size if n == -1 else n for n in stored.proto.shape.dim)
                make = self._parameter if is_parameter else lambda name, shape: Variable(shape)
                stored.variable = make(name, self._checked(name, shape)).apply(name=name)
            self.variables[name] = stored.variable
            (self.parameters if is_parameter else self.inputs)[name] = stored.variable
        return self.variables[name]

    def _parameter(self, name: str, shape: Shape) -> Variable:
        parameter = self._stored.get(name) or get_parameter(name)
        if parameter is None:
            if any(not key.startswith("@") for key in self._stored):
                raise FileFormatError(f"{self._origin} needs {name!r}, whose values are missing")
            return Variable(shape, need_grad=True)
        if parameter.shape != shape:
            raise FileFormatError(
                f"{self._origin} declares {name!r} with shape {shape}, but its values have shape "
                f"{parameter.shape}"
            )
        return parameter

    def _checked(self, name: str, shape: Shape) -> Shape:
        elements = math.prod(max(n, 1) for n in shape[: MAX_AXES + 1])
        if len(shape) > MAX_AXES or min(shape, default=0) < 0 or elements > MAX_ELEMENTS:
            raise FileFormatError(
                f"{self._origin} gives {name!r} the shape {shape}: sizes must not be negative, and "
                f"the limits are {MAX_AXES} axes and {MAX_ELEMENTS:,} elements"
            )
        return shape
