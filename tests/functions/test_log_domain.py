"""The edges of F.logsumexp and F.ctc_loss."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.support.case import assert_close


def with_gradient(function, values, *others):
    x = nn.Variable.from_numpy_array(np.float32(values), need_grad=True)
    y = function(x, *others)
    nn.compile([F.sum(y), y], backward=True)()
    return y.d, x.g


def test_logsumexp_of_huge_and_infinite_values(context):
    y, dx = with_gradient(F.logsumexp, [[1e4, 1e4], [-np.inf, -1e4], [-np.inf, -np.inf]], 1)
    assert_close(y, [1e4 + np.log(2), -1e4, -np.inf], 1e-7)
    assert_close(dx, [[0.5, 0.5], [0, 1], [0, 0]])
    assert with_gradient(F.logsumexp, np.zeros((2, 0)), 1)[0].tolist() == [-np.inf] * 2


def test_ctc_ignores_what_lies_past_the_lengths_and_labels_that_cannot_fit(context):
    logits = np.zeros((3, 3, 2))
    logits[0, 2] = logits[2] = np.nan
    labels, frames, counts = (
        np.array([[1, 7], [1, 1], [0, 0]]),
        np.array([2, 2, 0]),
        np.array([1, 2, 0]),
    )
    loss, gradient = with_gradient(F.ctc_loss, logits, labels, frames, counts)
    assert_close(loss, [-np.log(3 / 4), np.inf, 0])
    assert_close(gradient[0], [[1 / 6, -1 / 6]] * 2 + [[0, 0]])
    assert not gradient[1:].any()


@pytest.mark.parametrize(
    ("label", "frames", "count", "blank", "message"),
    [
        ([0], 2, 1, 0, "no label may be the blank, 0"),
        ([2], 2, 1, 2, "no label may be the blank, 2"),
        ([3], 2, 1, 1, "label 3 is out of range: expected 0 to 2"),
        ([1], 3, 1, 0, "logit length 3 is out of range: expected 0 to 2"),
        ([1], 2, 2, 0, "label length 2 is out of range"),
        ([1], 2, 1, 3, "blank must be one of the 3 classes"),
        (1, 2, 1, 0, r"expected the shapes .* got \(1, 2, 3\), \(1,\)"),
    ],
)
def test_ctc_names_bad_input(label, frames, count, blank, message):
    with pytest.raises(ValueError, match=message):
        with_gradient(
            F.ctc_loss, np.zeros((1, 2, 3)), *(np.array([x]) for x in (label, frames, count)), blank
        )
