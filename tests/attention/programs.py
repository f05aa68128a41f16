"""Random attention programs, each as plain loops, as a nest and as calls of `F`."""

import itertools
import math
import random
import re

import numpy as np

import nnlayers as nn
import nnlayers.functions as F

#: `X` is the value so far. Every query keeps the key at its own position, or the first one.
SCORES = [
    "X * 0.5",
    "2 * tanh(X / 2)",
    "X + bias[h, t, s]",
    "X + shift[b, s]",
    "X - slope[h] * abs(t - s)",
    "X * gain[b, t]",
    "X + 0.1 * (place[t] - s)",
]
CONDITIONS = [
    "s <= t",
    "abs(t - s) < 5",
    "(t - s) % 3 == 0",
    "(s // 4 == t // 4) | (s < 2)",
    "document[b, t] == document[b, s]",
    "allowed[b, t, s]",
    "(s <= t + 2 * h) & (t - s < 9)",
]
WEIGHTS = ["X * gate[h, s]", "X * allowed[b, t, s]", "where(s < t, 2 * X, 0)", "X * X", "X + 0.1"]
NORMALIZERS = ["softmax", "written", "late", "sum", "late sum", "none"]
ELEMENT = re.compile(r"(\w+)\[([^]]*)\]")
PYTHON = {"where": lambda c, a, b: a if c else b, "tanh": math.tanh, "exp": math.exp}
FUNCTIONS = {"where": F.where, "tanh": F.tanh, "exp": F.exp}


class Program:
    """Heads `h` have keys of their own, and the members `g` of a group share them."""

    def __init__(self, seed, length=None):
        rng = random.Random(seed)
        steps = length or rng.choice([9, 17, 21])
        self.sizes = {"b": rng.choice([1, 2]), "h": 2, "g": rng.choice([1, 2])}
        self.sizes |= {"t": steps, "s": steps, "d": rng.choice([2, 3]), "e": rng.choice([2, 5])}
        self.normalizer = NORMALIZERS[seed % len(NORMALIZERS)]
        is_softmax = self.normalizer in ("softmax", "written", "late")
        self.scores = rng.sample(SCORES, rng.randint(0, 2)) + ([] if is_softmax else ["exp(X / 4)"])
        for condition in rng.sample(CONDITIONS, rng.randint(0, 2)):
            hidden = rng.choice(["-inf", "-1e30"]) if is_softmax else "0"
            self.scores.append(f"where({condition}, X, {hidden})")
        self.weights = rng.sample(
            WEIGHTS[: 2 if "late" in self.normalizer else 5], rng.randint(0, 1)
        )
        letters = {"q": "bhgtd", "k": "bhsd", "v": "bhse", "x": "bhgts", "y": "bhgte"}
        self.axes = {name: "".join(rng.sample(own, len(own))) for name, own in letters.items()}
        self.swaps = [rng.choice([1, -1]) for _ in range(2)]
        #: Whether the nest's products take in the factors beside them.
        self.is_compact = rng.random() < 0.5
        self.arrays = self._draw(np.random.default_rng(seed))

    def __repr__(self):
        return self.text()

    def _draw(self, rng):
        axes = {name: self.axes[name] for name in "qkv"}
        for name, subscripts in ELEMENT.findall(" ".join(self.scores + self.weights)):
            axes[name] = subscripts.split(", ")
        arrays = {name: rng.normal(size=[self.sizes[a] for a in own]) for name, own in axes.items()}
        if "document" in arrays:
            arrays["document"] = np.cumsum(arrays["document"] > 1, -1)
        if "place" in arrays:
            arrays["place"] = np.int32(arrays["place"] * 3)
        if "allowed" in arrays:
            arrays["allowed"] = (arrays["allowed"] > 0) | np.eye(self.sizes["t"], dtype=bool)
        return arrays

    def by_loops(self):
        y = np.zeros([self.sizes[a] for a in self.axes["y"]])
        scores, weights = (
            [compile(x, "", "eval") for x in xs] for xs in (self.scores, self.weights)
        )
        q, k, v = (self.arrays[name] for name in "qkv")

        def at(name, **place):
            return tuple((row | place)[a] for a in self.axes[name])

        def through(formulas, value, s):
            for formula in formulas:
                value = eval(
                    formula, PYTHON | self.arrays | row, {"X": value, "s": s, "inf": np.inf}
                )
            return value

        for place in itertools.product(*(range(self.sizes[a]) for a in "bhgt")):
            row, values = dict(zip("bhgt", place, strict=True)), []
            for s in range(self.sizes["s"]):
                product = sum(
                    q[at("q", d=d)] * k[at("k", s=s, d=d)] for d in range(self.sizes["d"])
                )
                values.append(through(scores, product, s))
            if self.normalizer in ("softmax", "written", "late"):
                values = [math.exp(x - max(values)) for x in values]
            total = 1 if self.normalizer == "none" else sum(values)
            for s, value in enumerate(values):
                weight = through(weights, value / total, s)
                for e in range(self.sizes["e"]):
                    y[at("y", e=e)] += weight * v[at("v", s=s, e=e)]
        return y

    def text(self):
        q, k, v, x, y = (f"[{', '.join(self.axes[name])}]" for name in "qkvxy")
        row = "[b, t, g, h]"
        lines = [f"x0{x} += " + " * ".join([f"q{q}", f"k{k}"][:: self.swaps[0]])]

        def then(formula):
            lines.append(f"x{len(lines)}{x} = {formula.replace('X', latest)}")
            return lines[-1].partition(" =")[0]

        latest = f"x0{x}"
        for formula in self.scores:
            if self.is_compact and len(lines) == 1 and formula.startswith("X * "):
                lines[0] += formula[1:]
            else:
                latest = then(formula)
        if self.normalizer in ("softmax", "written", "late"):
            lines.append(f"top{row} max= {latest}")
            latest = then(f"exp(X - top{row})")
        if self.normalizer != "none":
            lines.append(f"total{row} += {latest}")
        if self.normalizer == "written" and self.is_compact and not self.weights:
            latest = f"({latest} / total{row})"
        elif self.normalizer in ("softmax", "written", "sum"):
            latest = then(f"X / total{row}")
        for formula in self.weights:
            latest = then(formula)
        lines.append(f"u{y} += " + " * ".join([latest, f"v{v}"][:: self.swaps[1]]))
        if "late" in self.normalizer:
            lines.append(f"y{y} = u{y} / total{row}")
        return "\n".join(lines)

    def as_nest(self, *inputs):
        return nn.loop_nest(self.text())(**dict(zip(self.arrays, inputs, strict=True)))

    def as_calls(self, *inputs):
        given, axes = dict(zip(self.arrays, inputs, strict=True)), self.axes

        def spread(x, own, onto=axes["x"]):
            ordered = F.transpose(x, [own.index(a) for a in onto if a in own])
            return F.reshape(ordered, [self.sizes[a] if a in own else 1 for a in onto])

        def product(operands, swap, result):
            arrays, letters = zip(*operands[::swap], strict=True)
            return F.einsum(*arrays, equation=f"{','.join(letters)}->{result}")

        def through(formulas, x):
            for formula in formulas:
                text = ELEMENT.sub(lambda m: f"spread({m[1]}, {m[2].split(', ')})", formula)
                x = eval(
                    text, FUNCTIONS | given | indices | {"spread": spread, "inf": np.inf, "X": x}
                )
            return x

        indices = {a: spread(F.arange(0, self.sizes[a]), a) for a in "hts"}
        x = product([(given[name], axes[name]) for name in "qk"], self.swaps[0], axes["x"])
        x, keys = through(self.scores, x), axes["x"].index("s")
        if self.normalizer == "softmax":
            x = F.softmax(x, keys)
        elif self.normalizer in ("written", "late"):
            x = F.exp(x - F.max(x, keys, keepdims=True))
        exponentials, total = x, F.sum(x, keys, keepdims=True)
        x = through(self.weights, x / total if self.normalizer in ("written", "sum") else x)
        y = product([(x, axes["x"]), (given["v"], axes["v"])], self.swaps[1], axes["y"])
        if "late" in self.normalizer:
            y = y / spread(F.sum(exponentials, keys), axes["x"].replace("s", ""), axes["y"])
        return y
