"""Symbol: a number that notes what is done with it, so that work can be replayed for others.

Arithmetic on Symbols goes into a `Recording` as lines of Python. Whatever yields an ordinary value,
such as a comparison or `int`, adds a guard that it yields the same again. A Symbol is no `int`, so
nothing can read its value unseen. Code that knows nothing of Symbols is therefore still right: at
worst its guards hold for one value only.

A set or a dict tells two numbers apart by their hashes, without comparing them. So a replay treats
them as two even where they have become equal, except for 0 and 1. That suits a cache or a search
for a match, and a check for a clash must compare. A lookup in a user's code fixes the value.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
N = TypeVar("N", int, float)
#: From the variables' values to those of some Symbols, or to None if a guard fails.
Formulas = Callable[..., tuple[Any, ...] | None]

#: An estimate holds while the size grows or shrinks by no more than these factors.
_MOST_GROWTH, _MOST_SHRINKING = 4, 32
_LARGEST_DIVISOR = 16
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}

_active: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Recording:
    """The arithmetic on some variables, and the guards, in the order in which they happened."""

    def __init__(self) -> None:
        self._variables: list[str] = []
        self._lines: dict[str, None] = {}
        self._results: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        self.symbols: dict[str, Symbol] = {}
        self.caches: dict[Callable[..., Any], Callable[..., Any]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Its Symbols work only inside the `with` block, and only in this thread."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            vars(self).clear()  # Caches may hold on to its Symbols.

    def variable(self, value: float, others: Sequence[float]) -> Symbol:
        symbol = self._symbol(value, others)
        self._variables.append(symbol.name)
        return symbol

    def _symbol(self, value: float, others: Sequence[float]) -> Symbol:
        name = f"v{len(self.symbols)}"
        symbol = self.symbols[name] = Symbol(self, name, value, others)
        return symbol

    def text(self, value: Any) -> str:
        """How a line refers to `value`."""
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise StaleSymbolError
            return value.name
        if type(value) is int or (isinstance(value, int) and not isinstance(value, bool)):
            return f"({int(value)})"
        self._objects[f"o{id(value)}"] = value
        return f"o{id(value)}"

    def guard(self, condition: str, holds: bool = True) -> None:
        self._lines[f"if {'not ' * holds}({condition}): return None"] = None

    def result(self, code: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """What `function` gives, which `code` computes. Any result but a number is guarded."""
        if code not in self._results:
            value = function(*map(_value_of, operands))
            if type(value) is int or (type(value) is float and value and math.isfinite(value)):
                value = self._symbol(value, _at_other_samples(function, operands, value))
                self._lines[f"{value.name} = {code}"] = None
                if type(value.value) is float:  # Equality would not tell 0.0 from -0.0.
                    self.guard(f"0 < abs({value.name}) < {self.text(math.inf)}")
            elif isinstance(value, float):
                self.guard(f"repr({code}) == {repr(value)!r}")
            else:
                self.guard(f"({code}) == {self.text(value)}")
            self._results[code] = value
        return self._results[code]

    def formulas(self, symbols: Sequence[Symbol]) -> Formulas:
        results = "".join(f"{self.text(symbol)}, " for symbol in symbols)
        lines = [*self._lines, f"return ({results})"]
        return cast(Formulas, compiled(self._variables, lines, self._objects))


def compiled(parameters: Sequence[str], lines: Sequence[str], names: dict[str, Any]) -> Any:
    """A function with these lines, whose globals are `names`."""
    scope = dict(names)
    exec("\n ".join([f"def replay({', '.join(parameters)}):", *lines]), scope)
    return scope.pop("replay")


def _value_of(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) else x


def _at_other_samples(function: Callable[..., Any], operands: Sequence[Any], own: Any) -> Any:
    count = next(len(x.others) for x in operands if isinstance(x, Symbol))
    columns = (x.others if isinstance(x, Symbol) else [x] * count for x in operands)
    try:
        return tuple(map(function, *columns))
    except (ArithmeticError, ValueError):  # They would have taken another branch.
        return (own,) * count


class StaleSymbolError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "a size was kept from the planning of another shape: keep what `setup` works out on "
            "`self`, and nowhere else"
        )


def _operands(a: Any, b: Any) -> tuple[Any, Any] | None:
    """Both, if they are Python's numbers or Symbols, and else None."""
    if type(a) in _COMMONEST and type(b) in _COMMONEST:
        return a, b
    a, b = (int(x) if isinstance(x, bool) else x for x in (a, b))
    plain = all(isinstance(x, (int, float)) and not isinstance(x, np.generic) for x in (a, b))
    return (a, b) if plain else None


def _on_values(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """Beside an array or the like, a Symbol counts as its value."""
    if not any(isinstance(x, (np.ndarray, np.generic, Sequence, complex)) for x in (a, b)):
        return NotImplemented
    return function(*_fixed((a, b)))


def _fixed(x: Any) -> Any:
    """`x` with each Symbol fixed at its value, also inside lists and tuples."""
    if type(x) in (list, tuple):
        return type(x)(map(_fixed, x))
    return x.fixed() if isinstance(x, Symbol) else x


def _call_on_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*_fixed(args), **{name: _fixed(x) for name, x in kwargs.items()})


def _arithmetic(function: Callable[..., Any], sign: str) -> tuple[Any, Any]:
    def method(a: Any, b: Any) -> Any:
        if (operands := _operands(a, b)) is None:
            return _on_values(function, a, b)
        recording = (a if isinstance(a, Symbol) else b).live_recording()
        a, b = operands
        if type(a) is int and type(b) is Symbol and sign in ("+", "*"):
            a, b = b, a
        if type(a) is Symbol and type(b) is int and type(a.value) is int:
            if b == _NEUTRAL.get(sign):
                return a
            if b == 0 and sign == "*":
                return 0
        code = f"{recording.text(a)} {sign} {recording.text(b)}"
        return _like(operands, recording.result(code, function, (a, b)))

    return method, lambda b, a: method(a, b)


def _comparison(function: Callable[..., Any], sign: str) -> Any:
    def method(a: Symbol, b: Any) -> Any:
        if (operands := _operands(a, b)) is None:
            return NotImplemented if isinstance(b, Sequence) else _on_values(function, a, b)
        recording = a.recording
        if recording is not _active.get() or getattr(b, "recording", recording) is not recording:
            if sign not in ("==", "!="):
                raise StaleSymbolError
            return function(id(a), id(b))  # So no cache gives out what another recording made.
        holds = function(a.value, _value_of(operands[1]))
        left, right = a.name, recording.text(operands[1])
        if left != right:
            recording.guard(f"{left} {sign} {right}", holds)
        return holds

    return method


def _like(operands: Sequence[Any], result: Any) -> Any:
    """`result` as a Size if an operand is one. Such a type has `spread`, which converts it."""
    for x in operands:
        if (spread := getattr(type(x), "spread", None)) and type(_value_of(result)) is int:
            return spread(result)
    return result


def of_numbers(function: F) -> F:
    """Decorates a pure function. A replay calls it again, so its branches add no guards."""

    @functools.wraps(function)
    def call(*operands: Any) -> Any:
        recording = _active.get()
        if recording is None or not is_symbolic(*operands):
            return function(*operands)
        plain = [
            int(x) if type(x) is not bool and issubclass(type(x), int) else x for x in operands
        ]
        code = f"{recording.text(function)}({', '.join(map(recording.text, plain))})"
        return _like(operands, recording.result(code, function, plain))

    return cast(F, call)


def _called(function: Callable[..., Any]) -> Any:
    return of_numbers(lambda *operands: function(*operands))


def _is_our_lookup(frame: Any) -> bool:
    """Whether the code that wants a hash is the library's, and not a user's Function."""
    while True:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name != "__hash__" and package not in sys.stdlib_module_names:
            return bool(package == "nnlayers")
        frame = frame.f_back


class Symbol:
    """`isinstance` takes it for an int or a float. `others` are its values at earlier samples."""

    __slots__ = ("_is_hashed", "name", "others", "recording", "value")

    def __init__(self, recording: Recording, name: str, value: Any, others: Sequence[Any]) -> None:
        self.recording, self.name, self.value, self.others = recording, name, value, others
        self._is_hashed = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def live_recording(self) -> Recording:
        if self.recording is not _active.get():
            raise StaleSymbolError
        return self.recording

    def fixed(self) -> Any:
        """Returns its value, and adds a guard that a replay has the same one."""
        recording = self.live_recording()
        recording.guard(f"{self.name} == {recording.text(self.value)}")
        return self.value

    def __hash__(self) -> int:
        if self.recording is _active.get():
            if self.value in (0, 1) or not _is_our_lookup(sys._getframe()):
                self.fixed()
            elif not self._is_hashed:
                self._is_hashed = True
                self.recording.guard(f"{self.name} not in (0, 1)")
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    # NumPy must get Python's own numbers, which unlike an array do not widen a result's type.
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return _call_on_values(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call_on_values(function, args, kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.fixed() if self.recording is _active.get() else self.value, spec)

    def __repr__(self) -> str:
        return format(self)

    def __deepcopy__(self, memo: object) -> Symbol:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> int:
        return int(_bit_length(self))

    __add__, __radd__ = _arithmetic(operator.add, "+")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __mul__, __rmul__ = _arithmetic(operator.mul, "*")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __pow__, __rpow__ = _arithmetic(operator.pow, "**")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>")
    __and__, __rand__ = _arithmetic(operator.and_, "&")
    __or__, __ror__ = _arithmetic(operator.or_, "|")
    __xor__, __rxor__ = _arithmetic(operator.xor, "^")
    __pos__, __invert__ = _called(operator.pos), _called(operator.invert)
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __neg__, __abs__, __round__ = _called(operator.neg), _called(abs), _called(round)
    __floor__, __ceil__, __trunc__ = _called(math.floor), _called(math.ceil), _called(math.trunc)
    is_integer: ClassVar[Any] = _called(lambda x: float(x).is_integer())


_COMMONEST = frozenset((int, Symbol))
_bit_length = _called(int.bit_length)
#: These are `min` and `max` of several numbers, without a guard on which one that is.
least: Callable[..., int] = of_numbers(min)
most: Callable[..., int] = of_numbers(max)
as_float: Callable[[Any], float] = _called(float)
_truncated = _called(int)


def as_int(value: Any) -> int:
    """`int(value)`, which for a Symbol is a plain Symbol again."""
    if not isinstance(value, Symbol):
        return int(value)
    is_whole = type(value.value) is int
    return cast(int, value.live_recording().symbols[value.name] if is_whole else _truncated(value))


def steady(number: N) -> N:
    """`number`, as a constant if every sample has the same, as the ratio of two sizes may."""
    if isinstance(number, Symbol) and all(other == number.value for other in number.others):
        return cast(N, number.fixed())
    return number


def fails_at_a_sample(test: Callable[..., bool], *operands: Any) -> bool:
    """Whether the pure `test` is false for Symbols' values, or earlier ones. It adds no guard."""
    if not is_symbolic(*operands):
        return False
    own = test(*map(_value_of, operands))
    return not (own and all(_at_other_samples(test, operands, own)))


def estimate(size: int) -> int:
    """About `size`, for a choice that any size may take. It leans to the larger samples."""
    if not isinstance(size, Symbol):
        return size
    near = [n for n in size.others if n <= size.value * _MOST_SHRINKING]
    largest: int = max([size.value, *near])
    low, high = largest // _MOST_SHRINKING, largest * _MOST_GROWTH
    size.live_recording().guard(f"{low} <= {size.name} <= {high}")
    return largest


def upper_bound(size: int) -> int:
    """`size`, or for a Symbol a plain number that its other values seldom pass."""
    if not isinstance(size, Symbol):
        return size
    bound: int = max([size.value, *size.others]) * _MOST_GROWTH
    size.live_recording().guard(f"{size.name} <= {bound}")
    return bound


def divisor(size: int | Symbol, of: int) -> int:
    """A divisor of `size` and of the power of two `of`: the largest, unless `size` is a Symbol."""
    if not isinstance(size, Symbol):
        return math.gcd(size, of)
    found = math.gcd(of, _LARGEST_DIVISOR, size.value, *size.others)
    size.live_recording().guard(f"{size.name} % {found} == 0")
    return found


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, Symbol) for value in values)


def is_recording() -> bool:
    return _active.get() is not None


def symbol_named(name: str) -> Symbol:
    recording = _active.get()
    assert recording is not None
    return recording.symbols[name]


def cache_by_sizes(capacity: int) -> Callable[[F], F]:
    """`functools.lru_cache`, but each recording has its own: a hit on an int fixes a Symbol."""

    def decorate(function: F) -> F:
        cached = functools.lru_cache(capacity)(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if (recording := _active.get()) is None:
                return cached(*arguments)
            if function not in recording.caches:
                recording.caches[function] = functools.cache(function)
            return recording.caches[function](*arguments)

        return cast(F, call)

    return decorate
