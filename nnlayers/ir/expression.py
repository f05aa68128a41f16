"""Scalar expression trees. Equal trees are one object, so shared work is computed once."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nnlayers import forks
from nnlayers.ir.limits import MAX_DEPTH, MAX_NODES, note_new_node, too_large
from nnlayers.ir.limits import FormulaError as FormulaError
from nnlayers.ir.operators import OPERATORS, Signature
from nnlayers.ir.symbols import Symbol, as_float, as_int, is_symbolic, of_numbers

_LARGEST_UNROLLED_POWER = 4
#: A large graph repeats a few formulas many times over.
_REMEMBERED_TREES = 1024


class Kind(enum.IntEnum):
    """What a scalar holds. Mixed operands take the greater kind."""

    BOOL = 0
    INT = 1
    FLOAT = 2
    #: The kind is not known until a formula meets its inputs. `typed` then settles it.
    ANY = 3


class Expr:
    """One node: a leaf, an entry of `OPERATORS`, a reduction, a part of one, or a stated gradient.

    The leaves are `argument` (payload: its position), `constant` (written into the source) and
    `number` (passed at launch, so that changing it compiles nothing).

    `==` builds a comparison, so look expressions up in dicts and sets, never in lists.
    """

    __slots__ = ("__weakref__", "args", "kind", "op", "payload")
    __array_ufunc__ = None

    op: str
    args: tuple[Expr, ...]
    kind: Kind
    payload: Any

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Expr({self.op})" if self.args else f"Expr({self.op} {self.payload})"

    def __bool__(self) -> NoReturn:
        raise FormulaError(
            "a traced value has no truth value, so `if`, `and`, `or`, `max` and `min` cannot "
            "use it: write F.where(condition, a, b), and combine conditions with & | ~. "
            "To branch on a keyword argument, annotate it `int` or `bool`"
        )

    def __float__(self) -> NoReturn:
        raise FormulaError(
            "a traced value is not a Python number: use F.sin, F.exp and the like, not `math`"
        )

    def __index__(self) -> NoReturn:
        raise FormulaError(
            "a traced value is not a Python integer: to count or index with a keyword argument, "
            "annotate it `int`"
        )

    def __add__(self, other: Scalar) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Scalar) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Scalar) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Scalar) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Scalar) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Scalar) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Scalar) -> Expr:
        return apply("quotient", self, other)

    def __rfloordiv__(self, other: Scalar) -> Expr:
        return wrap(other) // self

    def __mod__(self, other: Scalar) -> Expr:
        return apply("remainder", self, other)

    def __rmod__(self, other: Scalar) -> Expr:
        return wrap(other) % self

    def __pow__(self, other: Scalar) -> Expr:
        exponent = wrap(other)
        if exponent.op == "constant":
            if exponent.payload == 0.5:
                return apply("sqrt", self)
            if exponent.payload in range(-_LARGEST_UNROLLED_POWER, _LARGEST_UNROLLED_POWER + 1):
                power, base = constant(1.0), convert(self, Kind.FLOAT)
                for _ in range(abs(int(exponent.payload))):
                    power = power * base
                return power if exponent.payload >= 0 else 1 / power
        return apply("pow", self, exponent)

    def __rpow__(self, other: Scalar) -> Expr:
        return apply("pow", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Scalar) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return apply("less", other, self)

    def __ge__(self, other: Scalar) -> Expr:
        return apply("less_equal", other, self)

    def __eq__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __and__(self, other: Scalar) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Scalar) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    __rand__ = __and__
    __ror__ = __or__


class Trees(tuple[Expr, ...]):
    """Expressions that can be compared or be a cache's key, since their own `==` builds a node."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and all(map(operator.is_, self, other))

    def __ne__(self, other: Any) -> bool:
        return not self == other


Scalar: TypeAlias = "Expr | float"
# Annotates a formula's input or result as an exact integer, which never passes through a float.
Int: TypeAlias = Expr
GradientRule: TypeAlias = Callable[..., Sequence["Scalar | None"]]

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = forks.lock()
_PYTHON_TYPES: dict[Kind, Callable[[Any], Any]] = {
    Kind.BOOL: bool,
    Kind.INT: as_int,
    Kind.FLOAT: as_float,
    Kind.ANY: lambda value: as_int(value) if _is_int64(value) else as_float(value),
}


def node(op: str, args: tuple[Expr, ...], kind: Kind, payload: Hashable = None) -> Expr:
    """The one node with these fields, with no conversion or simplification."""
    label = payload
    if isinstance(payload, Symbol):
        label = (payload.recording, payload.__class__, payload)
    elif isinstance(payload, tuple) and is_symbolic(*payload):
        label = (Symbol, payload)  # Comparing it with another plan's numbers would fix its own.
    elif isinstance(payload, float):
        label = payload.hex()  # This tells -0.0 from 0.0, and makes NaN equal to itself.
    elif op == "stated":
        label = id(payload)  # A rule may hold this very node, which the key must not keep alive.
    key = (op, kind, label, *map(id, args))
    with _interning:
        found = _interned.get(key)
        if found is None:
            note_new_node()
            found = _interned[key] = Expr()
            found.op, found.args, found.kind, found.payload = op, args, kind, payload
        return found


@functools.lru_cache(_REMEMBERED_TREES)
def argument(position: int, kind: Kind = Kind.FLOAT) -> Expr:
    return node("argument", (), kind, position)


def constant(value: float) -> Expr:
    kind = _kind_of_number(value)
    return node("constant", (), kind, _PYTHON_TYPES[kind](value))


def number(value: float, kind: Kind = Kind.FLOAT) -> Expr:
    return node("number", (), kind, _PYTHON_TYPES[kind](value))


def _is_int64(value: object) -> bool:
    return isinstance(value, numbers.Integral) and -(2**63) <= as_int(value) < 2**63


def _kind_of_number(value: object) -> Kind:
    if isinstance(value, (bool, np.bool_)):
        return Kind.BOOL
    if _is_int64(value):
        return Kind.INT
    if isinstance(value, numbers.Real):
        return Kind.FLOAT
    raise FormulaError(
        f"a formula works on its own arguments and on numbers, got {type(value).__name__}: "
        "pass that value as an argument"
    )


def kind_of(dtype: np.dtype[Any]) -> Kind:
    return Kind.BOOL if dtype.kind == "b" else Kind.INT if dtype.kind in "iu" else Kind.FLOAT


def wrap(value: Scalar) -> Expr:
    return value if isinstance(value, Expr) else constant(value)


def convert(value: Scalar, kind: Kind) -> Expr:
    """`value` as another kind. A float truncates to an integer, and anything but 0 is true."""
    value = wrap(value)
    if value.kind is kind or kind is Kind.ANY:
        return value
    if value.op == "constant":
        return constant(_PYTHON_TYPES[kind](value.payload))
    if value.op == "number" and kind is Kind.FLOAT:
        return number(value.payload)
    if value.op == "convert" and value.args[0].kind is Kind.BOOL:
        return convert(value.args[0], kind)
    return node("convert", (value,), kind)


def narrowed(value: Expr, dtype: np.dtype[Any]) -> Expr:
    """What would be read back after storing `value` as `dtype`: rounded, or wrapped around."""
    value = convert(value, kind_of(dtype))
    if value.kind is Kind.BOOL or dtype.itemsize == 8:
        return value
    if value.op == "narrow" and value.payload == dtype:
        return value
    return node("narrow", (value,), value.kind, dtype)


def is_constant(value: Expr, expected: float) -> bool:
    return value.op == "constant" and bool(value.payload == expected)


def apply(op: str, *operands: Scalar, payload: Hashable = None) -> Expr:
    """An entry of `OPERATORS` on operands, which are converted to the kinds that it takes."""
    args = [wrap(operand) for operand in operands]
    kinds = {arg.kind for arg in args}
    if Kind.ANY in kinds:
        return node(op, tuple(args), Kind.ANY, payload)
    if op in _DIVISIONS:
        return _divided(*args)[_DIVISIONS.index(op)]
    if op in _ROUNDINGS and Kind.FLOAT not in kinds:
        return convert(args[0], Kind.INT)
    if kinds == {Kind.BOOL}:
        op = _AS_LOGIC.get(op, op)
    signature = OPERATORS[op].signature
    if signature is Signature.SELECT:
        kind = _selected_kind(args[1], args[2])
        args = [convert(args[0], Kind.BOOL), convert(args[1], kind), convert(args[2], kind)]
    else:
        taken = _FIXED_KINDS.get(signature)
        if taken is None:
            taken = max(Kind.INT, *(arg.kind for arg in args))
        args = [convert(arg, taken) for arg in args]
        kind = Kind.BOOL if signature is Signature.COMPARISON else taken
    if payload is None and all(arg.op == "constant" for arg in args):
        return constant(_folded(op, kind, *(arg.payload for arg in args)))
    simpler = _without_identity(op, args)
    return node(op, tuple(args), kind, payload) if simpler is None else simpler


@of_numbers
def _folded(op: str, kind: int, *values: float) -> Any:
    with np.errstate(all="ignore"):
        return _PYTHON_TYPES[Kind(kind)](OPERATORS[op].numpy(*map(np.asarray, values)))


_FIXED_KINDS = {Signature.FLOAT: Kind.FLOAT, Signature.INT: Kind.INT, Signature.LOGIC: Kind.BOOL}
#: Python's // and %, which are other operators on integers than on reals.
_DIVISIONS = ("quotient", "remainder")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
#: Masks that are combined in these ways are still masks.
_AS_LOGIC = {"mul": "and", "minimum": "and", "maximum": "or"}


def _selected_kind(a: Expr, b: Expr) -> Kind:
    """A mask that is filled with a literal 0 or 1 is still a mask."""
    for mask, other in ((a, b), (b, a)):
        is_bit = other.kind is Kind.INT and (is_constant(other, 0) or is_constant(other, 1))
        if mask.kind is Kind.BOOL and is_bit:
            return Kind.BOOL
    return max(a.kind, b.kind)


def _without_identity(op: str, args: list[Expr]) -> Expr | None:
    """Only rewrites that also hold for inf and NaN."""
    if op in ("add", "sub") and is_constant(args[1], 0):
        return args[0]
    if op in ("mul", "div", "floordiv") and is_constant(args[1], 1):
        return args[0]
    if (op == "add" and is_constant(args[0], 0)) or (op == "mul" and is_constant(args[0], 1)):
        return args[1]
    if op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    if op == "where" and (args[0].op == "constant" or args[1] is args[2]):
        return args[2] if is_constant(args[0], False) else args[1]
    for known, other in (args, args[::-1]) if op == "and" else ():
        if known.op == "constant":
            return other if known.payload else known
    return None


def _divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """NumPy's `divmod`, which gives two zeros for an integer divided by 0."""
    if Kind.FLOAT not in (a.kind, b.kind):
        quotient = apply("floordiv", a, b)
        return quotient, apply("where", b == 0, 0, a - quotient * b)
    quotient = apply("floor", a / b)
    if b.op == "constant" and math.frexp(b.payload)[0] == 0.5:  # Only then is a / b exact.
        return quotient, a - quotient * b
    rest = apply("fmod", a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    exact = apply("rint", (a - rest) / b) - wraps
    return apply("where", rest == rest, exact, quotient), apply("where", wraps, rest + b, rest)


def stated(value: Expr, operands: Sequence[Scalar], rule: GradientRule) -> Expr:
    """`value`, whose gradient is `rule(incoming, *operands)`: one result for each operand.

    It is real if any operand is, so that a step function can pass a gradient on.
    """
    args = (value, *map(wrap, operands))
    kind = max(arg.kind for arg in args)
    if kind is Kind.FLOAT:
        args = (convert(value, kind), *args[1:])
    return node("stated", args, kind if kind is Kind.ANY else args[0].kind, rule)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node once, operands first. The operands of a node that meets `stop` are left out."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, finished = stack.pop()
        if current in seen:
            continue
        if finished or not current.args or (stop is not None and stop(current)):
            seen[current] = None
        else:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(seen)


def check_size(roots: Iterable[Expr]) -> None:
    depths: dict[Expr, int] = {}
    for e in walk(roots):
        depths[e] = max((depths[arg] + 1 for arg in e.args), default=0)
    if len(depths) > MAX_NODES:
        raise too_large()
    if max(depths.values(), default=0) > MAX_DEPTH:
        raise FormulaError(f"it is more than {MAX_DEPTH:,} operations deep: split it")


def substitute(
    roots: Sequence[Expr], replacements: Mapping[Expr, Expr], *, keep_gradients: bool = True
) -> tuple[Expr, ...]:
    """`roots` with some nodes replaced, and optionally with stated gradients taken out."""
    new: dict[Expr, Expr] = {}
    for old in walk(roots, stop=replacements.__contains__):
        if old in replacements:
            new[old] = convert(replacements[old], old.kind)
            continue
        args = tuple(new[arg] for arg in old.args)
        if old.op == "stated":
            restated = stated(args[0], args[1:], old.payload)
            new[old] = restated if keep_gradients else restated.args[0]
        elif all(a is b for a, b in zip(args, old.args, strict=True)):
            new[old] = old
        elif old.op == "convert":
            new[old] = convert(args[0], old.kind)
        elif old.op in OPERATORS or old.op in _DIVISIONS:
            new[old] = apply(old.op, *args, payload=old.payload)
        else:
            new[old] = node(old.op, args, old.kind, old.payload)
    return tuple(new[root] for root in roots)


def applied(roots: Sequence[Expr], operands: Sequence[Expr]) -> tuple[Expr, ...]:
    """`roots` with `operands[i]` in place of `argument(i)`."""
    return _applied(Trees(roots), Trees(operands))


@functools.lru_cache(_REMEMBERED_TREES)
def _applied(roots: Trees, operands: Trees) -> tuple[Expr, ...]:
    return substitute(roots, {e: operands[e.payload] for e in arguments_of(roots)})


def typed(roots: Sequence[Expr], inputs: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """`roots` with their leaves of kind ANY replaced by `inputs`, whose kinds are known.

    A whole number counts as an integer beside integers, and as a real among reals alone, where
    1 and 1.5 should share a kernel.
    """
    exact = any(x.kind is not Kind.FLOAT for x in inputs.values())
    numbers = {
        e: number(e.payload, Kind.INT if exact and isinstance(e.payload, int) else Kind.FLOAT)
        for e in walk(roots)
        if e.op == "number" and e.kind is Kind.ANY
    }
    return substitute(roots, {**numbers, **inputs})


def arguments_of(roots: Iterable[Expr]) -> list[Expr]:
    """The argument leaves in use, by position."""
    return list(_arguments_of(Trees(roots)))


@functools.lru_cache(_REMEMBERED_TREES)
def _arguments_of(roots: Trees) -> list[Expr]:
    return sorted((e for e in walk(roots) if e.op == "argument"), key=lambda e: e.payload)
