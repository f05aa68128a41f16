"""Random formulas, traced and parsed, against plain Python and finite differences."""

import random

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.notation.vocabulary import vocabulary
from tests.support.case import assert_close
from tests.support.random_nests import PYTHON, as_python, for_seeds, random_formula


def sample(seed):
    """A formula's text, and values for a and b that broadcast."""
    text = random_formula(random.Random(seed), ["a", "a", "b", "b", "k"], 4) + " + a * b"
    rng = np.random.default_rng(seed)
    return text, [rng.uniform(-1.5, 1.5, shape) for shape in [(2, 19), (19,)]]


def traced(text):
    return nn.elementwise(eval(f"lambda a, b, *, k=0.7: {text}", vocabulary()))


def by_python(text):
    return np.vectorize(
        eval(f"lambda a, b, k=0.7: {as_python(text)}", dict(PYTHON)), otypes=[float]
    )


@for_seeds(60, slow=1000)
def test_values_match_python(seed, tmp_path):
    text, arrays = sample(seed)
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"name: f\ninputs: a, b\narguments: {{k: 0.7}}\nformula: {text}")
    for layer in (traced(text), nn.load_functions(spec).f):
        with nn.context_scope(nn.get_current_context().replace(type_config="double")):
            y = layer(*map(nn.NdArray.from_numpy_array, arrays), k=-0.4)
        assert_close(y.data, by_python(text)(*arrays, -0.4), 1e-12)


@for_seeds(12, slow=400)
def test_gradients_match_finite_differences(seed):
    text, arrays = sample(seed)
    assert nn.check_gradients(traced(text), arrays, order=2 + seed % 2, max_elements=6).checked


@for_seeds(3, slow=60)
def test_generated_code_matches_python(seed, backend):
    text, (a, b) = sample(seed)
    x = nn.Variable.from_numpy_array(a, need_grad=True)
    with nn.context_scope(backend.replace(type_config="double")):
        y = traced(text)(x, nn.Variable.from_numpy_array(b))
        nn.compile([F.sum(y), y], backward=True)()
    plain = by_python(text)
    assert_close(y.d, plain(a, b), 1e-12)
    assert_close(x.g, (plain(a + 1e-7, b) - plain(a - 1e-7, b)) / 2e-7, 1e-6)
