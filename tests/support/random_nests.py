"""Random formulas and nests as text, and what plain Python makes of the same text."""

import functools
import itertools
import math
import operator
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest

import nnlayers as nn

PYTHON = {
    "sin": math.sin,
    "cos": math.cos,
    "tanh": math.tanh,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "atan": math.atan,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "where": lambda condition, a, b: a if condition else b,
    "negated": operator.not_,
    "abs": abs,
    "max": max,
    "min": min,
}
_FORMS = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} * {})",
    "({} / (1.5 + {} ** 2))",
    "sin({})",
    "cos({})",
    "tanh({})",
    "atan({})",
    "sigmoid({})",
    "exp(-abs({}))",
    "log(2 + sin({}))",
    "sqrt(1 + {} ** 2)",
    "(2 + cos({})) ** tanh({})",
    "max({}, 0.3 + {})",
    "min({}, 0.1 - {})",
    "where({} > 0.17, {}, {})",
    "where(({} < 0.41) & ~({} >= 0.93), {}, 0.5)",
]


def as_python(text):
    """To Python, `~` on a truth value flips an integer's bits."""
    return text.replace("~(", "negated(")


def for_seeds(quick, slow):
    """Runs a test for each seed below `quick`, and with --slow, in one more test, up to `slow`."""

    def decorate(test):
        @functools.wraps(test)
        def run(seed, **fixtures):
            for one in seed if isinstance(seed, range) else [seed]:
                print("seed", one)
                test(one, **fixtures)

        rest = pytest.param(range(quick, slow), marks=pytest.mark.slow, id="more")
        return pytest.mark.parametrize("seed", [*range(quick), rest])(run)

    return decorate


def random_formula(rng, leaves, depth):
    if depth == 0:
        return rng.choice(leaves)
    form = rng.choice(_FORMS)
    parts = (random_formula(rng, leaves, rng.randrange(depth)) for _ in range(form.count("{}")))
    return "(" + form.format(*parts) + ")"


class Padded:
    def __init__(self, array, padding):
        self.array, self.padding = array, padding

    def __getitem__(self, at):
        inside = all(0 <= i < n for i, n in zip(at, self.array.shape, strict=True))
        return self.array[at].item() if inside else self.padding


@dataclass
class RandomNest:
    target: str
    value: str
    reduce: str
    bounds: dict
    padding: float
    shapes: dict

    def layer(self):
        text = f"y[{self.target}] = {self.value}"
        return nn.loop_nest(text, reduce=self.reduce, bounds=self.bounds, padding=self.padding)

    def arrays(self):
        rng = np.random.default_rng(len(self.value))
        return {name: rng.uniform(-1, 1, shape) for name, shape in self.shapes.items()}

    def by_loops(self):
        arrays = {name: Padded(x, self.padding) for name, x in self.arrays().items()}
        code = compile(f"({self.target}), {as_python(self.value)}", "nest", "eval")
        terms = {}
        for point in itertools.product(*self.bounds.values()):
            at, term = eval(code, PYTHON | arrays | dict(zip(self.bounds, point, strict=True)))
            terms.setdefault(at, []).append(term)
        fold, identity = {"sum": (sum, 0), "max": (max, -np.inf), "min": (min, np.inf)}[self.reduce]
        y = np.full([max(axis) + 1 for axis in zip(*terms, strict=True)], float(identity))
        for at, values in terms.items():
            y[at] = fold(values)
        return y


def random_nest(seed, extents=(1, 2, 3, 4, 5)):
    rng = random.Random(seed)
    starts = {name: rng.choice([0, 0, 0, -1, 2]) for name in "ijkl"[: rng.randint(1, 4)]}
    bounds = {name: range(start, start + rng.choice(extents)) for name, start in starts.items()}
    reduce = rng.choice(["sum", "sum", "sum", "max", "min"])
    padding = rng.choice([None, None, 0.0, 0.25])

    def subscript(names, factors, margin=0):
        """Its text, and how many positions it spans from 0."""
        terms = {name: rng.choice(factors) for name in names}
        ends = [(c * bounds[name][0], c * bounds[name][-1]) for name, c in terms.items()]
        low, high = sum(map(min, ends)), sum(map(max, ends))
        text = " + ".join([*(f"{c} * {name}" for name, c in terms.items()), str(-low - margin)])
        return text, high - low + 1

    def some_indices():
        return rng.sample(list(bounds), min(rng.choice([1, 1, 1, 2, 2, 3, 0]), len(bounds)))

    reads, shapes = [], {}
    ranks = {name: rng.randint(1, 3) for name in "ab"}
    for name in rng.choices("ab", k=rng.randint(1, 3)):
        margin = 0 if padding is None else rng.randint(0, 1)
        axes = [
            subscript(some_indices(), [1, 1, 1, 2, 3, -1, -2], margin) for _ in range(ranks[name])
        ]
        reads.append(f"{name}[{', '.join(text for text, _ in axes)},]")
        sizes = [max(n - 2 * margin, 1) for _, n in axes]
        shapes[name] = tuple(map(max, sizes, shapes.get(name, sizes)))
    # A cell that no term reaches would be infinite after a maximum or minimum.
    if reduce == "sum" and rng.random() < 0.5:
        target = [subscript(some_indices(), [1, 1, 2, 3, -1])[0] for _ in range(rng.randint(1, 2))]
    else:
        kept = rng.sample(list(bounds), rng.randint(0, len(bounds)))
        target = [subscript([name], [1, 1, -1])[0] for name in kept]
    value = " * ".join(reads)
    if rng.random() < 0.7:
        value += " + " + random_formula(
            rng, [*reads, *reads, f"(0.13 * {rng.choice([*bounds])})"], 2
        )
    left = "".join(f"{text}," for text in target) or "()"
    used = {name: bounds[name] for name in re.findall(r"\b[ijkl]\b", f"{left} {value}")}
    return RandomNest(left, value, reduce, used, padding, shapes)
