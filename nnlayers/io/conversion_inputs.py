"""All that a conversion's inputs hold, and what of it a format has no place for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nnlayers.io import checkpoint, hdf5, safetensors
from nnlayers.io.files import by_extension
from nnlayers.io.nnp import container
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameter, StoredParameters

T = TypeVar("T")

READABLE = {name: name for name in (".safetensors", ".h5", *container.EXTENSIONS)}
_TRAINING = {"global_config", "training_config", "dataset", "optimizer", "monitor"}


@dataclass
class Input:
    path: Path
    parameters: StoredParameters
    #: An NNablaProtoBuf. A parameter file has none, so that it needs no protobuf package.
    proto: Any = None
    #: An .nnp's other members, such as solver states, by name.
    attachments: dict[str, bytes] = field(default_factory=dict)
    #: Another program's entries in a safetensors header.
    metadata: dict[str, str] = field(default_factory=dict)
    #: What no conversion carries, in words.
    unread: list[str] = field(default_factory=list)

    def left_out(self, kind: str) -> Iterator[str]:
        """What a file of this kind would lack, other than the networks."""
        yield from self.unread
        held = {f.name for f, _ in self.proto.ListFields()} if self.proto else set()
        if held & _TRAINING and kind not in container.EXTENSIONS:
            yield "its training set-up"
        if self.attachments and kind != ".nnp":
            yield f"its members {list(self.attachments)}"
        if self.metadata and kind != ".safetensors":
            yield f"its metadata {sorted(self.metadata)}"
        if kind == self.path.suffix.lower() == ".nntxt" and not all(
            map(is_constant, self.parameters)
        ):
            yield "its parameters"


def is_constant(name: str) -> bool:
    return name.startswith("@")


def read(path: Path) -> Input:
    if checkpoint.is_checkpoint(path):
        unread = ["the checkpoint's solvers, iterators, random state and extra"]
        return Input(path, checkpoint.all_parameters(path), unread=unread)
    if safetensors.has_header(path) or (kind := by_extension(READABLE, path)) == ".safetensors":
        stored = safetensors.read_parameters(path)
        return Input(path, stored, metadata=safetensors.read_other_metadata(path))
    if kind == ".h5":
        stored, others = hdf5.read_parameters(path), hdf5.other_attributes(path)
        return Input(path, stored, unread=[f"its attributes {others}"] if others else [])
    contents = container.read(path, with_attachments=True)
    unread = ["fields that nnabla 1.39 does not have"] if contents.has_unknown_fields else []
    return Input(path, contents.parameters, contents.proto, contents.attachments, unread=unread)


def joined_parameters(inputs: Sequence[Input]) -> StoredParameters:
    """The last values of each name, with the last `need_grad` that an input gives it."""
    joined: StoredParameters = {}
    for source in inputs:
        for name, (values, need_grad) in source.parameters.items():
            if need_grad is None and name in joined:
                need_grad = joined[name].need_grad
            joined[name] = StoredParameter(values, need_grad)
    return joined


def joined_entries(tables: Mapping[Path, Mapping[str, T]], notes: list[str]) -> dict[str, T]:
    """The last entry of each name, from each input's attachments or metadata."""
    joined: dict[str, T] = {}
    for path, table in tables.items():
        if names := [name for name, entry in table.items() if joined.get(name, entry) != entry]:
            notes.append(f"{path} replaces an earlier input's {names}")
        joined |= table
    return joined


def joined_message(inputs: Sequence[Input], notes: list[str]) -> Any:
    """One NNablaProtoBuf, or None. A later input's part replaces an earlier one of its name."""
    protos = [(source.path, source.proto) for source in inputs if source.proto]
    if not protos:
        return None
    joined = messages().NNablaProtoBuf()
    for path, proto in protos:
        for descriptor, value in proto.ListFields():
            kind, earlier = descriptor.name, getattr(joined, descriptor.name)
            if kind in ("global_config", "training_config"):
                if earlier.ListFields() and earlier != value:
                    notes.append(f"{path} replaces an earlier input's {kind}")
                earlier.Clear()
            elif kind != "version":
                later = {part.name: part for part in value}
                for i in reversed([i for i, part in enumerate(earlier) if part.name in later]):
                    if earlier[i] != later[name := earlier[i].name]:
                        notes.append(f"{path} replaces an earlier input's {kind} {name!r}")
                    del earlier[i]
        joined.MergeFrom(proto)
    return joined
