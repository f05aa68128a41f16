"""Every row of the table: against its reference and finite differences, and on each backend."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.cases import CASES
from tests.support.case import assert_close


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case):
    outputs = case(*case.variables())
    nn.forward_all(outputs)
    floats = [a if a is None or a.dtype.kind != "f" else a.astype(float) for a in case.arrays()]
    expected = case.reference(*floats)
    expected = expected if isinstance(expected, (tuple, list)) else [expected]
    for output, values in zip(outputs, expected, strict=True):
        assert_close(output.d, values, case.tolerance)


@pytest.mark.parametrize("case", [case for case in CASES if case.order], ids=str)
def test_gradients(case):
    report = nn.check_gradients(case, case.arrays(), case.order, wrt=case.wrt, max_elements=6)
    assert report.checked > len(report.kinks)


def compiled_results(case):
    """The outputs and the inputs' gradients, from one compiled step."""
    nn.seed(0)
    inputs = case.variables()
    outputs = case(*inputs)
    rng = np.random.default_rng(0)
    terms = [F.sum(y * rng.uniform(-1, 1, y.shape).astype(np.float32)) for y in outputs]
    nn.compile([sum(terms[1:], terms[0]), *outputs], backward=True)()
    return [y.d for y in outputs] + [x.g for x in inputs if x is not None and x.need_grad]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backend_matches_reference(case, backend):
    actual = compiled_results(case)
    with nn.context_scope(get_extension_context("numpy")):
        expected = compiled_results(case)
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, 5 * case.tolerance)
