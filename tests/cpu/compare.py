"""Compares a compiled step on the `cpu` extension with the reference in float64."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close


def results(build, arrays, context):
    """The output and the float inputs' gradients, and the step that computed them."""
    with nn.context_scope(context):
        inputs = [nn.Variable.from_numpy_array(a, need_grad=a.dtype.kind == "f") for a in arrays]
        y = build(*inputs)
        weights = np.random.default_rng(1).uniform(-1, 1, y.shape).astype(np.float32)
        step = nn.compile([F.sum(y * weights), y], backward=True)
        step()
    return [y.d, *(x.g for x in inputs if x.need_grad)], step


def draw(*inputs):
    """Each shape as random floats, and each array as it is."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=x).astype(np.float32) if isinstance(x, tuple) else x for x in inputs]


def check(build, *inputs, tolerance=1e-5, **options):
    """Returns the Functions that ran."""
    arrays = draw(*inputs)
    actual, step = results(build, arrays, get_extension_context("cpu", fallback=False, **options))
    expected, _ = results(build, arrays, get_extension_context("numpy", type_config="double"))
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, tolerance)
    ((_, runner),) = step._jobs.values()
    return [stage.function for stage in runner.binding.plan.stages]


def ran(functions, name):
    return any(type(function).__name__ == name for function in functions)
