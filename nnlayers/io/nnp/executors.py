"""Executors, which say how to feed a network and which of its results to take."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

_SETTINGS = (
    "num_evaluations",
    "repeat_evaluation_type",
    "need_back_propagation",
    "no_image_normalization",
)
# "remp" is nnabla's spelling.
_KEYS = {"name", "network", "data", "output", "generator_variables", "remp", *_SETTINGS}


def add_executor(proto: Any, description: Mapping[str, Any]) -> None:
    """Append to an NNablaProtoBuf that has its networks."""
    network = next((n for n in proto.network if n.name == description["network"]), None)
    if network is None:
        raise ValueError(f"save: an executor names the unknown network {description['network']!r}")
    if unknown := sorted(description.keys() - _KEYS):
        # A script often saves last, when an error would lose its training.
        warnings.warn(f"save: an executor has no settings {unknown}", stacklevel=3)
    settings = {key: description.get(key) for key in _SETTINGS}
    executor = proto.executor.add(name=description["name"], network_name=network.name, **settings)

    buffers = [v.name for v in network.variable if v.type == "Buffer"]
    parameters = [v.name for v in network.variable if v.type == "Parameter"]
    computed = {name for function in network.function for name in function.output}
    read = {name for function in network.function for name in function.input}
    declared = {*buffers, *parameters}

    def listed(key: str, default: Iterable[str]) -> list[str]:
        names = list(description.get(key, default))
        if missing := [name for name in names if name not in declared]:
            raise ValueError(f"save: network {network.name!r} has no variable {missing[0]!r}")
        return names

    data_names = description.get("remp", {})
    for name in listed("data", (x for x in buffers if x not in computed)):
        executor.data_variable.add(variable_name=name, data_name=data_names.get(name, name))
    for name in listed("output", (y for y in buffers if y not in read)):
        executor.output_variable.add(variable_name=name, data_name=data_names.get(name, name))
    for name in listed("generator_variables", ()):
        executor.generator_variable.add(variable_name=name, type="Constant", multiplier=0)
    for name in parameters:
        executor.parameter_variable.add(variable_name=name)
