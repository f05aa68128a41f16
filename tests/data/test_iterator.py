import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
from nnlayers.data import (
    DataSource,
    caches,
    data_iterator,
    data_iterator_cache,
    data_iterator_concat_datasets,
    data_iterator_simple,
)

ROOT = Path(__file__).parents[2]
threads = pytest.mark.parametrize("use_thread", [False, True])


class Numbers(DataSource):
    """A source as nnabla's scripts write them."""

    def __init__(self, size, shuffle=False):
        super().__init__(shuffle=shuffle)
        self._size, self._variables = size, ("x", "y")
        self.rng, self.loads = np.random.RandomState(1), 0
        self.reset()

    def _get_data(self, position):
        self.loads += 1
        return self._indexes[position], np.full(2, 255, np.uint8)

    def reset(self):
        self._indexes = self.rng.permutation(self._size) if self._shuffle else np.arange(self._size)
        super().reset()


class Augmented(Numbers):
    def _get_data(self, position):
        return (self._indexes[position] + self.rng.rand(),)


class ShuffledInPlace(Numbers):
    def reset(self):
        self._indexes = getattr(self, "_indexes", list(range(self._size)))
        self.rng.shuffle(self._indexes)


def simple(size, batch_size, **options):
    return data_iterator_simple(lambda i: (i, i / 2), size, batch_size, **options)


def drawn(iterator, batches):
    return np.concatenate([iterator.next()[0] for _ in range(batches)]).tolist()


@threads
def test_batches_wrap_and_callbacks_follow_the_caller(use_thread):
    events = []
    iterator = simple(5, 2, use_thread=use_thread, epoch_end_callbacks=[events.append])
    iterator.register_epoch_begin_callback(lambda epoch: events.append(f"begin {epoch}"))
    for _ in range(5):
        events.append((drawn(iterator, 1), iterator.epoch, iterator.position))
    assert events == [
        *[([0, 1], 0, 2), ([2, 3], 0, 4), 0, "begin 1"],
        *[([4, 0], 1, 1), ([1, 2], 1, 3), 1, "begin 2", ([3, 4], 2, 0)],
    ]
    assert (iterator.size, iterator.batch_size, iterator.variables) == (5, 2, ["x0", "x1"])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: simple(6, 3, shuffle=True), "541320 143250 312450"),
        (lambda: data_iterator(Numbers(6, True), 3), "214035 214035 531042"),
        (lambda: data_iterator(Numbers(5, True), 5, with_memory_cache=False), "02431 23140"),
        (lambda: simple(10, 5, shuffle=True).slice(None, 2, 1), "61978 52890"),
        (lambda: simple(11, 2).slice(None, 3, 1), "4567 4567"),
        (lambda: simple(10, 3).slice(None, 4, 3), "789"),
        (lambda: simple(11, 3).slice(None, 3, 2, drop_last=True), "678 678"),
        (lambda: simple(11, 2).slice(None, slice_start=2, slice_end=6), "2345"),
        (lambda: data_iterator_concat_datasets([Numbers(2), Numbers(3)], 5), "01012"),
        (lambda: data_iterator_concat_datasets([Numbers(2), Numbers(3)], 5, True), "21100"),
    ],
)
def test_the_order_is_nnabla_s(make, expected):
    iterator, digits = make(), [int(digit) for digit in expected.replace(" ", "")]
    assert drawn(iterator, len(digits) // iterator.batch_size) == digits


@pytest.mark.parametrize("source", [Numbers, ShuffledInPlace])
@pytest.mark.parametrize("cached", [False, True])
def test_slices_cover_each_epoch_once(source, cached):
    whole = data_iterator(source(12, True), 2, with_memory_cache=cached)
    slices = [whole.slice(None, 3, position) for position in range(3)]
    for _ in range(4):
        assert sorted(row for part in slices for row in drawn(part, 2)) == list(range(12))


@threads
def test_stop_exhausted(use_thread):
    iterator = simple(5, 2, stop_exhausted=True, use_thread=use_thread)
    assert [x.tolist() for x, _ in iterator] == [[0, 1], [2, 3]]
    assert not list(iterator)
    iterator._reset()
    assert drawn(iterator, 2) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: simple(7, 3, shuffle=True, rng=np.random.default_rng(2)),
        lambda: data_iterator(Numbers(7, True), 3),
        lambda: data_iterator(Numbers(7, True), 3, with_file_cache=True),
        lambda: data_iterator(Augmented(7, True), 3, with_memory_cache=False),
        lambda: data_iterator(ShuffledInPlace(7), 3, with_memory_cache=False),
        lambda: data_iterator(Numbers(14, True), 3).slice(None, 2, 1),
        lambda: data_iterator_concat_datasets([Numbers(3, True), Numbers(4)], 3, True),
    ],
)
@pytest.mark.parametrize("batches", [0, 1, 3, 7, 9])
def test_a_resumed_iterator_goes_on_in_the_same_order(tmp_path, make, batches):
    first, second = make(), make()
    for _ in range(batches):
        first.next()
    nn.save_checkpoint(tmp_path / "run.safetensors", iterators=[first])
    nn.load_checkpoint(tmp_path / "run.safetensors", iterators=[second])
    assert (second.epoch, second.position) == divmod(3 * batches, 7)
    assert drawn(second, 8) == drawn(first, 8)


def test_a_source_that_shuffles_with_numpy_s_global_generator_resumes():
    class Global(Numbers):
        def reset(self):
            self._indexes = np.random.permutation(self._size)

    first, second = (data_iterator(Global(50), 10, with_memory_cache=False) for _ in range(2))
    drawn(first, 6)
    second.set_state(first.get_state())
    assert drawn(second, 3) == drawn(first, 3)


@threads
@pytest.mark.parametrize(
    ("raised", "caught"), [(KeyError, KeyError), (StopIteration, RuntimeError)]
)
def test_a_loader_s_error_reaches_the_caller_and_loses_nothing(use_thread, raised, caught):
    failures = [raised()]

    def load(i):
        if i == 5 and failures:
            raise failures.pop()
        return (i,)

    iterator = data_iterator_simple(load, 8, 2, use_thread=use_thread)
    assert drawn(iterator, 2) == [0, 1, 2, 3]
    with pytest.raises(caught):
        iterator.next()
    assert drawn(iterator, 2) == [4, 5, 6, 7]


def test_the_next_batch_is_read_ahead():
    reached = threading.Event()
    with data_iterator_simple(lambda i: (i == 3 and bool(reached.set()),), 9, 2) as iterator:
        iterator.next()
        assert reached.wait(60)
    with pytest.raises(ValueError, match="closed"):
        iterator.next()


def test_a_stuck_loader_does_not_block_exit():
    program = (
        "import threading, nnlayers as nn\n"
        "load = lambda i: (threading.Event().wait() if i else 0,)\n"
        "nn.data.data_iterator_simple(load, 2, 1).next()"
    )
    assert subprocess.call([sys.executable, "-c", program], cwd=ROOT, timeout=120) == 0


def test_a_loader_may_reuse_its_buffer():
    buffer = np.zeros(())
    iterator = data_iterator_simple(lambda i: (buffer.fill(i) or buffer,), 3, 3)
    assert drawn(iterator, 1) == [0, 1, 2]


def test_bad_sources_are_named():
    with pytest.raises(ValueError, match="no samples"):
        simple(0, 1)
    with pytest.raises(ValueError, match=r"equal shapes, got \[\(0,\)\] and \[\(1,\)\]"):
        data_iterator_simple(lambda i: (np.ones(i),), 2, 2).next()
    with pytest.raises(TypeError, match="tuple of values, got int"):
        data_iterator_simple(lambda i: i, 2, 2).next()
    with pytest.raises(ValueError, match="no slice_pos 2 of 2"):
        simple(4, 1).slice(None, 2, 2)


@pytest.mark.parametrize(("limit", "loads"), [(2**30, 1 + 4), (8, 1 + 12)])
def test_the_memory_cache_loads_once_if_all_fits(monkeypatch, limit, loads):
    monkeypatch.setattr(caches, "_MAX_MEMORY", limit)
    drawn(data_iterator(source := Numbers(4), 4, use_thread=False), 3)
    assert source.loads == loads


def test_a_file_cache_is_read_again(tmp_path):
    data_iterator(Numbers(105), 5, with_file_cache=True, cache_dir=tmp_path)
    index = "cache_00000000_00000099.npy,100\ncache_00000100_00000104.npy,5\n"
    assert (tmp_path / "cache_index.csv").read_text() == index
    iterator = data_iterator_cache(tmp_path, 105, shuffle=True)
    x, y = iterator.next()
    assert sorted(x) == list(range(105)) != x.tolist()
    assert (y == 1).all() and iterator.variables == ["x", "y"]
    first = tmp_path / "cache_00000000_00000099.npy"
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(nn.FileFormatError, match=f"{first.name} is cut off"):
        data_iterator_cache(tmp_path, 1).next()


def test_a_file_cache_outlives_a_failed_rewrite(tmp_path):
    def write(load):
        data_iterator_simple(load, 105, 5, with_file_cache=True, cache_dir=tmp_path).close()

    write(lambda i: (i,))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ZeroDivisionError):
        write(lambda i: (1 / (102 - i),))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    write(lambda i: (-i,))
    assert data_iterator_cache(tmp_path, 105).next()[0].tolist() == [-i for i in range(105)]


def test_a_folder_without_a_cache_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no finished cache"):
        data_iterator_cache(tmp_path, 1)
