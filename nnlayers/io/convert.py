"""Moves parameters, solver states and networks from one file format to another."""

from __future__ import annotations

from pathlib import Path

from nnlayers.graph.node import ordered_nodes
from nnlayers.io import parameters, solver_states
from nnlayers.io.files import FileFormatError, atomic_write, by_extension
from nnlayers.io.nnp import NnpNetwork, container
from nnlayers.io.nnp.container import Contents
from nnlayers.io.nnp.messages import messages
from nnlayers.io.onnx import export_onnx
from nnlayers.io.stored import StoredStates
from nnlayers.parameter import parameter_scope

_READABLE = {name: name for name in (".safetensors", ".h5", *container.EXTENSIONS)}
_WRITABLE = _READABLE | {".onnx": ".onnx"}


def convert(sources: list[Path], target: Path, network: str | None = None) -> str:
    """Write what `sources` hold together to `target`, and say what that was."""
    kind = by_extension(_WRITABLE, target)
    found = []
    for source in sources:
        try:
            found.append(_read(source))
        except FileFormatError:
            states = _read_states(source) if len(sources) == 1 else None
            if states is None:
                raise
            return _write_states(states, target, kind)
    protos = [proto for proto, _ in found if proto is not None]
    stored = {name: p for _, held in found for name, p in held.items()}
    names = [network.name for proto in protos for network in proto.network]

    origin = ", ".join(map(str, sources))
    networks, values = f"the networks {names}", f"{len(stored)} parameters"
    if kind in (".safetensors", ".h5") or (kind == ".protobuf" and not names):
        if not stored:
            raise ValueError(f"{origin} holds no parameters, and {kind} holds nothing else")
        parameters.write_parameters(target, stored)
        return values + (f", without {networks}" if names else "")
    if not names:
        raise ValueError(f"{origin} holds no network: also name an .nntxt or .nnp file that does")
    contents = Contents(messages().NNablaProtoBuf(), stored)
    for proto in protos:
        contents.proto.MergeFrom(proto)
    if kind == ".onnx":
        return _export(contents, target, network, origin)
    if kind == ".nntxt":
        constants = {name: p for name, p in contents.parameters.items() if name.startswith("@")}
        container.write(target, Contents(contents.proto, constants))
        return f"{networks}, without parameters"
    container.write(target, contents)
    return f"{networks} and {values}"


def _read(source: Path) -> Contents:
    """A parameter file comes with no message, so that it needs no protobuf package."""
    if by_extension(_READABLE, source) in container.EXTENSIONS:
        return container.read(source)
    return Contents(None, parameters.read_parameters(source))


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
    with atomic_write(target) as scratch:
        solver_states.FORMATS[kind].write_states(scratch, states)
    return f"a solver's state for {len(states)} parameters"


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
