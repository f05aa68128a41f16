"""A file's networks and parameters, in each of the formats that can hold both."""

from __future__ import annotations

import copy
import io
import zlib
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nnlayers.io import hdf5, parameters, protobuf
from nnlayers.io.files import (
    File,
    FileFormatError,
    atomic_write,
    by_extension,
    check_declared_size,
    is_path,
    name_of,
    reading,
    rewind,
    size_of,
)
from nnlayers.io.names import check_parameter_names
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameters

MAX_TEXT_BYTES = 256 << 20
_VERSION = "0.1"
_TEXT = (".nntxt", ".prototxt")
EXTENSIONS = {extension: extension for extension in (".nnp", *_TEXT, ".protobuf")}


@dataclass
class Contents:
    #: An NNablaProtoBuf, with all but the parameters.
    proto: Any
    parameters: StoredParameters
    #: An .nnp's other members, such as solver states, by name.
    attachments: dict[str, bytes] = field(default_factory=dict)
    #: Whether the file had fields that nnabla.proto lacks. They are not in `proto`.
    has_unknown_fields: bool = False


def read(file: File, extension: str | None = None, with_attachments: bool = False) -> Contents:
    kind = by_extension(EXTENSIONS, file, extension)
    contents = Contents(messages().NNablaProtoBuf(), {})
    if kind == ".nnp":
        _read_archive(file, contents, with_attachments)
    else:
        _read_message(file, kind, contents)
    if not contents.proto.network and not contents.parameters:
        raise FileFormatError(f"{name_of(file)} holds no network and no parameters")
    return contents


def _read_message(file: File, kind: str, contents: Contents) -> None:
    message = messages().NNablaProtoBuf()
    if kind in _TEXT:
        contents.has_unknown_fields |= not _parse_text(file, message)
    else:
        protobuf.parse(file, message)
    contents.parameters.update(protobuf.parameters_in(message, name_of(file)))
    message.ClearField("parameter")
    size = message.ByteSize()
    message.DiscardUnknownFields()
    contents.has_unknown_fields |= message.ByteSize() < size
    contents.proto.MergeFrom(message)


def _parse_text(file: File, message: Any) -> bool:
    """Fill `message`, and say whether all the text's fields were known."""
    from google.protobuf import text_format

    with reading(file, "network text", text_format.Error, ValueError, RecursionError) as stream:
        if size_of(stream) > MAX_TEXT_BYTES:
            raise FileFormatError(
                f"{name_of(file)} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for text"
            )
        text = stream.read().decode("utf-8-sig")
        try:
            text_format.Merge(text, message)
        except text_format.ParseError:
            message.Clear()
            text_format.Merge(text, message, allow_unknown_field=True)
            return False
    return True


class _Member(io.BytesIO):
    def __init__(self, name: str, data: bytes) -> None:
        super().__init__(data)
        self.name = name


def _read_archive(file: File, contents: Contents, with_attachments: bool) -> None:
    import lzma
    import zipfile

    errors = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, ValueError)
    with reading(file, "zip", *errors, RuntimeError) as stream, zipfile.ZipFile(stream) as archive:
        stored = size_of(stream)
        check_declared_size(name_of(file), sum(m.file_size for m in archive.infolist()), stored)
        for info in archive.infolist():
            path = PurePosixPath(info.filename)
            kind = path.suffix.lower()
            if info.is_dir() or path.name.startswith("._"):  # The latter is what macOS adds.
                continue
            is_version = path.name == "nnp_version.txt"
            is_attachment = not is_version and kind not in (*_TEXT, ".protobuf", ".h5")
            if is_attachment and not with_attachments:
                continue
            with archive.open(info) as source:
                member = _Member(f"{name_of(file)}: {path}", source.read(info.file_size))
            if is_attachment:
                contents.attachments[info.filename] = member.getvalue()
            elif is_version:
                _check_version(member)
            elif kind == ".h5":
                contents.parameters.update(hdf5.read_parameters(member, stored))
            else:
                _read_message(member, kind, contents)


def _check_version(member: IO[bytes]) -> None:
    version = member.read(20).decode("utf-8-sig").strip()
    if version != _VERSION:
        raise FileFormatError(f"{member.name} says {version!r}, but only {_VERSION} can be read")


def write(
    file: File, contents: Contents, extension: str | None = None, parameter_format: str = ".h5"
) -> None:
    """Atomically. `parameter_format` is that of the parameters inside an .nnp."""
    kind = by_extension(EXTENSIONS, file, extension)
    if parameter_format not in (".h5", ".protobuf"):
        raise ValueError(f"parameter_format must be '.h5' or '.protobuf', got {parameter_format!r}")
    check_parameter_names(contents.parameters)
    if kind == ".nnp" and parameter_format == ".h5":
        hdf5.check_names(contents.parameters)  # A network finds them by their exact names.
    with atomic_write(file) as scratch:
        if kind == ".nnp":
            _write_archive(scratch, contents, parameter_format)
        elif kind in _TEXT:
            message = protobuf.add_parameters(copy.deepcopy(contents.proto), contents.parameters)
            scratch.write_bytes(_text(message))
        else:
            protobuf.write_parameters(scratch, contents.parameters, contents.proto)
    rewind(file)


def _text(message: Any) -> bytes:
    from google.protobuf import text_format

    text = text_format.MessageToString(message).encode()
    if len(text) > MAX_TEXT_BYTES:
        raise ValueError(
            f"the text would be past the limit of {MAX_TEXT_BYTES >> 20} MiB: use .nnp"
        )
    return text


def _write_archive(path: Path, contents: Contents, parameter_format: str) -> None:
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("nnp_version.txt", _VERSION + "\n")
        archive.writestr("network.nntxt", _text(contents.proto))
        if contents.parameters or parameter_format == ".h5":
            member = path.with_name(f"{path.name}{parameter_format}")
            parameters.FORMATS[parameter_format].write(member, contents.parameters)
            archive.write(member, f"parameter{parameter_format}")
        for name, data in contents.attachments.items():
            archive.writestr(name, data)


def _parameters_in_text(file: File) -> StoredParameters:
    try:
        return read(file, ".nntxt").parameters
    except FileFormatError as error:
        if is_path(file):
            raise
        # Text is only the default for an open file.
        raise FileFormatError(f"{error}. For another format, pass extension=") from error


def _refuse(path: Path, stored: StoredParameters) -> None:
    raise ValueError("this format holds a network as well: write it with nnlayers.io.nnp.save")


parameters.FORMATS[".nnp"] = parameters.Format(lambda file: read(file, ".nnp").parameters, _refuse)
parameters.FORMATS.update(dict.fromkeys(_TEXT, parameters.Format(_parameters_in_text, _refuse)))
