import numpy as np
import pytest
import scipy.special

import nnlayers as nn
import nnlayers.functions as F
from tests.cpu.compare import check, ran
from tests.support.plans import function_names, stages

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


def test_sine_and_cosine_are_accurate_for_arguments_of_any_size():
    sizes = np.concatenate([np.geomspace(1e-40, 3e38, 20_000), np.arange(5000) * (np.pi / 2)])
    values = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan])
    x = nn.Variable.from_numpy_array(values)
    outputs = [F.sin(x), F.cos(x)]
    nn.compile(outputs)()
    for y, reference in zip(outputs, (np.sin, np.cos), strict=True):
        with np.errstate(invalid="ignore"):
            expected = reference(values.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(y.d, expected, rtol=4 * 2.0**-24)
    assert np.array_equal(np.signbit(outputs[0].d[values == 0]), [False, True])


def test_large_draws_keep_the_stream_of_their_seed():
    def draws(extension):
        nn.seed(3)
        x = nn.Variable.from_numpy_array(np.ones((37, 61), np.float32), need_grad=True)
        with nn.context_scope(nn.ext_utils.get_extension_context(extension)):
            outputs = [
                F.dropout(x, 0.5),
                F.rand(shape=(1031,), seed=2**40),
                F.randn(shape=(3, 700)),
            ]
        step = nn.compile(outputs, backward=True)
        step()
        step()
        return [*(np.array(y.d) for y in outputs), np.array(x.g)], function_names(stages(step))

    (expected, _), (actual, functions) = draws("numpy"), draws("cpu")
    assert functions.count("RandomBits") == 4
    for have, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)
    assert np.array_equal(actual[1], expected[1])
