"""Damaged text either works or raises FormulaError: nothing else, and it never hangs."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np

import nnlayers as nn
from nnlayers.transforms.samples import guess_sample
from tests.support.caps import capped
from tests.support.random_nests import for_seeds, random_formula, random_nest

SPEC = (Path(__file__).parents[1] / "notation/layers.yaml").read_text(encoding="utf-8")
TRIES = 60
PIECES = [
    *"()[]{},:;.=+-*/%&|~^<>!@#$'\"\\\n\t \0é²",
    *("**", "//", "==", "+=", "max=", "min=", ">>=", "...", "&a", "*a", "<<", "!!int", "- ", ": "),
    *("0", "1", "-1", "2", "0.5", "1e999", "99999999999999999999", "1j", "True", "None", "'s'"),
    *("a", "b", "i", "j", "y", "a[i]", "a.shape[0]", "a.shape[-9]", "y[i]", "inf", "nan", "pi"),
    *("if", "else", "lambda", "not", "F.", "where", "max", "pow", "elu", "sum", "clip_by_value"),
]


def damaged(rng, text):
    tokens = re.findall(r"\w+|\W", text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(tokens) + 1)
        inserted = rng.choice([[], [rng.choice(PIECES)], rng.sample(tokens, min(len(tokens), 1))])
        tokens[at : at + rng.choice([0, 1, 1, 3])] = inserted
    return "".join(tokens)


def exercise(layer):
    """Print it, and run it forward and backward where it is small."""
    str(layer)
    shapes = guess_sample(layer).inputs
    if any(max(shape, default=0) > 100 for shape in shapes):
        return
    inputs = [nn.Variable.from_numpy_array(np.ones(shape), need_grad=True) for shape in shapes]
    returned = layer(*inputs)
    y = returned[0] if isinstance(returned, tuple) else returned
    if y.size < 10_000:
        y.forward()
        y.backward()


def survivors(seed, text, load):
    rng, count = random.Random(seed), 0
    for _ in range(TRIES):
        changed = damaged(rng, text)
        print(repr(changed))
        with capped(mebibytes=64), contextlib.suppress(nn.FormulaError):
            for layer in load(changed):
                exercise(layer)
            count += 1
    return count


def from_file(path, text):
    path.write_bytes(text.encode())
    return vars(nn.load_functions(path)).values()


@for_seeds(4, slow=300)
def test_formulas(seed, tmp_path):
    def load(text):
        block = text.replace("\n", "\n  ")
        return from_file(tmp_path / "f.yaml", f"name: f\ninputs: a, b\nformula: |\n  {block}")

    text = f"t = elu(a, alpha=2)\n{random_formula(random.Random(seed), ['a', 'b', 't', '2'], 3)}"
    assert survivors(seed, text, load) < TRIES


@for_seeds(4, slow=300)
def test_nests(seed):
    nest = random_nest(seed)
    options = {"reduce": nest.reduce, "padding": nest.padding, "bounds": nest.bounds}
    text = f"y[{nest.target}] = {nest.value}"
    if seed % 2:
        options, text = {}, "t[i] max= a[i + j] * b[j]\ny[i] = t[i] / a[a.shape[0] - 1 - i]"
    assert survivors(seed, text, lambda changed: [nn.loop_nest(changed, **options)]) < TRIES


@for_seeds(3, slow=120)
def test_specs(seed, tmp_path):
    entries = SPEC.split("\n\n")
    text = entries[seed % len(entries)].replace("smooth_log(", "softplus(")
    assert survivors(seed, text, lambda changed: from_file(tmp_path / "f.yaml", changed)) < TRIES
