"""Random programs on truth values, integers and reals, with results that NumPy alone works out.

The reference holds integers as Python's, and reals as float64. Each value has several copies: the
first is exact, and the others are disturbed wherever nnlayers may round. Their spread is the error
that is allowed, and a step whose truth values or integers would depend on rounding is not taken.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import nnlayers as nn
import nnlayers.functions as F

COPIES = 12
#: How many roundings' worth of error a long sum in float32 may gather.
LONG_SUM = 16
REALS = {"float": np.float32, "bfloat16": ml_dtypes.bfloat16, "half": np.float16}
BOOL, INT, REAL = "b", "O", "f"
ANY, EXACT, NUMBER = BOOL + INT + REAL, BOOL + INT, INT + REAL


class Move(NamedTuple):
    """Both functions take the operands, which are of the listed kinds, and then an axis."""

    kinds: tuple
    build: object
    reference: object
    #: It rounds inside, so that even exact operands give no exact result.
    rounds: bool = False


def exact(a):
    return a.astype({"b": bool, "i": object, "u": object}.get(a.dtype.kind, float))


def real(a):
    return a.astype(float)


def number(a):
    return a.astype(int).astype(object) if a.dtype == bool else a


def alike(*arrays):
    """All of the greatest kind among them."""
    kinds = {a.dtype.kind for a in arrays}
    return [real(a) if REAL in kinds else number(a) if INT in kinds else a for a in arrays]


def arithmetic(function):
    return lambda *args: function(*map(number, alike(*args[:-1])))


def unchanged(function):
    return lambda *args: function(*alike(*args[:-1]))


def divided(a, b):
    return [np.where(b == 0, 0, f(a, np.where(b == 0, 1, b))) for f in (np.floor_divide, np.mod)]


def spread(function):
    """A reduction, broadcast back to its operand's shape."""
    return lambda a, axis: np.broadcast_to(function(a, axis=axis, keepdims=True), a.shape)


def reduction(function, **options):
    return lambda a, axis: F.broadcast(function(a, axis, keepdims=True, **options), a.shape)


def standardized(a, axes):
    a = real(a)
    return (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 0.1)


def others(axis):
    return tuple(i for i in range(3) if i != axis)


def softmax(a, axis):
    powers = np.exp(real(a) - real(a).max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def shifted(a, fill):
    return np.concatenate([np.full_like(a[:, :1], fill), a[:, :-1]], axis=1)


def rows_of(a, index):
    """Element (i, j, k) comes from the row `index[0, j, 0]`, wrapped around."""
    return a[:, (number(index)[0, :, 0] % a.shape[1]).astype(int)]


def added_rows(a, index):
    total = number(a).copy()
    np.add.at(total, (slice(None), (number(index)[0, :, 0] % a.shape[1]).astype(int)), number(a))
    return total


def add_rows(a, index, axis):
    rows = F.broadcast(index[:1, :, :1] % a.shape[1], a.shape)
    return F.scatter_add(a, rows, a, axis=1)


@nn.elementwise
def gated(a, b, *, k=3):
    return F.where(a > b, a * k - b, abs(b) + 1)


WHOLE = {"i": "a.shape[0]", "j": "a.shape[1]", "k": "a.shape[2]"}
WINDOW = nn.loop_nest(
    "y[i, j, k] += a[i, j - p, k] * b[i, j, k]", padding={"a": 0}, bounds={"p": 2, **WHOLE}
)
BELOW_TOP = nn.loop_nest("top[i, k] max= a[i, j, k] + 0\ny[i, j, k] = b[i, j, k] - top[i, k]")
COUNT = nn.loop_nest("n[j] += a[i, j, k] > b[k, j, i]\ny[i, j, k] = n[j] * 2 + (a[i, j, k] > j)")
PAIRS = nn.loop_nest("y[i, j, k] += a[i, j, p] * b[p, j, k] + 1")


def pairs(a, b):
    return (a[:, :, :, None] * b.transpose(1, 0, 2) + 1).sum(2)


def count(a, b):
    n = (a > b.T).sum((0, 2), keepdims=True)
    return (n * 2 + (a > np.arange(a.shape[1])[:, None])).astype(object)


MOVES = {
    "add": Move((ANY, ANY), lambda a, b, _: a + b, arithmetic(np.add)),
    "subtract": Move((ANY, ANY), lambda a, b, _: a - b, arithmetic(np.subtract)),
    "multiply": Move((ANY, ANY), lambda a, b, _: a * b, unchanged(np.multiply)),
    "scale": Move((ANY,), lambda a, _: 7 - a * 3, arithmetic(lambda a: 7 - a * 3), True),
    "halve": Move((ANY,), lambda a, _: a * 0.5, lambda a, _: real(a) * 0.5),
    "divide": Move((ANY, ANY), lambda a, b, _: a / b, lambda a, b, _: real(a) / real(b), True),
    "quotient": Move((EXACT, EXACT), lambda a, b, _: a // b, arithmetic(lambda *x: divided(*x)[0])),
    "remainder": Move((EXACT, EXACT), lambda a, b, _: a % b, arithmetic(lambda *x: divided(*x)[1])),
    "wrap": Move((ANY,), lambda a, _: a % 5 - a // -3, arithmetic(lambda a: a % 5 - a // -3)),
    "magnitude": Move((ANY,), lambda a, _: abs(-a), arithmetic(abs)),
    "relu": Move((NUMBER,), lambda a, _: F.relu(a), lambda a, _: np.maximum(a, 0)),
    "tanh": Move((ANY,), lambda a, _: F.tanh(a), lambda a, _: np.tanh(real(a)), True),
    "maximum": Move((ANY, ANY), lambda a, b, _: F.maximum2(a, b), unchanged(np.maximum)),
    "less": Move((ANY, ANY), lambda a, b, _: a < b, unchanged(np.less)),
    "equal": Move((ANY, ANY), lambda a, b, _: a == b, unchanged(np.equal)),
    "positive": Move((ANY,), lambda a, _: a > 0, lambda a, _: a > 0),
    "isnan": Move((REAL,), lambda a, _: F.isnan(a), lambda a, _: np.isnan(a)),
    "logic": Move((BOOL, BOOL), lambda a, b, _: a & ~b | (a ^ b), lambda a, b, _: a ^ b),
    "where": Move(
        (BOOL, ANY, ANY),
        lambda c, a, b, _: F.where(c, a, b),
        lambda c, a, b, _: np.where(c, *alike(a, b)),
    ),
    "to bytes": Move(
        (EXACT,), lambda a, _: F.cast(a, np.int8), arithmetic(lambda a: (a + 128) % 256 - 128)
    ),
    "to truth": Move((ANY,), lambda a, _: F.cast(a, bool), lambda a, _: a != 0),
    "formula": Move(
        (NUMBER, ANY),
        lambda a, b, _: gated(a, b),
        arithmetic(lambda a, b: np.where(a > b, a * 3 - b, abs(b) + 1)),
    ),
    "sum": Move((ANY,), reduction(F.sum), lambda a, i: spread(np.sum)(number(a), i), True),
    "mean": Move((ANY,), reduction(F.mean), lambda a, i: spread(np.mean)(real(a), i), True),
    "product": Move(
        (ANY,),
        lambda a, _: reduction(F.prod)(a + 0, 0),
        lambda a, _: spread(np.prod)(number(a), 0),
        True,
    ),
    "max": Move((ANY,), reduction(F.max), spread(np.max)),
    "min": Move((ANY,), reduction(F.min), spread(np.min)),
    "argmax": Move(
        (ANY,),
        reduction(F.max, only_index=True),
        lambda a, i: spread(np.argmax)(a, i).astype(object),
    ),
    "cumsum": Move((ANY,), F.cumsum, lambda a, i: number(a).cumsum(i), True),
    "cumprod": Move((NUMBER,), lambda a, _: F.cumprod(a, 2), lambda a, _: a.cumprod(2), True),
    "softmax": Move((ANY,), F.softmax, softmax, True),
    "layer norm": Move(
        (ANY,),
        lambda a, i: F.layer_normalization(a, None, None, batch_axis=i, eps=0.1),
        lambda a, i: standardized(a, others(i)),
        True,
    ),
    "batch norm": Move(
        (ANY,),
        lambda a, i: F.batch_normalization(a, None, None, None, None, [i], eps=0.1),
        lambda a, i: standardized(a, others(i)),
        True,
    ),
    "transpose": Move((ANY,), lambda a, _: F.transpose(a, (2, 1, 0)), lambda a, _: a.T),
    "flip": Move((ANY,), lambda a, i: F.flip(a, [i]), np.flip),
    "reshape": Move(
        (ANY,),
        lambda a, _: F.transpose(a, (1, 0, 2)).reshape(a.shape),
        lambda a, _: a.transpose(1, 0, 2).reshape(a.shape),
    ),
    "pad": Move(
        (NUMBER,),
        lambda a, _: F.pad(a[:, :-1], (1, 0, 0, 0), constant_value=-3),
        lambda a, _: shifted(a, -3),
    ),
    "concatenate": Move(
        (ANY, ANY),
        lambda a, b, _: F.concatenate(a[:, 2:], b[:, :2], axis=1),
        unchanged(lambda a, b: np.concatenate([a[:, 2:], b[:, :2]], axis=1)),
    ),
    "sort": Move((ANY,), F.sort, np.sort),
    "gather": Move(
        (ANY, EXACT),
        lambda a, index, _: F.gather(a, index[0, :, 0] % a.shape[1], axis=1),
        lambda a, index, _: rows_of(a, index),
    ),
    "scatter": Move((NUMBER, EXACT), add_rows, lambda a, index, _: added_rows(a, index), True),
    "window nest": Move(
        (NUMBER, ANY),
        lambda a, b, _: WINDOW(a=a, b=b),
        arithmetic(lambda a, b: a * b + shifted(a, 0) * b),
        True,
    ),
    "maximum nest": Move(
        (NUMBER, ANY),
        lambda a, b, _: BELOW_TOP(a=a, b=b),
        arithmetic(lambda a, b: b - a.max(1, keepdims=True)),
        True,
    ),
    "counting nest": Move((ANY, ANY), lambda a, b, _: COUNT(a=a, b=b), unchanged(count)),
    "product nest": Move((ANY, ANY), lambda a, b, _: PAIRS(a=a, b=b), arithmetic(pairs), True),
}


class Program:
    """`leaves` and then the results of `steps` are the `values`, each with its copies."""

    def __init__(self, seed, type_config):
        self.rng, self.real = np.random.default_rng(seed), REALS[type_config]
        side = self.choose([2, 3, 4])
        self.shape = (side, self.choose([5, 16, 37, 300]), side)
        self.leaves = [self.draw_leaf(kind) for kind in (REAL, REAL, INT, INT, BOOL)]
        self.values = [np.stack([exact(x)] * COPIES) for x in self.leaves]
        self.steps, length = [], self.rng.integers(6, 16)
        with np.errstate(all="ignore"):
            while len(self.steps) < length:
                self.try_step()
        read = {position for _, operands, _ in self.steps for position in operands}
        results = range(len(self.leaves), len(self.values))
        self.outputs = [i for i in results if i not in read or self.rng.random() < 0.2]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def draw_leaf(self, kind):
        if kind == BOOL:
            return self.rng.random(self.shape) < 0.5
        if kind == INT:
            dtype = self.choose([np.uint8, np.int8, np.uint16, np.int32, np.uint32, np.int64])
            high = min(self.choose([4, 300, 5000, 2**25, 2**55]), np.iinfo(dtype).max)
            return self.rng.integers(max(-high, np.iinfo(dtype).min), high, self.shape, dtype)
        x = self.rng.integers(-24, 25, self.shape) / 8
        for odd in self.choose([[], [], [4096], [4096, -512], [np.nan], [np.inf], [np.nan, 4096]]):
            x.flat[self.choose([0, -1, self.rng.integers(x.size)])] = odd
        return x.astype(self.choose([np.float32, np.float32, np.float64, self.real]))

    def disturbed(self, copies, dtype, everywhere, slack=1):
        """Off by a few units in `dtype`'s last place, where it cannot hold the value."""
        info = ml_dtypes.finfo(dtype)
        noise = self.rng.choice([-2, -1, 1, 2], copies.shape)
        noise[0] = 0
        step = abs(copies) * float(info.eps) + float(info.smallest_subnormal) * (copies != 0)
        moves = np.isfinite(copies) & (everywhere | (copies.astype(dtype).astype(float) != copies))
        disturbed = np.where(moves, copies + noise * step * slack, copies)
        disturbed[1] = copies[1].astype(dtype)  # Only true rounding makes different values equal.
        return disturbed

    def try_step(self):
        name, axis = self.choose(list(MOVES)), int(self.rng.integers(3))
        move, positions = MOVES[name], []
        for kinds in move.kinds:
            fitting = [i for i, v in enumerate(self.values) if v.dtype.kind in kinds]
            positions.append(self.choose(fitting[-3:] if self.rng.random() < 0.6 else fitting))
        operands = [self.values[i] for i in positions]

        def evaluate(operands):
            return np.stack([move.reference(*copy, axis) for copy in zip(*operands, strict=True)])

        result = evaluate(operands)
        if result.dtype.kind == REAL or any(x.dtype.kind == REAL for x in operands):
            # Integers that meet reals are reals, unless they are indices.
            operands = [
                x if kinds in (EXACT, BOOL) else self.rounded(real(x), move.rounds)
                for x, kinds in zip(operands, move.kinds, strict=True)
            ]
            if not all(self.is_settled(x) for x in operands):
                return
            result = evaluate(operands)
        if result.dtype.kind == REAL:
            result = self.disturbed(self.rounded(result, move.rounds), self.real, move.rounds)
        if self.is_settled(result):
            self.steps.append((name, positions, axis))
            self.values.append(result)

    def rounded(self, copies, inside):
        copies = self.disturbed(copies, self.real, everywhere=False)
        return self.disturbed(copies, np.float32, True, LONG_SUM) if inside else copies

    def is_settled(self, copies):
        """Whether it is in its type's range, and rounding changes it by little or nothing."""
        if copies.dtype.kind != REAL:
            return (copies == copies[0]).all() and abs(number(copies[0])).max() < 2**60
        finite = np.isfinite(copies)
        special = np.where(finite, 0, copies)
        sizes = abs(np.where(finite, copies, 0))
        return (
            np.array_equal(special, special[[0] * COPIES], equal_nan=True)
            and sizes.max() < min(float(ml_dtypes.finfo(self.real).max) / 4, 1e15)
            and (self.error(copies) <= 0.25 * (sizes[0] + np.median(sizes[0]))).all()
        )

    @staticmethod
    def error(copies):
        copies = np.where(np.isfinite(copies), copies, 0)
        return abs(copies - copies[0]).max(0)

    def build(self):
        variables = [nn.Variable.from_numpy_array(x) for x in self.leaves]
        for name, positions, axis in self.steps:
            variables.append(MOVES[name].build(*(variables[i] for i in positions), axis))
        return [variables[i] for i in self.outputs]

    def check(self, results):
        for position, have in zip(self.outputs, results, strict=True):
            copies, label = self.values[position], f"value {position} of {self}"
            assert exact(have).dtype == copies.dtype, label
            if copies.dtype.kind != REAL:
                assert have.tolist() == copies[0].tolist(), label
                continue
            allowed = 4 * self.error(copies) + 1e-30
            close = np.isclose(real(have), copies[0], rtol=0, atol=allowed, equal_nan=True)
            assert close.all(), f"{real(have)[~close][:3]} for {copies[0][~close][:3]} in {label}"

    def __str__(self):
        return f"{self.shape} {[str(x.dtype) for x in self.leaves]} {self.steps}"
