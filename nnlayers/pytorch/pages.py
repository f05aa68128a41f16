"""Asks Linux for huge pages under large new tensors on the CPU, as NumPy does for its arrays.

The C library maps each large tensor afresh, and a fault on every small page of it can take longer
than the kernel that fills it.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

#: The size from which it pays, in bytes. Other systems have no such call.
LARGE = 4 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")


def use_huge_pages(tensor: Any) -> None:
    """It is only advice, so a refusal is ignored."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
