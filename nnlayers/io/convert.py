"""Moves parameters, solver states and networks from one file format to another."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnlayers.graph.spec import is_float
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.io import conversion_inputs, conversion_notes, parameters, safetensors, solver_states
from nnlayers.io.files import FileFormatError, atomic_write, by_extension
from nnlayers.io.nnp import NnpNetwork, container
from nnlayers.io.nnp.container import Contents
from nnlayers.io.onnx import export_onnx
from nnlayers.io.onnx.sketch import ExportError
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredStates
from nnlayers.parameter import parameter_scope

_WRITABLE = conversion_inputs.READABLE | {".onnx": ".onnx"}


def convert(sources: list[Path], target: Path, network: str | None = None) -> str:
    """Write what `sources` hold together to `target`. Say what that was, and a note a line."""
    kind = by_extension(_WRITABLE, target)
    try:
        inputs = [conversion_inputs.read(source) for source in sources]
    except FileFormatError:
        states = _read_states(sources[0]) if len(sources) == 1 else None
        if states is None:
            raise
        return _write_states(states, sources[0], target, kind)
    notes = list(conversion_notes.replaced([(each.path, each.parameters) for each in inputs]))
    for each in inputs:
        for lost in each.left_out(kind):
            if target.exists() and target.samefile(each.path):
                raise ValueError(f"{each.path} would lose {lost}: write to another file")
            notes.append(f"left out of {each.path}: {lost}")
    stored = conversion_inputs.joined_parameters(inputs)
    proto = conversion_inputs.joined_message(inputs, notes)
    names = [network.name for network in proto.network] if proto else []

    origin = ", ".join(map(str, sources))
    networks, values = f"the networks {names}", f"{len(stored)} parameters"
    if kind in (".safetensors", ".h5") or (kind == ".protobuf" and not proto):
        if not stored:
            raise ValueError(f"{origin} holds no parameters, and {kind} holds nothing else")
        if kind == ".safetensors":
            metadata = conversion_inputs.joined_entries({i.path: i.metadata for i in inputs}, notes)
            with atomic_write(target) as scratch:
                safetensors.write_parameters(scratch, stored, other_metadata=metadata)
        else:
            parameters.write_parameters(target, _for_nnabla(stored, kind, notes))
        return _report(values + (f", without {networks}" if names else ""), notes)
    if not names and kind != ".protobuf":
        raise ValueError(f"{origin} holds no network: also name an .nntxt or .nnp file that does")
    if kind == ".onnx":
        return _report(_export(Contents(proto, stored), target, network, origin), notes)
    if kind == ".nntxt":
        stored = {name: p for name, p in stored.items() if conversion_inputs.is_constant(name)}
        written = f"{networks}, without parameters"
    else:
        notes += conversion_notes.unfilled(proto, stored)
        written = f"{networks} and {values}" if names else values
    _check_shapes(proto, stored, origin)
    attachments = conversion_inputs.joined_entries({i.path: i.attachments for i in inputs}, notes)
    container.write(target, Contents(proto, _for_nnabla(stored, kind, notes), attachments))
    return _report(written, notes)


def _report(written: str, notes: Iterable[str]) -> str:
    return "\nnote: ".join([written, *notes])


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


def _read_states(source: Path) -> StoredStates | None:
    """The solver's states that `source` holds, if that is what it holds."""
    module = solver_states.FORMATS.get(source.suffix.lower())
    try:
        return (module.read_states(source) or None) if module else None
    except FileFormatError:
        return None


def _write_states(states: StoredStates, source: Path, target: Path, kind: str) -> str:
    if kind not in solver_states.FORMATS:
        raise ValueError(f"a solver's state goes to .h5 or .protobuf, not to {kind}")
    with atomic_write(target) as scratch:
        if kind == source.suffix.lower():  # A copy also keeps whatever is beside the states.
            shutil.copyfile(source, scratch)
        else:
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
    written = f"the network {name!r}, from {list(inputs)} to {list(outputs)}"
    try:
        export_onnx(target, inputs, outputs, batch_axes=axes if batched else None)
    except ExportError:
        if not batched or network.batch_size != 1:
            raise
        # A graph for one sample often cannot show where the batch is.
        export_onnx(target, inputs, outputs, batch_axes=None)
        return f"{written}, for a batch of 1 only"
    return written
