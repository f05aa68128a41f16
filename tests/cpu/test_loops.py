import numpy as np
import pytest
import scipy.special

import nnlayers as nn
import nnlayers.functions as F
from tests.cpu.compare import check, ran

LOOPS = {
    "rows": (F.log_softmax, (70, 333)),
    "long rows": (lambda x: F.mean(x * x, axis=1), (2, 150_001)),
    "columns": (lambda x: x - F.mean(x, axis=0, keepdims=True), (9001, 37)),
    "wide columns": (lambda x: F.max(x, axis=0), (7, 2500)),
    "transpose": (lambda x: F.transpose(x, (0, 2, 1)) * 2, (3, 71, 190)),
    "own transpose": (lambda x: F.transpose(x, (1, 0)) * x, (203, 203)),
    "reversed steps": (lambda x: F.tanh(x[::-1, 1::3]), (50, 301)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_shapes_that_no_vector_or_run_divides(name):
    check(*LOOPS[name])


def test_scans_and_rows():
    def layer(table, index):
        return F.cumsum(F.embed(index, table), axis=0)

    functions = check(layer, (5, 70), np.array([4, 0, 4, 2]))
    assert all(ran(functions, name) for name in ("KernelCallCpu", "TakeRowsCpu", "AddRowsCpu"))


def test_polynomials_are_within_a_few_ulp_and_keep_edge_values():
    sizes = np.geomspace(1e-30, 100, 20_000)
    values = np.float32([*sizes, *-sizes, 0, np.inf, -np.inf, np.nan, 3e38, 1e-42])
    references = {F.exp: np.exp, F.log: np.log, F.tanh: np.tanh, F.erf: scipy.special.erf}
    x = nn.Variable.from_numpy_array(values)
    outputs = [function(x) for function in references]
    nn.compile(outputs)()
    for y, reference in zip(outputs, references.values(), strict=True):
        with np.errstate(all="ignore"):
            expected = reference(values.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(y.d, expected, rtol=6 * 2.0**-24, atol=1e-44)


@pytest.mark.parametrize("rows", [12, 20])
def test_sums_of_a_width_that_gcc_misaligns_in_the_red_zone(rows):
    def errors(x, labels):
        return F.top_n_error(F.transpose(F.flip(x, (0, 1)), (1, 0)), labels, n=10)

    check(errors, (33, rows), np.arange(rows)[:, None])
