import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
from nnlayers.data import (
    ConcatDataSource,
    DataSource,
    DataSourceWithMemoryCache,
    SimpleDataSource,
    SlicedDataSource,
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


class ShuffledInApplyOrder(DataSource):
    def __init__(self, size, shuffle=True):
        super().__init__(shuffle=shuffle)
        self._size, self._variables = size, ("x",)
        self._labels = [i % 2 for i in range(size)]
        self.apply_order()

    def _get_data(self, position):
        return (self._rows[position],)

    def apply_order(self):
        self._rows = self._rng.permutation(self._size)


def counting(size, shuffle=True):
    return SimpleDataSource(lambda i: (i,), size, shuffle)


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


@pytest.mark.parametrize("source", [counting, Numbers, ShuffledInPlace, ShuffledInApplyOrder])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("size", "ranks", "batch_size"), [(50, 2, 11), (23, 3, 4), (12, 3, 3), (21, 4, 5)]
)
def test_ranks_share_no_sample_in_a_step(source, cached, size, ranks, batch_size):
    whole = data_iterator(source(size, True), batch_size, with_memory_cache=cached)
    length = size // ranks
    slices = (whole.slice(None, ranks, rank, drop_last=True) for rank in range(ranks))
    rows = np.array([drawn(part, length) for part in slices])
    for run in (batch_size, length):  # Neither a step nor an epoch repeats a sample.
        for part in np.split(rows, rows.shape[1] // run, axis=1):
            assert len(np.unique(part)) == part.size


def test_shares_of_a_share_share_no_sample_in_a_step():
    half = simple(28, 5, shuffle=True).slice(None, 2, 1)
    quarters = [half.slice(None, 2, rank) for rank in range(2)]
    for _ in range(14):
        assert len({row for part in quarters for row in drawn(part, 1)}) == 10


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: counting(6), "541320 143250 312450"),
        (lambda: DataSourceWithMemoryCache(counting(6), True), "541320 541320 024315"),
        (lambda: ConcatDataSource([counting(3, False)] * 2), "211020 110220 012120"),
        (lambda: SlicedDataSource(counting(6), True, None, 0, 3), "541 143 312"),
    ],
)
def test_apply_order_gives_nnabla_s_orders(make, expected):
    source = make()
    for epoch in expected.split():
        assert "".join(str(source.next()[0]) for _ in epoch) == epoch
        source.reset()
        source.apply_order()


def test_an_iterator_lets_a_source_shuffle_in_apply_order():
    iterator = data_iterator(ShuffledInApplyOrder(6), 6, with_memory_cache=False)
    rng = np.random.RandomState(313)
    assert drawn(iterator, 3) == [row for _ in range(3) for row in rng.permutation(6)]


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
        lambda: simple(22, 3, shuffle=True).slice(None, 3, 0, drop_last=True),
        lambda: data_iterator(ShuffledInApplyOrder(7), 3, with_memory_cache=False),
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


def test_a_share_goes_back_to_any_place():
    iterator = simple(22, 5, shuffle=True).slice(None, 3, 1, drop_last=True)
    states, batches = zip(
        *[(iterator.get_state(), drawn(iterator, 1)) for _ in range(9)], strict=True
    )
    assert any(state["swaps"] for state in states)
    for step in range(7, -1, -1):
        iterator.set_state(states[step])
        assert drawn(iterator, 2) == batches[step] + batches[step + 1]


def test_a_share_resumes_from_a_state_that_lists_no_swaps():
    first, second = (simple(10, 2, shuffle=True).slice(None, 2, 1) for _ in range(2))
    drawn(first, 1)
    second.set_state({key: value for key, value in first.get_state().items() if key != "swaps"})
    assert drawn(second, 6) == drawn(first, 6)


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


class InPlace(DataSource):
    """It shuffles its last order again, and its loads draw from the same generator."""

    def __init__(self, items, rng, late=False):
        super().__init__(True, rng)
        self.items, self.late, self._size = items, late, len(items)

    def _get_data(self, position):
        return self.items[position], self._rng.random()

    def reset(self):
        if not self.late:
            self._rng.shuffle(self.items)

    def apply_order(self):
        if self.late:
            self._rng.shuffle(self.items)


def taken(batches, count):
    return [batches.next()[0].tolist() for _ in range(count)]


@pytest.mark.parametrize("steps", [0, 8])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: list(range(7)),
        lambda: np.arange(7),
        lambda: list("abcdefg"),
        lambda: [(i, i) for i in range(7)],
        lambda: np.arange(14).reshape(7, 2),
    ],
)
def test_a_source_that_shuffles_in_place_returns_to_any_place(make, late, steps, tmp_path):
    def iterator():
        source = InPlace(make(), np.random.RandomState(0), late)
        return data_iterator(source, 3, with_memory_cache=False)

    batches = iterator()
    taken(batches, steps)
    nn.save_checkpoint(tmp_path / "run", iterators=[batches])
    state, expected = batches.get_state(), taken(batches, 9)
    if late and not steps and np.ndim(make()) == 2 and not isinstance(make(), list):
        with pytest.raises(ValueError, match="their first order is lost"):
            batches.set_state(state)
    else:
        batches.set_state(state)
        assert taken(batches, 9) == expected
    nn.load_checkpoint(tmp_path / "run", iterators=[fresh := iterator()])
    assert taken(fresh, 9) == expected


@pytest.mark.parametrize("part", ["loads", "resets"])
def test_no_thread_races_for_the_global_generator(part):
    def load(i):
        return (np.random.random() if part == "loads" else i,)

    def run(use_thread):
        np.random.seed(0)
        rng = np.random.mtrand._rand if part == "resets" else None
        batches = data_iterator_simple(load, 7, 2, True, rng, use_thread)
        history = []
        for _ in range(9):
            history += [batches.next()[0].tolist()]
            batches._wait()  # The thread, if there is one, wins the race.
            history += [np.random.random()]
        return history

    assert run(True) == run(False)
