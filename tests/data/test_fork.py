"""A forked child has none of its parent's threads, and must leave the parent's files alone."""

import json
import os
import signal
import threading

import numpy as np
import pytest

from nnlayers.data import DataSource, data_iterator, data_iterator_simple, read_ahead

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def in_a_child(work):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os.write(writer, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        assert os.waitpid(child, 0)[1] == 0
        return json.load(answer)


def drawn(iterator, batches):
    return np.concatenate([iterator.next()[0] for _ in range(batches)]).tolist()


class Pausing(DataSource):
    """Shuffles and adds noise. The parent's load number `pause_at` waits for `resume`."""

    def __init__(self, pause_at=None):
        super().__init__(shuffle=True)
        self._size, self._variables = 6, ("x",)
        self.paused, self.resume = threading.Event(), threading.Event()
        self._loads, self._pause_at = 0, pause_at

    def reset(self):
        self._rows = self._rng.permutation(self._size)

    def _get_data(self, position):
        sample = self._rows[position] + self._rng.rand()
        self._loads += 1
        if self._loads == self._pause_at:
            self.paused.set()
            self.resume.wait()
        return (sample,)


@pytest.mark.parametrize("pause_at", [17, 18, 20], ids=["at first", "within", "in the next epoch"])
@pytest.mark.parametrize("first_call", ["next", "slice", "set_state"])
def test_a_child_forked_during_a_read_gets_the_parents_batches(monkeypatch, pause_at, first_call):
    monkeypatch.setattr(read_ahead, "_SECONDS_TO_WAIT_AT_FORK", 0)
    iterator = data_iterator(source := Pausing(pause_at), 4, with_memory_cache=False)
    expected = drawn(data_iterator(Pausing(), 4, with_memory_cache=False), 8)[16:]
    drawn(iterator, 4)  # The first epoch ends in the caller's thread.
    assert source.paused.wait(60)

    def go_on():
        if first_call == "slice":
            iterator.slice(None, 2, 0).next()
        elif first_call == "set_state":
            iterator.set_state(iterator.get_state())
        with iterator:
            return drawn(iterator, 4)

    assert in_a_child(go_on) == expected
    source.resume.set()
    assert drawn(iterator, 4) == expected


def test_a_fork_lets_the_loader_release_its_lock(monkeypatch):
    monkeypatch.setattr(read_ahead, "_SECONDS_TO_WAIT_AT_FORK", 60)
    lock, holding = threading.Lock(), threading.Event()

    def load(i):
        with lock:
            if i == 1:
                holding.set()
                threading.Event().wait(0.05)
        return (i,)

    iterator = data_iterator_simple(load, 4, 1)
    iterator.next()
    assert holding.wait(60)
    assert in_a_child(lambda: drawn(iterator, 3)) == [1, 2, 3]


def test_only_the_parent_removes_a_temporary_cache():
    iterator = data_iterator_simple(lambda i: (i,), 3, 3, with_file_cache=True)
    folder = iterator._data_source._folder
    in_a_child(iterator.close)
    assert drawn(iterator, 1) == [0, 1, 2]
    iterator.close()
    assert not folder.exists()
