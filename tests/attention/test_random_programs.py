"""Generated programs fuse, and agree with plain loops and with finite differences."""

import re

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.attention.programs import Program
from tests.support import plans
from tests.support.case import assert_close

STEP = 1e-5


def seeds(quick, count):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in range(count)]


def near_misses(step):
    return re.findall(r"not fused as attention: (.*?)]", step.dump())


def check(program, build, extension, orders):
    rng = np.random.default_rng(0)
    with nn.context_scope(get_extension_context(extension, type_config="double")):
        arrays = program.arrays.values()
        inputs = [nn.Variable.from_numpy_array(a, need_grad=a.dtype.kind == "f") for a in arrays]
        trained = [x for x in inputs if x.need_grad]
        y = build(*inputs)
        loss = F.sum(y * rng.normal(size=y.shape))
        for order in range(1, orders + 1):
            if order > 1:
                pairs = zip(nn.grad(loss, trained), trained, strict=True)
                loss = sum(F.sum(g * rng.normal(size=x.shape)) for g, x in pairs)
            step = nn.compile([loss, y], backward=True)
            step()
            if order == 1:
                assert_close(y.d, program.by_loops(), 1e-10)
                assert not near_misses(step), program
                assert "MatMul" not in plans.function_names(plans.stages(step)), program
            for x, gradient in [(x, x.g.copy()) for x in trained]:
                start, direction, losses = x.d.copy(), rng.normal(size=x.shape), []
                for sign in (1, -1):
                    x.d = start + sign * STEP * direction
                    step()
                    losses.append(float(loss.d))
                x.d = start
                slope = (losses[0] - losses[1]) / (2 * STEP)
                assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("notation", ["as_nest", "as_calls"])
@pytest.mark.parametrize("seed", seeds((1, 2, 5), 36))
def test_on_numpy(seed, notation, small_blocks):
    program = Program(seed, length=9 if seed < 6 else None)
    check(program, getattr(program, notation), "numpy", orders=2)


@pytest.mark.parametrize("seed", seeds((), 12))
def test_on_the_cpu(seed):
    program = Program(seed + 1000, length=(19, 37, 50)[seed // 4])
    check(program, program.as_calls if seed % 4 == 3 else program.as_nest, "cpu", orders=2)


@pytest.mark.parametrize("seed", seeds((), 12))
def test_in_double_they_run_as_written_on_cuda(seed, cuda):
    program = Program(seed)
    with nn.context_scope(cuda.replace(type_config="double")):
        y = program.as_nest(*map(nn.Variable.from_numpy_array, program.arrays.values()))
    nn.compile(y)()
    assert_close(y.d, program.by_loops(), 1e-10)
