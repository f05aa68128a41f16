"""The counters of split reductions."""

from nnlayers.cuda.counters import new_counters
from tests.support.emulator import CollectingGpu


def test_counters_start_at_zero_and_lie_apart():
    gpu, sizes = CollectingGpu(), [3, 0, 40, 4000, 100, 9000, 1]
    counters = [new_counters(gpu, size) for size in sizes]
    assert [x.size for x in counters] == sizes
    for x in counters:
        assert not x.any()
        x[...] = 1
    assert counters[0].base is counters[2].base


def test_counters_come_from_a_block_that_their_own_stream_has_zeroed():
    gpu, counters = CollectingGpu(), []
    for gpu.stream in 0, 7:
        counters.append(new_counters(gpu, 1))
    assert counters[0].base is not counters[1].base
