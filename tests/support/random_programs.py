"""Random nests with recurrences or loaded subscripts, and what plain Python loops make of them."""

import itertools
import random
import re
from dataclasses import dataclass, field

import numpy as np

import nnlayers as nn
from tests.support.random_nests import PYTHON, Padded, as_python, random_formula

FOLDS = {
    "+=": (lambda a, b: a + b, 0.0),
    "max=": (max, -np.inf),
    "min=": (min, np.inf),
    "logsumexp=": (np.logaddexp, -np.inf),
}


@dataclass
class RandomProgram:
    #: The values of each index, from the outermost loop in, in the order in which they run.
    loops: dict
    padding: float | None
    #: Each statement's array, subscripts, operator and value.
    statements: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)

    @property
    def text(self):
        return "\n".join(f"{y}[{at}] {op} {value}" for y, at, op, value in self.statements)

    def _loops_in(self, text):
        return {i: values for i, values in self.loops.items() if re.search(rf"\b{i}\b", text)}

    def read(self, rng, subscripts, sizes=None, below=None):
        """An element of a new input, which holds reals, or integers that are `below` a bound."""
        name = f"x{len(self.inputs)}"
        shape = sizes or [len(self.loops[i]) for i in subscripts]
        values = np.random.default_rng(rng.getrandbits(32))
        self.inputs[name] = (
            values.integers(*below, shape) if below else values.uniform(-0.9, 0.9, shape)
        )
        return f"{name}[{subscripted(subscripts)}]"

    def layer(self):
        """A function of the real inputs, and those."""
        bounds = {i: len(values) for i, values in self._loops_in(self.text).items()}
        nest = nn.loop_nest(self.text, bounds=bounds, padding=self.padding, shapes=self.shapes)
        used = {k: x for k, x in self.inputs.items() if f"{k}[" in self.text}
        reals = {k: x for k, x in used.items() if x.dtype.kind == "f"}
        return lambda *xs: nest(**used | dict(zip(reals, xs, strict=True))), list(reals.values())

    def by_loops(self):
        arrays = {name: Padded(x, self.padding) for name, x in self.inputs.items()}
        for name, at, op, value in self.statements:
            fold, identity = FOLDS[op]
            y = arrays.setdefault(name, Padded(np.full(self.shapes[name], identity), self.padding))
            code = compile(f"({at}), {as_python(value)}", "nest", "eval")
            loops = self._loops_in(f"{at} {value}")
            for point in itertools.product(*loops.values()):
                place, term = eval(code, PYTHON | arrays | dict(zip(loops, point, strict=True)))
                y.array[place] = fold(y.array[place], term)
        return y.array


def subscripted(subscripts):
    return "".join(f"{at}, " for at in subscripts).strip() or "()"


def some(rng, items, least=0):
    return rng.sample(list(items), rng.randint(least, len(items)))


def random_recurrence(seed, lengths=(1, 2, 5, 7), extents=(1, 2, 3), lines=False):
    """With `lines`, an element reads only the one before it, and later sums are likelier."""
    rng = random.Random(seed)
    others, sign = list("ij"[: rng.randint(0, 2)]), rng.choice("--+")
    loops = {"t": range(rng.choice(lengths))[:: 1 if sign == "-" else -1], "p": range(2)}
    loops |= {i: range(rng.choice(extents)) for i in "ijk"}
    program = RandomProgram(loops, rng.choice([0.0, 0.0, 0.25]))
    axes = rng.sample(["t", *others], len(others) + 1)
    program.shapes["h"] = [len(loops[i]) for i in axes]
    linear, op = rng.random() < 0.4, rng.choice(["+=", "+=", "+=", *FOLDS])

    def moved(i):
        if i == "t":
            lag = 1 if linear or lines else rng.choice([1, 1, 2, 5, f"1 {sign} 2 * p"])
            return f"t {sign} {lag}"
        if linear or lines or rng.random() < 0.6:
            return i
        loaded = program.read(rng, [i], below=(-1, len(loops[i]) + 1))
        return rng.choice([f"{i} - 1", f"{len(loops[i]) - 1} - {i}", f"2 * {i}", "k", "0", loaded])

    def other():
        if lines:
            at = some(rng, axes)
            shifted = [i + rng.choice(["", "", "", " - 1", " + 2", " - 5"]) for i in at]
            return program.read(rng, shifted, [len(loops[i]) for i in at])
        return program.read(rng, some(rng, [*axes, *["k"] * (rng.random() < 0.2)]))

    own = [f"h[{subscripted(map(moved, axes))}]" for _ in range(rng.randint(1, 2))]
    if linear:
        forms = ["{} * {} + {}", "{2} - {1} / (2 + {0})", "where({} > -0.5, {}, {})", "{0} * -{1}"]
        value = rng.choice(forms).format(other(), own[0], other()) + f" + {other()}"
    else:
        formula = random_formula(rng, [*own, *own, other(), other()], 2)
        value = f"0.4 * tanh({own[0]} * {other()} + {formula}) + {program.read(rng, axes)}"
    if re.search(r"\b[kp]\b", value):  # A long sum would make the steps chaotic.
        value = f"({value}) / {2 * len(loops['k'])}"
    if rng.random() < 0.3:
        program.statements.append(("h", subscripted(axes), op, program.read(rng, axes)))
    program.statements.append(("h", subscripted(axes), op, value))
    if rng.random() < (0.8 if lines else 0.5):
        kept = rng.sample(axes, rng.randrange(len(axes)))
        term = rng.choice(["{} * {}", "sin({} + {})", "{} + {}"])
        weight = program.read(rng, some(rng, axes if lines else [*axes, "p"]))
        at = subscripted(f"t {sign} 1" if i == "t" and rng.random() < 0.3 else i for i in axes)
        program.shapes["y"] = [len(loops[i]) for i in kept]
        program.statements.append(("y", subscripted(kept), "+=", term.format(f"h[{at}]", weight)))
    return program


def random_gather(seed, extents=(1, 2, 3, 4)):
    rng = random.Random(seed)
    loops = {i: range(rng.choice(extents)) for i in "ijk"[: rng.randint(1, 3)]}
    program = RandomProgram(loops, rng.choice([None, None, 0.25]))

    def subscript(margin, kinds):
        """Its text, and the size of its axis."""
        i, size, kind = rng.choice(list(loops)), rng.randint(1, 4), rng.choice(kinds)
        if kind in ("plain", "affine"):
            return (i, len(loops[i])) if kind == "plain" else (f"2 * {i} + 1", 2 * len(loops[i]))
        at = some(rng, loops)
        if kind == "nested":
            inner = program.read(rng, at, below=(0, 3))
            return program.read(rng, [inner], [3], below=(0, size)), size
        loaded = program.read(rng, at, below=(-margin, size + margin))
        return (loaded, size) if kind == "loaded" else (f"{loaded} + {i}", size + len(loops[i]))

    def axes(margin, loads):
        every = ["plain", "plain", "plain", "affine"] + ["loaded", "nested", "moved"] * loads
        found = [subscript(margin, every) for _ in range(rng.randint(0, 2))]
        found += [subscript(margin, every[-3:])] * loads
        rng.shuffle(found)
        return [at for at, _ in found], [size for _, size in found]

    margin, scatters = int(program.padding is not None), rng.random() < 0.6
    reads = [program.read(rng, *axes(margin, loads)) for loads in (True, rng.random() < 0.3)]
    value = f"{reads[0]} * {reads[1]} + {program.read(rng, list(loops))}"
    at, program.shapes["y"] = axes(0, scatters)
    op = rng.choice(["+=", *FOLDS])
    if op != "+=":  # A cell that no term reaches would be infinite.
        every = [f"a{axis}" for axis in range(len(at))]
        loops |= {i: range(n) for i, n in zip(every, program.shapes["y"], strict=True)}
        program.statements.append(("y", subscripted(every), op, program.read(rng, every)))
    program.statements.append(("y", subscripted(at), op, value))
    return program
