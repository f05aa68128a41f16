import pytest

import nnlayers as nn
from nnlayers.ext_utils import get_extension_context


@pytest.fixture(autouse=True)
def native(fresh_state):
    nn.set_default_context(get_extension_context("cpu", fallback=False))
