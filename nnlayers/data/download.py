"""Fetching a file, with a progress bar, so that only a whole and checked one is kept."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from nnlayers.io.files import atomic_write

_TIMEOUT_SECONDS = 30
_CHUNK = 1 << 16


def fetch(url: str, target: Path, max_bytes: int, check: Callable[[Path], None]) -> None:
    """Download `url` to `target`, unless it is too long or `check` raises for it."""
    from http.client import HTTPException
    from urllib.request import urlopen

    from tqdm import tqdm

    try:
        with atomic_write(target) as scratch, urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            total = getattr(response, "length", None)
            bar = tqdm(total=total, desc=target.name, unit="B", unit_scale=True)
            with bar, scratch.open("wb") as file:
                while chunk := response.read(_CHUNK):
                    bar.update(file.write(chunk))
                    if max(file.tell(), total or 0) > max_bytes:
                        raise OSError(f"it is longer than {max_bytes:,} bytes")
                if file.tell() < (total or 0):
                    raise OSError(f"it was cut off after {file.tell():,} of {total:,} bytes")
            check(scratch)
    except (OSError, HTTPException, ValueError) as error:
        raise OSError(f"cannot download {url}: {error}") from error
