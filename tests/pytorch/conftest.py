import sys

import pytest


@pytest.fixture(autouse=True)
def seeded_torch():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
