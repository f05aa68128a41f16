"""Random programs on truth values, integers and reals agree with an exact reference."""

import pytest

import nnlayers as nn
from tests.support.random_types import REALS, Program


def one_off(program):
    outputs = program.build()
    nn.forward_all(outputs)
    return outputs


def compiled(program):
    outputs = program.build()
    nn.compile(outputs)()
    return outputs


def at_once(program):
    with nn.auto_forward():
        return program.build()


def check(seeds, runs=(one_off, compiled, at_once)):
    for seed in seeds:
        type_config = list(REALS)[seed % len(REALS)]
        program = Program(seed, type_config)
        with nn.context_scope(nn.get_current_context().replace(type_config=type_config)):
            for run in runs:
                program.check([y.d for y in run(program)])


def test_on_numpy():
    check(range(9))


def test_the_planned_stages_on_numpy(uncompiled_cpu):
    check(range(9, 18), [compiled])


def test_generated_kernels(backend):
    check(range(18, 21), [compiled])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 250))
def test_many(seed, context):
    check([seed])
