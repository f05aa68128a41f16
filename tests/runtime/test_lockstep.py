"""Ranks, played by threads on the emulated GPU, capture their collectives only together."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.communicators.collective import AllReduce
from nnlayers.communicators.group import ProcessGroup
from nnlayers.cuda.extension import CudaExtension
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime.lockstep import Lockstep

CALLS = 8


class ThreadGroup(ProcessGroup):
    """Notes, for each collective, the call that captured it, or None if none did."""

    def __init__(self):
        super().__init__([0, 1], None)
        self.own = threading.local()
        self._barrier, self._votes = threading.Barrier(2, timeout=60), [None, None]

    def gather(self, value):
        self._votes[self.own.rank] = value
        self._barrier.wait()
        votes = list(self._votes)
        self._barrier.wait()
        return votes

    def link(self, context=None):
        return self

    def sum(self, messages):
        self.own.log.append(self.own.capture)


def new_type(x, steps):
    x.d = np.ones(4, np.uint8)


def new_array(x, steps):
    x.data = nn.NdArray((4,))


def another_step(x, steps):
    steps.reverse()


def profiled(x, steps):
    return steps[0].profile


@pytest.mark.parametrize("change", [new_type, new_array, another_step, profiled])
def test_one_rank_never_records_alone(change, emulator, monkeypatch):
    group, context = ThreadGroup(), get_extension_context("cuda")

    def record(extension, tasks, context):
        captured_in = group.own.call

        def replay():
            group.own.capture = captured_in
            extension.run(tasks, context)
            group.own.capture = None

        return replay

    def rank(number):
        vars(group.own).update(rank=number, log=[], capture=None)
        with nn.context_scope(context):
            x = nn.Variable((4,))
            steps = [nn.compile(AllReduce(group)(F.sin(x))) for _ in range(2)]
        for group.own.call, step in enumerate([steps[1]] * 2, -2):
            step()
        for group.own.call in range(CALLS):
            call = change(x, steps) if (number, group.own.call) == (1, 3) else None
            (call or steps[0])()
        return group.own.log[2:]

    monkeypatch.setattr(CudaExtension, "record", record)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert first == second == [None, 1, 1, None, 4, 4, 4, 4]


def test_groups_that_cannot_all_hear_of_a_change_never_record():
    class Alone(ProcessGroup):
        def gather(self, value):
            return [value] * self.size

    for ranks, records in [([[0, 1], [0, 1, 2]], True), ([[0, 1], [0, 2]], False)]:
        lockstep = Lockstep([Alone(each, None) for each in ranks])
        answers = [lockstep.agree(True) for _ in range(3)]
        assert answers == [False, records, records]
