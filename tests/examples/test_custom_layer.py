import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_example(*arguments):
    command = [sys.executable, ROOT / "examples/custom_layer.py", *arguments]
    return subprocess.check_output(command, text=True)


def accuracy(output):
    return float(re.search(r"test accuracy ([\d.]+)%", output)[1])


def test_it_checks_and_trains_both_layers():
    output = run_example("--epochs", "2")
    assert re.findall(r"(\w+): gradients of orders 1 and 2 agree", output) == ["snake", "adder"]
    assert accuracy(output) >= 90


def test_on_a_gpu(gpu):
    assert accuracy(run_example("--context", "cuda")) >= 93
