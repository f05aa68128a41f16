"""A float64 keeps its digits on the way to being an index, however it gets there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnlayers as nn
import nnlayers.functions as F

BIG = 2**24 + 1  # The first integer that float32 lacks.
TYPES = ["float", pytest.param("bfloat16", marks=pytest.mark.slow)]


def leaf(values, dtype=np.float64, need_grad=False):
    return nn.Variable.from_numpy_array(np.array(values, dtype), need_grad=need_grad)


def rows(need_grad=False):
    """Each holds its own number."""
    return leaf(np.arange(8)[:, None], np.float32, need_grad)


@nn.elementwise
def whole_part(x):
    return F.cast(x + 2 - 2**24, np.int64)


#: Each makes 3 of [BIG]. In float32 it would be 2 or 4.
WAYS = {
    "arithmetic": lambda i: i + 2 - 2**24,
    "concatenation": lambda i: F.concatenate(leaf([0], np.float32), i)[1:] - (2**24 - 2),
    "views": lambda i: F.transpose(F.tile(i, 2).reshape(2, 1), (1, 0))[0, :1] % 2**24 + 2,
    "selection": lambda i: F.where(i > 0, i, -i) - 2**24 + 2,
    "reduction": lambda i: F.sum(F.stack(i, i * 0 + 2), axis=0) - 2**24,
    "scan": lambda i: F.cumsum(F.pad(i, (0, 1), constant_value=2))[1:] - 2**24,
    "gather": lambda i: F.gather(F.sort(i), leaf([0], int)) - 2**24 + 2,
    "cast": lambda i: F.cast(i + 2, np.int64) - 2**24,
    "formula": lambda i: whole_part(i * 1),
    "comparison": lambda i: 3 * (i + 2 == leaf([BIG + 2], int)),
    "nest": nn.loop_nest("y[n] += i[n - k] - 16777214", bounds={"k": 1, "n": 1}),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.mark.parametrize("type_config", TYPES)
def test_a_compiled_step_reads_the_right_rows(type_config, context):
    nn.set_default_context(context.replace(type_config=type_config))
    i = nn.Variable((1,))
    ys = {name: F.embed(way(i), rows()) for name, way in WAYS.items()}
    i.d = np.float64([BIG])  # Only now does it get its type.
    nn.compile(list(ys.values()))()
    assert {name: y.item() for name, y in ys.items()} == dict.fromkeys(WAYS, 3)
    assert {y.dtype for y in ys.values()} == {nn.get_current_context().dtype}


@each_way
@pytest.mark.parametrize("type_config", TYPES)
def test_a_separate_backward_finds_the_same_row(way, type_config):
    nn.set_default_context(nn.get_current_context().replace(type_config=type_config))
    table = rows(need_grad=True)
    y = F.embed(way(leaf([BIG])), table)
    for _ in range(2):
        table.grad.zero()
        y.forward()
        y.backward()
        assert (y.item(), table.g.argmax()) == (3, 3)


@each_way
@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("no_grad", [False, True])
def test_auto_forward_reads_the_right_row(way, read_first, no_grad):
    with nn.auto_forward(), nn.no_grad(no_grad):
        index = way(leaf([BIG]))
        if read_first:
            index.item()
        assert F.embed(index, rows()).item() == 3


@pytest.mark.parametrize("type_config", TYPES)
def test_a_loop_under_auto_forward(type_config, context):
    nn.set_default_context(context.replace(type_config=type_config))
    with nn.auto_forward():
        for k in range(5):
            shifted = leaf([BIG + k]) + 2
            shifted.item()
            assert F.embed(shifted - 2**24, rows()).item() == 3 + k


def test_only_large_ndarrays_stay_float64(context):
    large, small = (nn.NdArray.from_numpy_array(np.float64([x])) for x in (BIG, 1))
    assert (large + 2).data.item() == BIG + 2
    assert (small + 2).dtype == np.float32


def test_loaded_subscripts_and_labels(context):
    i, logits = leaf([BIG]), np.float32([[0, 1, 2, 3, 4]])
    read = nn.loop_nest("y[n] = t[i[n] - 16777214, 0]")(rows(), i)
    written = nn.loop_nest("y[i[n] - 16777214] += w[n]", shapes={"y": (5,)})(i, leaf([7]))
    loss = F.softmax_cross_entropy(leaf(logits, np.float32), (i - (2**24 - 2)).reshape(1, 1))
    nn.compile([read, written, loss])()
    assert (read.item(), written.d.tolist()) == (3, [0, 0, 0, 7, 0])
    assert_allclose(loss.item(), np.log(np.exp(logits).sum()) - 3, rtol=1e-5)


def test_a_whole_part_and_its_remainder_still_add_up(context):
    at = leaf([3 - 1e-10]) * 1  # In float32 this is 3.
    y = F.embed(at // 1, rows()) + at % 1
    nn.compile(y)()
    assert_allclose(y.item(), 3, rtol=1e-6)


def test_other_work_on_float64_takes_the_compute_type():
    x = leaf([[1.0, 2.0]])
    hidden = F.affine(F.tanh(x), leaf(np.ones((2, 1))))
    step = nn.compile([F.embed(hidden + 1, rows()), F.cast(x + 1, np.float32)])
    computed = [line for line in step.dump(after="differentiate").splitlines() if " = " in line]
    assert computed
    assert not any("float64" in line for line in computed)


def test_only_finite_numbers_decide_where_there_is_no_graph():
    with nn.auto_forward(), nn.no_grad():
        assert (leaf([BIG, np.nan]) + 2).d[0] == BIG + 2
        assert (leaf([1, -np.inf]) + 2).dtype == np.float32
