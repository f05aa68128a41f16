"""Subscripts that are elements of other arrays."""

import inspect

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.notation.test_recurrences import computed

SPREAD = nn.loop_nest(
    "y[to[e], f] += x[source[e], f] * w[e]", shapes={"y": ("x.shape[0]", "x.shape[1]")}
)
X = np.float32([[1, 2], [3, 4], [5, 6]])


def test_inputs_come_in_the_order_of_the_text():
    assert list(inspect.signature(SPREAD).parameters) == ["to", "x", "source", "w"]


@pytest.mark.parametrize(
    ("to", "source", "message"),
    [
        ([0, 3], [0, 1], r"y\[to\[e\], f\]: axis 0's subscript 3 is out of range: expected 0 to 2"),
        ([0, 1], [-1, 1], r"x\[source\[e\], f\]: axis 0's subscript -1 is out of range"),
    ],
)
def test_a_subscript_out_of_range_is_an_error(to, source, message, context):
    with pytest.raises(ValueError, match=message):
        computed(SPREAD(np.array(to), X, np.array(source), np.ones(2)))


def test_lists_of_edges_must_be_equally_long():
    with pytest.raises(nn.FormulaError, match=r"to.shape\[0\], which is 2, and source.shape\[0\]"):
        SPREAD(np.zeros(2, int), X, np.zeros(3, int), np.ones(2))


def test_a_graph_may_have_no_edges(context):
    none = np.zeros(0, int)
    assert computed(SPREAD(none, X, none, np.zeros(0))).tolist() == [[0, 0]] * 3


def test_a_computed_position_is_never_narrowed(context):
    text = "half[i] = p[i] / 2\nat[i] = half[i] * 2 + 1\ny[i] = x[at[i]]"
    with nn.context_scope(context.replace(type_config="bfloat16")):
        p = nn.Variable.from_numpy_array(np.float32([1000, 298])) + 2
        y = nn.loop_nest(text)(p, np.arange(2000))
    assert computed(y).tolist() == [1003, 301]


@pytest.mark.parametrize(("op", "sign"), [("max", 1), ("min", -1)])
def test_an_extreme_takes_nan_and_gives_its_gradient_to_the_first(op, sign, context):
    layer = nn.loop_nest(f"y[to[e]] {op}= x[e]", shapes={"y": 4})
    values = sign * np.float32([2, 5, 5, -0.0, 0, 1, np.nan])
    x = nn.Variable.from_numpy_array(values, need_grad=True)
    y = layer(np.array([0, 0, 0, 1, 1, 3, 3]), x)
    nn.compile([F.sum(y), y], backward=True)()
    np.testing.assert_array_equal(sign * y.d, [5, 0, -np.inf, np.nan])
    assert x.g.tolist() == [0, 1, 0, 1, 0, 0, 1]
    assert computed(layer(np.array([0, 0]), np.array([2**60, 2**60 + sign])))[0] == 2**60 + sign


def test_the_builder_and_yaml_state_shapes(tmp_path):
    nest = nn.NestBuilder()
    (ids, count), i = nest.domains("ids", "count"), nest.variable("i")
    nest.shape(count, ids.shape[0] + 1)
    nest.push(count[ids[i]], 1)
    path = tmp_path / "layers.yaml"
    path.write_text(
        "- name: count\n  nest: c[ids[i]] += 1\n  shapes:\n    c: ['ids.shape[0] + 1']\n"
    )
    for layer in (nest.returns(count), nn.load_functions(path).count):
        assert computed(layer(np.array([2, 0, 2]))).tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r'shape of y does not follow from y\[to\[e\]\].*shapes={"y": '),
        ({"y": (2, 3)}, r"shapes gives y 2 sizes, but y\[to\[e\]\] has 1"),
        ({"x": 2}, "shapes names 'x', but can name only y"),
        ({"y": 2.5}, "shape of y must be made of integers"),
        ({"y": "z.shape[0]"}, r"z.shape\[0\] is no axis"),
        ({"y": "x.shape[0] - 3"}, "negative size"),
        ([3], "shapes must be a dict"),
    ],
)
def test_bad_shapes_are_explained(shapes, message):
    with pytest.raises(nn.FormulaError, match=message):
        nn.loop_nest("y[to[e]] += x[e]", shapes=shapes)(np.zeros(2, int), np.ones(2))


def test_a_gather_gives_float32_as_it_is_stored(context):
    centred = nn.loop_nest(
        "s[k[n]] += v[n]\nc[k[n]] += 1\ny[n] = v[n] - s[k[n]] / c[k[n]]", shapes={"s": 1, "c": 1}
    )
    twice = nn.loop_nest("j[n] = k[g[n]]\ny[n] = x[j[n]]")
    with nn.context_scope(context.replace(type_config="half")):
        assert not computed(centred(np.zeros(3, int), np.full(3, 30000, np.float32))).any()
        rows = twice(np.float32([2049, 301]), np.arange(2), np.arange(3000))
        assert computed(rows).tolist() == [2049, 301]


def test_integers_stay_integers():
    longest = nn.loop_nest("h[t, j] max= h[t - 1, p[j]] + n[t, j]", padding={"h": 0})
    assert computed(longest(np.zeros(1, int), np.array([[2**24], [1]])))[1, 0] == 2**24 + 1
    counts = nn.loop_nest("c[k[i]] += 1", shapes={"c": 2})(np.zeros(0, int))
    assert counts.dtype == np.int64 and computed(counts).tolist() == [0, 0]
