"""Every row of the table: against its reference and finite differences, and on each backend."""

import inspect

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.traversal import ordered_nodes
from tests.cases import CASES, FAMILIES
from tests.support.case import assert_close
from tests.support.emulator import CollectingGpu, standing_in

PUBLIC = [f for name, f in vars(F).items() if callable(f) and not name.startswith("_")]
SHAPED_BY_DATA = (F.bool_gather, F.nonzero, F.unique, F.onnx_non_max_suppression)
SLOW_TO_COMPILE = ("multihead", "random", "recurrent")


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
    report = nn.check_gradients(case, case.arrays(), case.order, wrt=case.wrt, max_elements=4)
    assert report.checked > len(report.kinks)


def test_every_function_has_a_row():
    nodes = (node for case in CASES for node in ordered_nodes(case(*case.variables())))
    reached = {OPERATIONS.get(node.function.name) for node in nodes} | {case.op for case in CASES}
    assert [f.__name__ for f in PUBLIC if f in OPERATIONS.values() and f not in reached] == []


def test_every_function_is_documented():
    assert [f.__name__ for f in PUBLIC if not inspect.getdoc(f)] == []


def turned(x):
    """The same values, from memory that holds the axes, and each axis, in reverse order."""
    axes = range(x.ndim)[::-1]
    stored = nn.Variable.from_numpy_array(np.flip(x.d.T), need_grad=x.need_grad)
    return stored, F.transpose(F.flip(stored, axes), axes)


def compiled_results(cases, strided=False):
    """For each case, the outputs and the inputs' gradients, all from one compiled step."""
    nn.seed(0)
    rng, terms, graphs = np.random.default_rng(0), [], []
    for case in cases:
        inputs = case.variables()
        leaves = [x for x in inputs if x is not None and x.need_grad]
        if strided:
            views = {x: turned(x) for x in leaves}
            inputs = [views[x][1] if x in views else x for x in inputs]
            leaves = [stored for stored, _ in views.values()]
        outputs = case(*inputs)
        terms += [F.sum(y * rng.uniform(-1, 1, y.shape).astype(np.float32)) for y in outputs]
        graphs.append((outputs, leaves))
    nn.compile([F.add_n(*terms), *(y for ys, _ in graphs for y in ys)], backward=True)()
    return [
        [y.d for y in outputs] + [np.flip(x.g).T if strided else x.g for x in leaves]
        for outputs, leaves in graphs
    ]


def assert_match_reference(cases, **options):
    actual = compiled_results(cases, **options)
    with nn.context_scope(get_extension_context("numpy")):
        expected = compiled_results(cases)
    for case, haves, wants in zip(cases, actual, expected, strict=True):
        for have, want in zip(haves, wants, strict=True):
            assert_close(have, want, 5 * case.tolerance, str(case))


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f in SLOW_TO_COMPILE)) for f in FAMILIES]
)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_family_on_backend(family, backend):
    """One step builds a whole family's kernels in a few runs of the compiler."""
    assert_match_reference(FAMILIES[family])


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "backend", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"], indirect=True
)
def test_row_on_backend(case, backend):
    assert_match_reference([case])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "context", ["numpy", pytest.param("cpu", marks=pytest.mark.slow), "cuda"], indirect=True
)
def test_strided_inputs(family, context):
    assert_match_reference(FAMILIES[family], strided=True)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"sync_batch_norm"}))  # It opens NCCL.
@pytest.mark.parametrize(
    "type_config",
    ["float", *(pytest.param(t, marks=pytest.mark.slow) for t in ("half", "bfloat16", "double"))],
)
def test_only_data_dependent_shapes_leave_the_gpu(family, type_config):
    """With `fallback=False`, planning refuses any call that has no kernel."""
    with standing_in(CollectingGpu()) as gpu:
        nn.set_default_context(
            get_extension_context("cuda", type_config=type_config, fallback=False)
        )
        compiled_results([case for case in FAMILIES[family] if case.op not in SHAPED_BY_DATA])
    assert gpu.sources
