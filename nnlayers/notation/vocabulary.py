"""The functions that a formula or nest written as text may call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nnlayers.graph.formula import Formula

#: Shorter names, and those that they stand for in F.
ALIASES = {"max": "maximum2", "min": "minimum2", "pow": "pow2"}


def vocabulary() -> dict[str, Callable[..., Any]]:
    """The elementwise functions of F."""
    members = vars(sys.modules["nnlayers.functions"])
    found = {
        name: member
        for name, member in members.items()
        if isinstance(member, Formula) or getattr(member, "_in_formula", None)
    }
    return found | {alias: found[name] for alias, name in ALIASES.items()}
