"""Moves parameters, solver states and networks from one file format to another."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.graph.node import ordered_nodes
from nnlayers.graph.spec import is_float
from nnlayers.io import checkpoint, conversion_notes, parameters, safetensors, solver_states
from nnlayers.io.files import FileFormatError, atomic_write, by_extension
from nnlayers.io.nnp import NnpNetwork, container
from nnlayers.io.nnp.container import Contents
from nnlayers.io.nnp.messages import messages
from nnlayers.io.onnx import export_onnx
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredStates
from nnlayers.parameter import parameter_scope

_READABLE = {name: name for name in (".safetensors", ".h5", *container.EXTENSIONS)}
_WRITABLE = _READABLE | {".onnx": ".onnx"}


def convert(sources: list[Path], target: Path, network: str | None = None) -> str:
    """Write what `sources` hold together to `target`. Say what that was, and a note a line."""
    kind = by_extension(_WRITABLE, target)
    found = []
    for source in sources:
        try:
            found.append((source, _read(source)))
        except FileFormatError:
            states = _read_states(source) if len(sources) == 1 else None
            if states is None:
                raise
            return _write_states(states, target, kind)
    notes = list(conversion_notes.replaced([(source, held) for source, (_, held) in found]))
    for source, contents in found:
        if lost := _left_out(source, contents, kind):
            if target.exists() and target.samefile(source):
                raise ValueError(f"{source} would lose {lost}: write to another file")
            notes.append(f"left out of {source}: {lost}")
    protos = [proto for _, (proto, _) in found if proto is not None]
    stored = {name: p for _, (_, held) in found for name, p in held.items()}
    names = [network.name for proto in protos for network in proto.network]

    origin = ", ".join(map(str, sources))
    networks, values = f"the networks {names}", f"{len(stored)} parameters"
    if kind in (".safetensors", ".h5") or (kind == ".protobuf" and not names):
        if not stored:
            raise ValueError(f"{origin} holds no parameters, and {kind} holds nothing else")
        if kind != ".safetensors":
            stored = _for_nnabla(stored, kind, notes)
        with np.errstate(over="ignore"):  # A note says it, and names the parameter.
            parameters.write_parameters(target, stored)
        return _report(values + (f", without {networks}" if names else ""), notes)
    if not names:
        raise ValueError(f"{origin} holds no network: also name an .nntxt or .nnp file that does")
    joined = messages().NNablaProtoBuf()
    for proto in protos:
        joined.MergeFrom(proto)
    if kind == ".onnx":
        return _report(_export(Contents(joined, stored), target, network, origin), notes)
    if kind == ".nntxt":
        stored = {name: p for name, p in stored.items() if _is_constant(name)}
        written = f"{networks}, without parameters"
    else:
        notes += conversion_notes.unfilled(joined, stored)
        written = f"{networks} and {values}"
    _check_shapes(joined, stored, origin)
    with np.errstate(over="ignore"):
        container.write(target, Contents(joined, _for_nnabla(stored, kind, notes)))
    return _report(written, notes)


def _report(written: str, notes: Iterable[str]) -> str:
    return "\nnote: ".join([written, *notes])


def _is_constant(name: str) -> bool:
    return name.startswith("@")


def _left_out(source: Path, contents: Contents, kind: str) -> str | None:
    """What `source` loses, where the summary does not say it or `source` may be the target."""
    if checkpoint.is_checkpoint(source):
        return "the checkpoint's solvers, iterators, random state and extra"
    if kind == source.suffix.lower() == ".nntxt" and not all(
        map(_is_constant, contents.parameters)
    ):
        return "its parameters"
    return None


def _for_nnabla(stored: StoredParameters, kind: str, notes: list[str]) -> StoredParameters:
    """With the `need_grad` that a load gives a new parameter, where the input has none."""
    if names := [name for name, p in stored.items() if p.values.dtype.kind == "c"]:
        raise ValueError(f"parameter {names[0]!r} is complex, which {kind} cannot hold")
    notes += conversion_notes.assumed_need_grad(stored, kind)
    notes += conversion_notes.rounded({name: p.values for name, p in stored.items()}, kind)
    return {
        name: StoredParameter(values, is_float(values.dtype) if need_grad is None else need_grad)
        for name, (values, need_grad) in stored.items()
    }


def _check_shapes(proto: Any, stored: StoredParameters, origin: str) -> None:
    for network in proto.network:
        for v in network.variable:
            if v.type != "Parameter" or v.name not in stored:
                continue
            declared = tuple(network.batch_size if n == -1 else n for n in v.shape.dim)
            if declared != (shape := stored[v.name].values.shape):
                raise ValueError(
                    f"{origin}: network {network.name!r} declares {v.name!r} with shape "
                    f"{declared}, but its values have shape {shape}"
                )


def _read(source: Path) -> Contents:
    """A parameter file comes with no message, so that it needs no protobuf package."""
    if (
        safetensors.has_header(source)
        or by_extension(_READABLE, source) not in container.EXTENSIONS
    ):
        return Contents(None, parameters.read_parameters(source))
    return container.read(source)


def _read_states(source: Path) -> StoredStates | None:
    """The solver's states that `source` holds, if that is what it holds."""
    module = solver_states.FORMATS.get(source.suffix.lower())
    try:
        return (module.read_states(source) or None) if module else None
    except FileFormatError:
        return None


def _write_states(states: StoredStates, target: Path, kind: str) -> str:
    if kind not in solver_states.FORMATS:
        raise ValueError(f"a solver's state goes to .h5 or .protobuf, not to {kind}")
    with np.errstate(over="ignore"), atomic_write(target) as scratch:
        solver_states.FORMATS[kind].write_states(scratch, states)
    arrays = {f"{key}/{name}": a for key, s in states.items() for name, a in s.arrays.items()}
    notes = conversion_notes.rounded(arrays, kind)
    return _report(f"a solver's state for {len(states)} parameters", notes)


def _export(contents: Contents, target: Path, name: str | None, origin: str) -> str:
    networks = {network.name: network for network in contents.proto.network}
    executors = [e for e in contents.proto.executor if name in (None, e.network_name)]
    if name is None and (executors or len(networks) == 1):
        name = executors[0].network_name if executors else next(iter(networks))
    if name not in networks:
        raise ValueError(f"{origin} has the networks {list(networks)}: choose one with --network")
    stored = networks[name]
    needed = {v.name for v in stored.variable if v.type == "Parameter"}
    if missing := sorted(needed - contents.parameters.keys()):
        raise ValueError(f"{origin} has no values for {missing}: also name a parameter file")

    with parameter_scope("", {}):
        parameters.check_fit(contents.parameters, origin)
        parameters.restore(contents.parameters)
        network = NnpNetwork(stored, origin=origin)
    listed = [v.variable_name for e in executors[:1] for v in e.output_variable]
    if unknown := [y for y in listed if y not in network.variables]:
        raise FileFormatError(f"{origin}: an executor names the unknown outputs {unknown}")
    outputs = {y: network.variables[y] for y in listed} or network.outputs
    used = {x for node in ordered_nodes(outputs.values()) for x in node.inputs}
    inputs = {key: x for key, x in network.inputs.items() if x in used}
    shapes = {v.name: list(v.shape.dim) for v in stored.variable}
    axes = {x: shapes[x].index(-1) if -1 in shapes[x] else None for x in inputs}
    batched = any(axis is not None for axis in axes.values())
    export_onnx(target, inputs, outputs, batch_axes=axes if batched else None)
    return f"the network {name!r}, from {list(inputs)} to {list(outputs)}"
