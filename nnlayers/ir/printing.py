"""Expression trees as Python text, for people to read."""

from __future__ import annotations

from collections import Counter

from nnlayers.ir.expression import Expr, is_constant, walk

_UNARY, _ATOM = 6, 8
#: Each operator's symbol and how tightly it binds.
_INFIX = {
    "less": ("<", 1),
    "less_equal": ("<=", 1),
    "equal": ("==", 1),
    "not_equal": ("!=", 1),
    "or": ("|", 2),
    "and": ("&", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
    "floordiv": ("//", 5),
    "quotient": ("//", 5),
    "remainder": ("%", 5),
}
_FUNCTIONS = {"maximum": "max", "minimum": "min", "not": "logical_not"}
#: A repeated part whose text is longer than this is computed in a step of its own.
_LONGEST_REPEAT = 24


def show(value: Expr) -> str:
    steps, text = show_in_steps(value)
    return f"{text} (with {'; '.join(steps)})" if steps else text


def show_in_steps(value: Expr, longest_repeat: float = _LONGEST_REPEAT) -> tuple[list[str], str]:
    """Assignments of the parts that `value` repeats, and `value` in terms of those."""
    order = walk([value])
    uses = Counter(arg for e in order for arg in (e.args[:1] if e.op == "stated" else e.args))
    steps: list[str] = []
    texts: dict[Expr, tuple[str, int]] = {}
    for e in order:
        texts[e] = _text(e, [texts[arg] for arg in e.args])
        if uses[e] > 1 and e.args and len(texts[e][0]) > longest_repeat:
            name = f"_{len(steps) + 1}"
            steps.append(f"{name} = {texts[e][0]}")
            texts[e] = (name, _ATOM)
    return steps, texts[value][0]


def _text(e: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    def operand(position: int, least: int) -> str:
        text, binding = args[position]
        return text if binding >= least else f"({text})"

    listed = ", ".join(text for text, _ in args)
    if e.op in ("convert", "stated"):
        return args[0]
    if e.op == "neg" or (e.op == "sub" and is_constant(e.args[0], 0)):
        return f"-{operand(-1, _UNARY)}", _UNARY
    if e.op in _INFIX:
        symbol, binding = _INFIX[e.op]
        return f"{operand(0, max(binding, 2))} {symbol} {operand(1, binding + 1)}", binding
    if e.op == "element":
        return f"{e.payload}[{listed or '()'}]", _ATOM
    if e.op == "size":
        return "{}.shape[{}]".format(*e.payload), _ATOM
    if args:
        return f"{_FUNCTIONS.get(e.op, e.op)}({listed})", _ATOM
    return str(e.payload), _UNARY
