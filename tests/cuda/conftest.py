import pytest

from tests.cuda.mock_libraries import Libraries
from tests.support.emulator import CollectingGpu, standing_in


@pytest.fixture
def card():
    """An H100 that plans with its libraries, and launches nothing."""
    with standing_in(CollectingGpu()) as gpu:
        gpu.has_libraries, gpu.capability, gpu.model = True, 90, "mock"
        yield gpu


@pytest.fixture
def libraries(monkeypatch):
    return Libraries(monkeypatch)
