import pytest

from nnlayers.attention import blocks
from nnlayers.runtime import plans


@pytest.fixture
def small_blocks(monkeypatch):
    """NumPy then fuses small programs too, and cuts them into many blocks."""
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 16)
    monkeypatch.setattr(blocks, "_FEWEST_QUERIES", 7)
    monkeypatch.setattr(plans, "_plans", plans.Recent(16))
