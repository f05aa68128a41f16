"""Turns the macros of a handwritten kernel that vary in its family into launch arguments.

The kernel's file needs no change. The compiler is asked which macros must stay constants, as an
array's length or an `#if` needs.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from nnlayers.cpu import compiler
from nnlayers.ir.sizes import Size, lifted
from nnlayers.ir.symbols import as_int
from nnlayers.plan.family import varying

#: Makes a kernel's source from its macros.
Source = Callable[[Mapping[str, Any]], str]
#: For each file, the macros that are known to need a constant.
_constant: dict[str | None, set[str]] = collections.defaultdict(set)


def with_launch_sizes(
    file: str | None, macros: Mapping[str, Any], source: Source, flags: tuple[str, ...]
) -> tuple[str, list[int]]:
    """A kernel's source, and the values that it reads as `launch_sizes`: see task.h."""
    integers = {name: as_int(value) for name, value in macros.items() if _is_integer(value)}
    others = tuple((name, name in integers or str(value)) for name, value in macros.items())
    divisors = varying((file, others), list(integers.values()))
    changing = [name for name, divisor in zip(integers, divisors, strict=True) if divisor]

    def passing(names: Collection[str]) -> tuple[str, list[int]]:
        sized = {**macros, **{name: Size(integers[name]) for name in names}}
        text, sizes = lifted(source(sized), lambda i, _: f"launch_sizes[{i}]")
        return f"#define LAUNCH_SIZES {len(sizes)}\n" * bool(sizes) + text, sizes

    def works(names: Collection[str]) -> bool:
        return not names or compiler.accepts(passing(names)[0], flags)

    names = [name for name in changing if name not in _constant[file]]
    if not works(names):
        _constant[file].update(name for name in names if not works([name]))
        names = [name for name in names if name not in _constant[file]]
    return passing(names if works(names) else ())


def _is_integer(value: Any) -> bool:
    """A flag is no size, and decides which code there is."""
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)
