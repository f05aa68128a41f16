"""Every row of the table under `vmap`, against a loop over the samples."""

import itertools
from unittest import mock

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.functions.indexing.dynamic_shapes import FindIndices
from nnlayers.graph.elementwise import Arange
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.transforms import batching
from nnlayers.transforms.batching_rules import RULES
from tests.cases import FAMILIES
from tests.support.case import Ints, assert_close

SAMPLES = 3
CHEAP = ("products", "rows", "shaping")
SHAPED_BY_DATA = (F.bool_gather, F.nonzero, F.unique, F.onnx_non_max_suppression)


def stacked_inputs(case):
    """Each input for several samples. One that the row spells out is the same for all."""
    rng = np.random.default_rng(0)

    def draw(item, array):
        if isinstance(item, Ints):
            return rng.integers(item.low, item.high, (SAMPLES, *item.shape))
        if isinstance(item, tuple):
            return rng.uniform(*case.domain, (SAMPLES, *item)).astype(np.float32)
        return None if array is None else np.stack([array] * SAMPLES)

    return list(map(draw, case.inputs, case.arrays()))


def values_and_gradients(case, mapped, transform):
    def leaf(x, array, is_mapped):
        values = array if is_mapped else array[0]
        return nn.Variable.from_numpy_array(values, need_grad=x.need_grad)

    nn.seed(0)
    rows = zip(case.variables(), stacked_inputs(case), mapped, strict=True)
    inputs = [None if row[0] is None else leaf(*row) for row in rows]
    outputs = transform(case, [0 if flag else None for flag in mapped])(*inputs)
    rng = np.random.default_rng(0)
    terms = [F.sum(y * rng.uniform(-1, 1, y.shape).astype(np.float32)) for y in outputs]
    nn.compile([F.add_n(*terms), *outputs], backward=True)()
    return [y.d for y in outputs] + [x.g for x in inputs if x is not None and x.need_grad]


def loop(fn, in_axes):
    def looped(*inputs):
        pairs = list(zip(inputs, in_axes, strict=True))
        rows = [fn(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(SAMPLES)]
        return [F.stack(*column) for column in zip(*rows, strict=True)]

    return looped


def choices(case):
    """Which inputs are mapped: all, and each alone."""
    present = [item is not None for item in case.inputs]
    alone = ([i == j for j in range(len(present))] for i, given in enumerate(present) if given)
    return list(dict.fromkeys(map(tuple, [present, *alone]))) if any(present) else []


def by_rules(case, mapped):
    with mock.patch.object(batching, "_loop", wraps=batching._loop) as looped:
        results = values_and_gradients(case, mapped, nn.vmap)
    assert {call.args[0].name for call in looped.call_args_list} <= {"AllReduce"}
    return results


def by_a_loop(case, mapped, has_state):
    if not has_state:
        return values_and_gradients(case, mapped, loop)
    # A plain loop would draw other numbers and write again. Without rules, vmap loops by itself.
    with mock.patch.dict(RULES, clear=True):
        return values_and_gradients(case, mapped, nn.vmap)


def rows():
    for family, cases in FAMILIES.items():
        for case in cases:
            yield pytest.param(case, marks=[pytest.mark.slow] * (family not in CHEAP), id=str(case))


@pytest.mark.parametrize("case", list(rows()))
@pytest.mark.parametrize(
    "context", ["numpy", pytest.param("cpu", marks=pytest.mark.slow), "cuda"], indirect=True
)
def test_row(case, context):
    has_state = any(node._writes for node in ordered_nodes(case(*case.variables())))
    shaped_by_data = case.op in SHAPED_BY_DATA or "pack" in str(case)
    for mapped in choices(case):
        try:
            actual = by_rules(case, mapped)
        except (ValueError, RuntimeError) as error:
            assert (has_state and "writes state" in str(error)) or (
                shaped_by_data and "sees shapes but no values" in str(error)
            ), error
            continue
        with nn.context_scope(get_extension_context("numpy")):
            expected = by_a_loop(case, mapped, has_state)
        for have, want in zip(actual, expected, strict=True):
            assert_close(have, want, 5 * case.tolerance, str(mapped))


def subclasses(cls):
    return itertools.chain(*([each, *subclasses(each)] for each in cls.__subclasses__()))


def test_every_primitive_has_a_rule():
    homes = ("nnlayers.graph.", "nnlayers.functions.", "nnlayers.notation.")
    ours = {c for c in subclasses(nn.Function) if c.__module__.startswith(homes)}
    concrete = {c for c in ours if not ours.intersection(c.__subclasses__())}
    primitives = {c for c in concrete if c.expand is nn.Function.expand}
    never_mapped = {Arange, *subclasses(FindIndices)}
    assert len(primitives) > 20 and primitives - never_mapped - RULES.keys() == set()
