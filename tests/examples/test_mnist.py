import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
from safetensors.numpy import load_file

import nnlayers as nn
from tests.data.test_mnist import idx

ROOT = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
MPIEXEC = shutil.which("mpiexec", path=SEARCH_PATH)


def example(folder, *arguments, launcher=(), status=0):
    command = [*launcher, sys.executable, ROOT / "examples/mnist.py", *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == status, run.stderr
    return run


def accuracy(run):
    return float(re.fullmatch(r"test accuracy (\d+\.\d)%", run.stdout.splitlines()[-1])[1])


def write_blanks(folder, train=(4, 28, 28), test=(4, 28, 28), label=0):
    for split, shape in (("train", train), ("t10k", test)):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx(np.zeros(shape, np.uint8)))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(np.full(shape[0], label, np.uint8)))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The arguments of a run on 100 images."""
    folder = tmp_path_factory.mktemp("digits")
    for split, (images, labels) in zip(("train", "t10k"), nn.data.mnist(), strict=True):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx(images[:100, 0]))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(labels[:100, 0]))
    return "--context", "numpy", "--batch-size", "32", "--data", folder


@pytest.fixture(scope="module")
def straight(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("straight")
    example(folder, *small, "--epochs", "2")
    return folder / "mnist-run"


def test_the_default_run(tmp_path):
    run = example(tmp_path)
    assert accuracy(run) >= 96
    assert re.search(r"loss [\d.]+, [\d,]+ images/s", run.stderr)
    assert re.search(r"epoch 1: [\d.]+ s", run.stdout)
    assert load_file(tmp_path / "mnist-run/parameters.safetensors")["fc1/affine/W"].shape == (
        256,
        50,
    )
    for picture in ("loss.series.png", "mistakes.png"):
        assert iio.imread(tmp_path / "mnist-run" / picture).std() > 0


@pytest.mark.parametrize("type_config", ["tf32", "half", "bfloat16"])
def test_on_a_gpu(gpu, tmp_path, type_config):
    assert accuracy(example(tmp_path, "--context", "cuda", "--type-config", type_config)) >= 96


def test_a_resumed_run_ends_like_a_straight_one(tmp_path, small, straight):
    example(tmp_path, *small, "--epochs", "1", "--resume")
    run = example(tmp_path, *small, "--epochs", "2", "--resume")
    assert "epoch 1:" not in run.stdout
    for name in ("parameters.safetensors", "loss.series.txt"):
        assert (tmp_path / "mnist-run" / name).read_bytes() == (straight / name).read_bytes()


@pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")
def test_two_ranks_train_like_one(tmp_path, small, straight):
    run = example(tmp_path, *small, "--epochs", "2", launcher=[MPIEXEC, "-n", "2"])
    assert run.stdout.count("test accuracy") == run.stdout.count("epoch 2:") == 1
    one, two = (load_file(f / "parameters.safetensors") for f in (straight, tmp_path / "mnist-run"))
    np.testing.assert_allclose(two["fc2/affine/b"], one["fc2/affine/b"], atol=2e-3)


def test_bad_data_is_one_line(tmp_path):
    run = example(tmp_path, "--data", "missing", status=1)
    assert re.fullmatch(r"error: missing is not a folder.*\n", run.stderr)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ({"test": (4, 20, 20)}, [], r"but the test images \(20, 20\)"),
        ({"train": (4, 28, 15), "test": (4, 28, 15)}, [], r"needs at least \(16, 16\)"),
        ({"test": (0, 28, 28)}, [], "the test set is empty"),
        ({"label": 10}, [], "labels go up to 10"),
        ({}, ["--resume"], "cannot resume.* 100 rows, not 4"),
        ({"train": (100, 28, 28)}, ["--resume"], "cannot resume.* other images or labels"),
        ({}, ["--output", "mnist-run/loss.series.txt"], "exists.*loss.series.txt"),
    ],
)
def test_wrong_input_leaves_the_last_run_alone(tmp_path, straight, data, arguments, message):
    output = shutil.copytree(straight, tmp_path / "mnist-run")
    write_blanks(tmp_path, **data)
    run = example(tmp_path, "--context", "numpy", "--data", ".", *arguments, status=1)
    assert re.fullmatch(f"error: .*{message}.*\n", run.stderr)
    for path in straight.iterdir():
        assert (output / path.name).read_bytes() == path.read_bytes()


def test_the_smallest_images_train(tmp_path):
    write_blanks(tmp_path, train=(4, 16, 16), test=(4, 16, 16), label=9)
    assert accuracy(example(tmp_path, "--context", "numpy", "--data", ".")) == 100
