import re
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, Path(__file__).parents[2] / "examples/new_layers.py"]
LAYERS = ["windowed_attention", "selective_scan", "spline", "pass_messages"]


@pytest.mark.parametrize(
    ("extension", "steps", "least"),
    [("numpy", "2", -1000), pytest.param("cpu", "400", 99, marks=pytest.mark.slow)],
)
def test_it_checks_and_trains_every_layer(extension, steps, least):
    output = subprocess.check_output(
        [*COMMAND, "--context", extension, "--steps", steps], text=True
    )
    assert re.findall(r"(\w+): gradients of orders 1 and 2 agree", output) == LAYERS
    explained = dict(re.findall(r"(\w+): .* explains (\S+)% of the variance", output))
    assert list(explained) == LAYERS and min(map(float, explained.values())) > least
