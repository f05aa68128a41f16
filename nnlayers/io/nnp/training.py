"""The training set-up that nnabla's tools run: data sets, optimizers, monitors and settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from nnlayers.graph.variable import Variable

SECTIONS = ("global_config", "training_config", "datasets", "optimizers", "monitors")
_DATASET = ("uri", "cache_dir", "batch_size", "shuffle", "no_image_normalization")
_SCHEDULE = ("weight_decay", "lr_decay", "lr_decay_interval")


def require(description: Mapping[str, Any], what: str, *keys: str) -> None:
    if missing := [key for key in keys if key not in description]:
        raise ValueError(f"save: {what} lacks {missing}")


def add_training(proto: Any, contents: Mapping[str, Any], known: Mapping[str, Variable]) -> None:
    """Append to an NNablaProtoBuf that has its networks. `known` are the parameters by name."""
    if "global_config" in contents:
        require(contents["global_config"], "global_config", "default_context")
        context = contents["global_config"]["default_context"]
        backends = (name.replace("numpy:", "cpu:") for name in context.backend)  # nnabla's name.
        proto.global_config.default_context.backends[:] = dict.fromkeys(backends)
        proto.global_config.default_context.device_id = str(context.device_id)
    for key, value in contents.get("training_config", {}).items():
        if key in proto.training_config.DESCRIPTOR.fields_by_name:
            setattr(proto.training_config, key, value)
    for description in contents.get("datasets", ()):
        require(description, "a data set", "name")
        settings = {key: description.get(key) for key in _DATASET}
        proto.dataset.add(
            name=description["name"], variable=description.get("variables"), **settings
        )
    for description in contents.get("optimizers", ()):
        require(description, "an optimizer", "name", "network", "solver")
        _add_optimizer(proto, description, contents, known)
    for description in contents.get("monitors", ()):
        require(description, "a monitor", "name", "network")
        monitor = proto.monitor.add()
        network = _feed(monitor, proto, description)
        for name in _results(network, description, "monitor_variables", contents):
            monitor.monitor_variable.add(variable_name=name, type="Error")


def _add_optimizer(
    proto: Any,
    description: Mapping[str, Any],
    contents: Mapping[str, Any],
    known: Mapping[str, Variable],
) -> None:
    solver = description["solver"]
    optimizer = proto.optimizer.add(
        update_interval=description.get("update_interval"),
        solver={"type": solver.name, **{key: description.get(key) for key in _SCHEDULE}},
    )
    _describe_solver(optimizer.solver, solver)
    network = _feed(optimizer, proto, description)
    for name in _results(network, description, "loss_variables", contents):
        optimizer.loss_variable.add(variable_name=name)
    trained = {w._data._storage for w in solver.get_parameters().values()}
    for name in (v.name for v in network.variable if v.type == "Parameter"):
        rate = name in known and known[name]._data._storage in trained
        optimizer.parameter_variable.add(variable_name=name, learning_rate_multiplier=rate)


def _describe_solver(message: Any, solver: Any) -> None:
    choices = message.DESCRIPTOR.oneofs_by_name["parameter"].fields
    field = next((f for f in choices if f.message_type.name == f"{solver.name}Parameter"), None)
    if field is None:
        raise ValueError(
            f"save: a network file has no place for the solver {solver.name}: leave its optimizer "
            "out, and use nn.save_checkpoint"
        )
    settings = getattr(message, field.name)
    settings.SetInParent()
    for key in solver.info.keys() & field.message_type.fields_by_name.keys():
        setattr(settings, key, solver.info[key])


def _feed(message: Any, proto: Any, description: Mapping[str, Any]) -> Any:
    """Fill what optimizers and monitors have in common, and return their network."""
    message.name, message.network_name = description["name"], description["network"]
    network = next((n for n in proto.network if n.name == message.network_name), None)
    if network is None:
        raise ValueError(
            f"save: {message.name!r} names the unknown network {message.network_name!r}"
        )
    datasets = description.get("dataset") or ()
    message.dataset_name[:] = [datasets] if isinstance(datasets, str) else datasets
    for name, data_name in description.get("data_variables", {}).items():
        message.data_variable.add(variable_name=name, data_name=data_name)
    for name in description.get("generator_variables", ()):
        message.generator_variable.add(variable_name=name, type="Constant")
    return network


def _results(
    network: Any, description: Mapping[str, Any], key: str, contents: Mapping[str, Any]
) -> Iterable[str]:
    """The variables that `key` lists, or else the network's outputs."""
    outputs = next(n["outputs"] for n in contents["networks"] if n["name"] == network.name)
    names: Iterable[str] = description.get(key, outputs)
    return names
