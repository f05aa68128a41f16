"""examples/resnet.py and examples/gpt.py, as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.data.test_cifar import write_binary
from tests.examples.test_mnist import write_blanks

ROOT = Path(__file__).parents[2]
TINY_GPT = "--context numpy --width 16 --heads 2 --blocks 1 --length 8 --batch-size 8"
VERSE = "größer, kleiner\n"


def example(folder, name, arguments, status=0):
    command = [sys.executable, ROOT / f"examples/{name}.py", *arguments.split()]
    environment = os.environ | {"PYTHONUTF8": "1"}
    run = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == status, run.stderr
    return run


def last(figure, run):
    return float(re.findall(rf"{figure} (\d+\.\d+)", run.stdout)[-1])


def test_resnet_fits_a_few_cifar_images(tmp_path):
    write_binary(tmp_path)
    arguments = "--context numpy --cifar10 . --width 2 --batch-size 20 --epochs 8"
    run = example(tmp_path, "resnet", arguments)
    losses = re.findall(r"epoch \d: [\d.]+ s, loss ([\d.]+), test accuracy", run.stdout)
    assert float(losses[7]) < float(losses[0]) - 0.1
    assert re.search(r"loss [\d.]+, [\d,]+ images/s", run.stderr)
    saved = load_file(tmp_path / "resnet-run/parameters.safetensors")
    assert saved["head/affine/W"].shape == (16, 10)


def test_gpt_learns_a_verse_by_heart(tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE * 9, encoding="utf-8-sig", newline="\r\n")
    arguments = f"{TINY_GPT} --text verse.txt --steps 200 --learning-rate 0.02 --sample 60"
    run = example(tmp_path, "gpt", arguments)
    assert VERSE * 2 in run.stdout
    assert re.search(r"loss [\d.]+, [\d,]+ characters/s", run.stderr)
    saved = load_file(tmp_path / "gpt-run/parameters.safetensors")
    assert saved["tokens"].shape == (len(set(VERSE)), 16)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet", "--cifar10 missing", "missing is not a folder"),
        ("resnet", "--data .", "the test set is empty"),
        ("gpt", "--text short.txt", "the text has 5 characters"),
        ("gpt", "--text latin.txt", "latin.txt is not UTF-8"),
    ],
)
def test_bad_data_is_one_line(tmp_path, name, arguments, message):
    write_blanks(tmp_path, test=(0, 28, 28))
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "latin.txt").write_text(VERSE * 9, encoding="latin-1")
    assert re.fullmatch(f"error: {message}.*\n", example(tmp_path, name, arguments, 1).stderr)


@pytest.mark.parametrize(("name", "rate"), [("resnet", "-1"), ("gpt", "0"), ("gpt", "nan")])
def test_a_bad_learning_rate_is_refused(tmp_path, name, rate):
    run = example(tmp_path, name, f"--learning-rate {rate}", 2)
    assert re.search(f"--learning-rate: must be finite and .*, got {rate}", run.stderr)


def check_both_learn(folder, arguments):
    assert last("accuracy", example(folder, "resnet", f"{arguments} --width 8 --epochs 2")) > 95
    small = "--steps 150 --width 64 --blocks 2 --sample 20"
    assert last("loss", example(folder, "gpt", f"{arguments} {small}")) < 2.7


@pytest.mark.slow
@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_both_learn_on_the_cpu(tmp_path, type_config):
    check_both_learn(tmp_path, f"--type-config {type_config}")


@pytest.mark.parametrize("type_config", ["float", "half", "bfloat16"])
def test_both_learn_on_a_gpu(gpu, tmp_path, type_config):
    check_both_learn(tmp_path, f"--context cudnn --type-config {type_config}")
