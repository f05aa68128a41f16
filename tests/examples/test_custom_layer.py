import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.test_mnist import write_blanks

COMMAND = [sys.executable, Path(__file__).parents[2] / "examples/custom_layer.py"]


def run_example(*arguments):
    return subprocess.check_output([*COMMAND, *arguments], text=True)


def accuracy(output):
    return float(re.search(r"test accuracy ([\d.]+)%", output)[1])


def checked_layers(output):
    return re.findall(r"(\w+): gradients of orders 1 and 2 agree", output)


def test_the_loss_falls_on_the_smallest_images(tmp_path):
    write_blanks(tmp_path, train=(4, 16, 16), test=(4, 16, 16), label=9)
    output = run_example("--context", "numpy", "--data", tmp_path)
    assert checked_layers(output) == ["snake", "adder"]
    losses = re.findall(r"epoch \d: loss ([\d.]+)", output)
    assert float(losses[3]) < float(losses[0]) - 0.1


@pytest.mark.slow
def test_it_checks_and_trains_both_layers():
    output = run_example("--epochs", "2")
    assert checked_layers(output) == ["snake", "adder"]
    assert accuracy(output) >= 90


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"test": (4, 20, 20)}, r"one size .* \(28, 28\), \(20, 20\)"),
        ({"train": (4, 28, 15), "test": (4, 28, 15)}, r"at least \(16, 16\)"),
        ({"train": (0, 28, 28)}, "not empty"),
        ({"label": 10}, "label 10 is out of range"),
    ],
)
def test_bad_data_is_one_line(tmp_path, data, message):
    write_blanks(tmp_path, **data)
    run = subprocess.run([*COMMAND, "--data", tmp_path], capture_output=True, text=True)
    assert run.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", run.stderr)


def test_on_a_gpu(gpu):
    assert accuracy(run_example("--context", "cuda")) >= 93
