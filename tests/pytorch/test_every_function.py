"""Each row of the table of cases gives under PyTorch what it gives on the NumPy reference."""

import numpy as np
import pytest

import nnlayers as nn
from tests.cases import CASES
from tests.pytorch.layers import torch
from tests.support.case import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_are_the_references(case):
    variables = case.variables()
    pairs = [(x, torch.tensor(x.d, requires_grad=x.need_grad)) for x in variables if x is not None]
    if not pairs:
        pytest.skip("it takes no tensor")
    tensors = iter(tensor for _, tensor in pairs)
    try:
        results = nn.to_torch(case)(*(None if x is None else next(tensors) for x in variables))
    except (RuntimeError, ValueError) as error:
        if "nn.to_torch" not in str(error):
            raise
        pytest.skip(str(error))
    results = list(results) if isinstance(results, tuple) else [results]
    expected = case(*variables)

    floats = [i for i, y in enumerate(results) if y.requires_grad]
    if case.order and floats:
        xs, leaves = zip(*(pair for pair in pairs if pair[0].need_grad), strict=True)
        seeds = [torch.randn_like(results[i]) for i in floats]
        gradients = nn.grad([expected[i] for i in floats], xs, [s.numpy() for s in seeds])
        expected += [g + np.zeros(x.shape) for g, x in zip(gradients, xs, strict=True)]
        results += torch.autograd.grad([results[i] for i in floats], leaves, seeds)
    nn.forward_all(expected)
    for result, y in zip(results, expected, strict=True):
        assert_close(result.detach().numpy(), y.d, 10 * case.tolerance)
