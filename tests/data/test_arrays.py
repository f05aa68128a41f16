import numpy as np
import pytest

import nnlayers as nn
from nnlayers.data import ArrayIterator

NUMBERS = np.arange(7)


def drawn(iterator, batches):
    return np.concatenate([iterator.next()[0] for _ in range(batches)]).tolist()


def test_batches_wrap():
    iterator = ArrayIterator([NUMBERS, -NUMBERS], 9)
    assert [a.tolist() for a in next(iterator)] == [[*range(7), 0, 1], [*range(0, -7, -1), 0, -1]]
    assert (iterator.epoch, iterator.position) == (1, 2)


def test_each_epoch_has_every_row_in_a_new_order():
    rows = drawn(ArrayIterator([NUMBERS], 2, shuffle=True), 7)
    assert sorted(rows[:7]) == sorted(rows[7:]) == list(range(7)) and rows[:7] != rows[7:]
    assert rows != drawn(ArrayIterator([NUMBERS], 2, shuffle=True, seed=1), 7)


def test_ranks_share_out_the_batches_of_one_process():
    whole = ArrayIterator([NUMBERS], 6, shuffle=True)
    shares = [ArrayIterator([NUMBERS], 2, shuffle=True, rank=r, ranks=3) for r in range(3)]
    for _ in range(5):
        assert [row for share in shares for row in drawn(share, 1)] == drawn(whole, 1)


@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_a_step_gathers_its_batch(context, type_config):
    nn.set_default_context(context.replace(type_config=type_config))
    rng = np.random.default_rng(0)
    arrays = [rng.integers(256, size=(7, 1, 3, 3), dtype=np.uint8), NUMBERS + 2**24, NUMBERS / 4]
    iterator = ArrayIterator(arrays, 3, shuffle=True)
    batch = iterator.as_variables()
    step = nn.compile(batch)
    for _ in range(4):
        expected = iterator.next()
        step()
        for variable, array in zip(batch, expected, strict=True):
            np.testing.assert_array_equal(variable.d, array)


def test_only_row_numbers_go_to_the_device(cuda, monkeypatch):
    iterator = ArrayIterator([np.ones((500, 64), np.uint8)], 4)
    step = nn.compile(iterator.as_variables()[0] / 255)
    step()
    sizes, upload = [], type(cuda.memory).upload
    monkeypatch.setattr(
        type(cuda.memory), "upload", lambda *args: (sizes.append(args[2].size), upload(*args))
    )
    for _ in range(3):
        iterator.advance()
        step()
    assert sizes == [4, 4, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([NUMBERS, NUMBERS[1:]], 2), r"\(7,\), \(6,\)"),
        (([NUMBERS[:0]], 2), "not empty"),
        (([NUMBERS], 0), "batch_size"),
        ((NUMBERS, 2), "list of arrays"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ArrayIterator(*arguments)
