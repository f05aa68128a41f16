"""A graph under the default context, against the same graph on the reference in float64."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context

TOLERANCES = {"double": 1e-11, "float": 3e-5, "tf32": 3e-3, "half": 4e-3, "bfloat16": 2e-2}


def results(build, arrays):
    """The outputs and the inputs' gradients, from the second call of a compiled step."""
    inputs = [nn.Variable.from_numpy_array(a, need_grad=a.dtype.kind == "f") for a in arrays]
    outputs = build(*inputs)
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    rng = np.random.default_rng(1)
    terms = [F.sum(y * rng.uniform(-1, 1, y.shape).astype(np.float32)) for y in outputs]
    step = nn.compile([sum(terms[1:], terms[0]), *outputs], backward=True)
    step()
    step()
    return [y.d for y in outputs] + [x.g for x in inputs if x.need_grad]


def assert_matches_reference(build, inputs, type_config="float"):
    """`inputs` are shapes, for normal values that `type_config` holds exactly, or arrays."""
    context = nn.get_current_context().replace(type_config=type_config)
    rng = np.random.default_rng(0)
    arrays = [
        np.asarray(rng.standard_normal(x)).astype(context.dtype).astype(context.wide_dtype)
        if isinstance(x, tuple)
        else x
        for x in inputs
    ]
    with nn.context_scope(context):
        actual = results(build, arrays)
    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        expected = results(build, arrays)
    for position, (have, want) in enumerate(zip(actual, expected, strict=True)):
        error = np.linalg.norm(have.astype(float) - want) / max(np.linalg.norm(want), 1e-6)
        assert error < TOLERANCES[type_config], f"result {position} is off by {error:.2g}"
