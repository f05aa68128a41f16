"""Errors in a traced function, reworded to show the user's line and the fix."""

from __future__ import annotations

import difflib
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from nnlayers.graph.registry import OPERATIONS
from nnlayers.ir.expression import Expr, FormulaError

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(filename: str) -> bool:
    """Whether code in this file is the library's, and not the user's."""
    return filename.startswith(PACKAGE_FOLDER)


@contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, NameError) as error:
        if isinstance(error, FormulaError) and error._explained:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if not is_ours(frame.filename)]
        if not users and not isinstance(error, FormulaError):
            raise
        message = f"{name}: {_with_fix(error)}"
        # The first is the traced function's own line; any others may be a library's.
        for frame in users[:1] + users[1:][-1:]:
            message += f"\n  {frame.filename}, line {frame.lineno}"
            message += f": {frame.line}" if frame.line else ""
        explained = FormulaError(message)
        explained._explained = True
        raise explained.with_traceback(error.__traceback__) from None


def _with_fix(error: Exception) -> str:
    built_in = {getattr(function, "__name__", "") for function in OPERATIONS.values()}
    if isinstance(error, NameError):
        return f"{error}: write F.{error.name}" if error.name in built_in else str(error)
    if isinstance(error, AttributeError) and isinstance(error.obj, Expr):
        return f"a traced value is one number, with no .{error.name}: call a function of F on it"
    if isinstance(error, AttributeError) and "'nnlayers.functions'" in str(error):
        close = difflib.get_close_matches(str(error.name), built_in, n=1)
        return f"F has no {error.name}" + "".join(f": did you mean F.{name}?" for name in close)
    if "ufunc" in str(error):
        return "NumPy cannot compute with a traced value: use F.sin, F.exp and the like"
    if "not subscriptable" in str(error) or "not iterable" in str(error):
        return f"{error}: a formula sees one element at a time; for subscripts use nn.loop_nest"
    return str(error)
