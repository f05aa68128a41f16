"""What every format shares: atomic writes, and errors that name the file."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
import socket
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TypeAlias, TypeVar

from nnlayers.forks import scratch_folder

T = TypeVar("T")
FilePath: TypeAlias = str | os.PathLike[str]
#: A path, or a binary file that is already open.
File: TypeAlias = FilePath | IO[bytes]

_FREE_ALLOWANCE = 64 << 20
_MAX_EXPANSION = 100
# How a mount says that it does not offer fsync. Any other error may mean lost data.
_NOT_OFFERED = {
    errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP,
    errno.EPERM,
}  # fmt: skip


class FileFormatError(ValueError):
    """A file is empty, cut off, in another format or past a limit."""


def is_path(file: object) -> bool:
    return isinstance(file, (str, os.PathLike))


def name_of(file: File) -> str:
    if isinstance(file, (str, os.PathLike)):
        return os.fspath(file)
    return str(getattr(file, "name", "the file object"))


def by_extension(
    table: Mapping[str, T],
    file: File,
    extension: str | None = None,
    stream_advice: str = "pass extension=,",
) -> T:
    """The entry for `file`'s extension in any letter case, or else for `extension`."""
    for candidate in (Path(name_of(file)).suffix, extension or ""):
        if (key := "." + candidate.lower().removeprefix(".")) in table:
            return table[key]
    fix = "end its name with" if is_path(file) else stream_advice
    raise ValueError(f"{name_of(file)}: unknown format: {fix} one of {', '.join(table)}")


@contextlib.contextmanager
def atomic_write(file: File) -> Iterator[Path]:
    """A scratch path to write, which takes `file`'s place only when the block ends well."""
    if not isinstance(file, (str, os.PathLike)):
        with scratch_folder() as folder:
            scratch = Path(folder, "contents")
            yield scratch
            with scratch.open("rb") as contents:
                shutil.copyfileobj(contents, file)
        return
    target = Path(file).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {name_of(file)}: no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {name_of(file)}: it exists and is not a plain file")
    # A folder, because libraries put temporary files of their own beside the one they write.
    prefix = f".partial-{zlib.crc32(socket.gethostname().encode()):08x}-"
    _remove_abandoned(target.parent, prefix)
    with scratch_folder(target.parent, f"{prefix}{os.getpid()}-") as folder:
        scratch = Path(folder, target.name)
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        _flush(scratch, os.O_RDWR)
        with contextlib.suppress(OSError):  # FAT, and many network mounts, have no modes.
            scratch.chmod(mode)
        scratch.replace(target)
    if os.name == "posix":
        _flush(target.parent, os.O_RDONLY)


def rewind(file: File) -> None:
    """As nnabla does after a save, so that a load can follow at once."""
    if isinstance(file, (str, os.PathLike)) or not hasattr(file, "seekable"):
        return
    if file.seekable() and file.readable():
        file.seek(0)


def _flush(path: Path, flags: int) -> None:
    try:
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise


@functools.lru_cache(maxsize=1024)  # Listing at each save would make filling a folder quadratic.
def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove what killed processes of this machine left half written."""
    if os.name != "posix":  # Elsewhere, signal 0 is no harmless probe.
        return
    try:
        names = os.listdir(folder)
    except PermissionError:  # A folder can take files without showing them.
        return
    for name in names:
        if match := re.match(rf"{re.escape(prefix)}(\d{{1,9}})-", name):
            try:
                os.kill(int(match[1]), 0)
            except ProcessLookupError:
                shutil.rmtree(folder / name, ignore_errors=True)
            except PermissionError:
                continue


@contextlib.contextmanager
def reading(file: File, kind: str, *errors: type[Exception]) -> Iterator[IO[bytes]]:
    """`file`, open and not empty. `errors` from the block say that it is no `kind` file."""
    with contextlib.ExitStack() as stack:
        stream: IO[bytes] = (
            stack.enter_context(open(file, "rb")) if isinstance(file, (str, os.PathLike)) else file
        )
        if not stream.read(1):
            raise FileFormatError(f"{name_of(file)} is empty")
        stream.seek(-1, os.SEEK_CUR)
        try:
            yield stream
        except FileFormatError:
            raise
        except errors as error:
            raise FileFormatError(
                f"{name_of(file)} is cut off, damaged or not a {kind} file: {error}"
            ) from error


def size_of(stream: IO[bytes]) -> int:
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def check_declared_size(name: str, declared: int, stored: int) -> None:
    """Refuse a file of `stored` bytes that says it unpacks to an implausible `declared` bytes."""
    limit = _FREE_ALLOWANCE + _MAX_EXPANSION * stored
    if declared > limit:
        raise FileFormatError(
            f"{name} declares {declared:,} bytes, past the limit of {limit:,} for a file of its "
            f"size ({_FREE_ALLOWANCE >> 20} MiB plus {_MAX_EXPANSION} times its {stored:,} bytes)"
        )
