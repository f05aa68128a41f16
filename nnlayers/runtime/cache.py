"""Compiled kernels and tuning choices on disk, shared safely among processes.

An entry is its payload followed by the payload's SHA-256, and appears by an atomic rename.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from nnlayers import forks

_DIGEST_BYTES = hashlib.sha256().digest_size
_LIMIT_BYTES = 1 << 30
_BLOCK_BYTES = 4096  # The least that a file takes.
#: What this process may still write to each folder before it trims that again.
_allowances: dict[Path, int] = {}


def directory() -> Path:
    """`NNLAYERS_CACHE`, or else the user's cache folder."""
    with forks.postponed():
        import platformdirs

    return Path(os.environ.get("NNLAYERS_CACHE") or platformdirs.user_cache_dir("nnlayers"))


def entry_path(*key: str) -> Path:
    return directory() / (hashlib.sha256(repr(key).encode()).hexdigest()[:40] + ".entry")


def read(path: Path) -> bytes | None:
    """The entry's payload, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write(path: Path, payload: bytes) -> bool:
    """Store an entry. If the folder cannot be written, say so once and return False."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, len(payload) + _BLOCK_BYTES)
        with forks.scratch_folder(path.parent) as folder:
            partial = folder / "partial"
            partial.write_bytes(payload + hashlib.sha256(payload).digest())
            partial.replace(path)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)
        return False
    return True


def cached(build: Callable[[], bytes], *key: str) -> bytes:
    """What `build` returns, or returned earlier for the same key."""
    path = entry_path(*key)
    payload = read(path)
    if payload is None:
        payload = build()
        write(path, payload)
    return payload


def _make_room(folder: Path, nbytes: int) -> None:
    allowance = _allowances.get(folder, 0)
    if allowance < nbytes:
        allowance = max(_LIMIT_BYTES // 16, nbytes)
        _trim(folder, _LIMIT_BYTES - allowance)
    _allowances[folder] = allowance - nbytes


def _trim(folder: Path, limit: int) -> None:
    """Remove the oldest entries past `limit` bytes."""
    entries = []
    for path in folder.glob("*.entry"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)


@functools.cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    warn_in_one_line(
        f"cannot write the kernel cache {folder} ({reason}), so every run compiles again: set "
        "NNLAYERS_CACHE to a writable folder"
    )


def warn_in_one_line(message: str) -> None:
    """About the machine, so no line of source is shown with it."""
    warnings.warn_explicit(message, UserWarning, "nnlayers", 0)
