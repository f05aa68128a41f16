import pytest

import nnlayers as nn
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.function import Function
from nnlayers.plan import pipeline
from nnlayers.runtime import runner


@pytest.fixture
def uncompiled_cpu(monkeypatch):
    """The `cpu` extension plans as for hot work, but every stage runs on its reference."""
    nn.set_default_context(get_extension_context("cpu"))
    monkeypatch.setattr(Function, "_candidates", lambda self, chain: iter(()))
    monkeypatch.setattr(pipeline, "_plans", pipeline.Recent(64))
    monkeypatch.setattr(runner, "_WARM_RUNS", 0)
    monkeypatch.setattr(runner, "_WARM_ELEMENTS", 0)
