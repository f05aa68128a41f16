"""Between a node of the graph and its Function message, by the operation's signature."""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.formula import Formula
from nnlayers.graph.node import Node
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.signature import input_parameters
from nnlayers.graph.variable import Variable
from nnlayers.io.nnp import exact
from nnlayers.io.schema.catalog import (
    PYTHON_NAMES,
    Argument,
    catalog,
    for_each_axis,
    input_names,
    nnabla_arguments,
)

# Python arguments that a file shows in another way, or that change nothing.
_IMPLIED = {("*", "output_stat"), ("*", "inplace"), ("*", "n_outputs")}
_IMPLIED |= {("Interpolate", "scale"), ("Slice", "whole")}
_INTEGER_TYPES = {np.dtype(code).num: np.dtype(code).type for code in "bBhHiIlLqQ"}
# A file holds no communicator, and one process has nothing to synchronise.
_READ_AS = {"SyncBatchNormalization": "BatchNormalization"}

# Setting up a padded window may take memory in proportion.
_MAX_PADDING = 2**24


class _Signature(NamedTuple):
    inputs: tuple[str, ...]
    variadic: bool
    #: The other parameters, with their defaults.
    settings: dict[str, Any]


@functools.cache
def _signature(operation: Callable[..., Any]) -> _Signature:
    parameters = inspect.signature(operation).parameters.values()
    if isinstance(operation, Formula):
        inputs = [p.name for p in parameters if p.name not in operation._settings]
    else:
        inputs = list(input_parameters(operation))
    return _Signature(
        tuple(p.name for p in parameters if p.name in inputs),
        any(p.kind is p.VAR_POSITIONAL for p in parameters),
        {p.name: p.default for p in parameters if p.name not in inputs},
    )


def _python_name(argument: Argument, signature: _Signature) -> str | None:
    names = (argument.name, PYTHON_NAMES.get(argument.name))
    return next((name for name in names if name in signature.settings), None)


def _filled(type_name: str, inputs: Sequence[Variable], arguments: Mapping[str, Any]) -> list[str]:
    """The parameters that the inputs fill. A file leaves the absent ones out."""
    absent = {"beta"} if arguments.get("no_bias") else set()
    if arguments.get("no_scale"):
        absent.add("gamma")
    if arguments.get("num_layers") == 1:
        absent.add("weight")
    if type_name == "DeformableConvolution" and len(inputs) == 4 and inputs[3].ndim == 1:
        absent.add("mask")
    if type_name == "FusedConvolution":
        if len(inputs) < 3 or inputs[2].ndim != 1:
            absent.add("bias")
        if len(inputs) < 6:
            absent |= {"beta", "gamma", "mean", "variance"}
    return [name for name in _signature(OPERATIONS[type_name]).inputs if name not in absent]


def is_storable(node: Node) -> bool:
    """Whether it is a call of a named operation. Private helpers may bear the same name."""
    operation = OPERATIONS.get(node.name)
    if node.name == "Cast":  # The one Elementwise operation that is no formula.
        return isinstance(node.function, Elementwise) and "dtype" in node.arguments
    if operation is None or isinstance(node.function, Elementwise) != isinstance(
        operation, Formula
    ):
        return False
    return node.arguments.keys() <= _signature(operation).settings.keys()


def describe(node: Node, message: Any) -> None:
    """Put the node's type and arguments into a Function message."""
    message.type = node.name
    signature, entry = _signature(OPERATIONS[node.name]), catalog().get(node.name)
    arguments = nnabla_arguments(node) if entry else {}
    covered = set()
    if entry is not None:
        fields = getattr(message, entry.field)
        fields.SetInParent()
        for argument in entry.arguments:
            _put(fields, argument, arguments[argument.name])
            covered.add(_python_name(argument, signature))

    extra = {
        name: value
        for name, value in node.arguments.items()
        if name not in covered
        and not _IMPLIED & {("*", name), (node.name, name)}
        and (isinstance(value, np.dtype) or value != signature.settings[name])
    }
    given = list(input_names(node) or ())
    if (
        given
        and not signature.variadic
        and given != _filled(node.name, node.inputs, arguments)[: len(given)]
    ):
        extra["inputs"] = given
    if extra:
        message.nnlayers = json.dumps(extra, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, (np.generic, np.ndarray, range)):
        return np.asarray(value).tolist()
    raise ValueError(f"its argument {value!r} cannot be stored")


def _put(fields: Any, argument: Argument, value: Any) -> None:
    if argument.kind == "shape":
        getattr(fields, argument.name).SetInParent()
        getattr(fields, argument.name).dim[:] = value
    elif argument.is_list:
        getattr(fields, argument.name)[:] = value
    else:
        setattr(fields, argument.name, value)


def _get(fields: Any, argument: Argument) -> Any:
    stored = getattr(fields, argument.name)
    values = stored.dim if argument.kind == "shape" else stored if argument.is_list else [stored]
    if argument.kind.startswith("float"):  # 0.1, where float32 holds 0.100000001.
        values = [float(str(np.float32(value))) for value in values]
    return tuple(values) if argument.is_list else values[0]


def call(message: Any, inputs: Sequence[Variable], batch_size: int) -> list[Variable]:
    """The outputs of a Function message, as part of the graph."""
    type_name = _READ_AS.get(message.type, message.type)
    if type_name not in OPERATIONS:
        raise ValueError("nnlayers has no such operation")
    operation, entry = OPERATIONS[type_name], catalog().get(message.type)
    signature = _signature(operation)
    stored, settings = {}, {}
    for argument in entry.arguments if entry else ():
        assert entry is not None
        stored[argument.name] = _get(getattr(message, entry.field), argument)
        # Earlier releases wrote a number that serves for all axes only once.
        value = for_each_axis(type_name, argument, stored, inputs)
        name = _python_name(argument, signature)
        unset = value == "" or (value == () and argument.fill not in ("", "all", "last"))
        if name is not None and not unset:
            settings[name] = _resolved(type_name, argument.name, value, batch_size)
    if "output_stat" in signature.settings:
        settings["output_stat"] = len(message.output) > 1
    exact.restore_numbers(message.name, settings)
    exact.restore_inputs(message.name, inputs)
    settings.update(json.loads(message.nnlayers or "{}"))

    names = settings.pop("inputs", None) or _filled(type_name, inputs, stored)
    if type_name == "Split" and inputs and inputs[0].shape[settings["axis"]] != len(message.output):
        raise ValueError(f"shape {inputs[0].shape} does not give {len(message.output)} outputs")
    if signature.variadic:
        results = operation(*inputs, **settings)
    elif len(inputs) > len(names):
        raise ValueError(f"it takes at most {len(names)} inputs, but has {len(inputs)}")
    else:
        given = dict.fromkeys(signature.inputs) | dict(zip(names, inputs, strict=False))
        results = operation(**given, **settings)
    outputs = list(results) if isinstance(results, (tuple, list)) else [results]
    if len(outputs) != len(message.output):
        raise ValueError(f"it gives {len(outputs)} outputs, but lists {len(message.output)}")
    return outputs


def _resolved(type_name: str, name: str, value: Any, batch_size: int) -> Any:
    if name == "dtype":
        return _INTEGER_TYPES[value]
    if name == "pad" and np.iterable(value) and math.prod(2 * p + 1 for p in value) > _MAX_PADDING:
        raise ValueError(f"pad {value} is past the limit of {_MAX_PADDING:,} cells around a point")
    # A reshape works a single -1 out for itself.
    if name == "shape" and value[:1] == (-1,) and (type_name != "Reshape" or -1 in value[1:]):
        return (batch_size, *value[1:])
    return value
