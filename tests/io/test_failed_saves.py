"""Saves that the system stops half way, and mounts that refuse a step of them."""

import contextlib
import errno
import os
import stat
import subprocess
import sys

import pytest

import nnlayers as nn
import nnlayers.parametric_functions as PF
from nnlayers.io.nnp import save
from tests.io.training import Run

resource = pytest.importorskip("resource")


def save_network(path, x, y):
    network = {"name": "net", "batch_size": 4, "outputs": {"y": y}, "names": {"x": x}}
    save(path, {"networks": [network]})


SAVES = {
    "weights.safetensors": lambda path, run, x, y: nn.save_parameters(path),
    "weights.h5": lambda path, run, x, y: nn.save_parameters(path),
    "weights.protobuf": lambda path, run, x, y: nn.save_parameters(path),
    "solver.h5": lambda path, run, x, y: run.solver.save_states(path),
    "solver.protobuf": lambda path, run, x, y: run.solver.save_states(path),
    "run.safetensors": lambda path, run, x, y: nn.save_checkpoint(path, **run.parts),
    "net.nnp": lambda path, run, x, y: save_network(path, x, y),
    "net.onnx": lambda path, run, x, y: nn.export_onnx(path, {"x": x}, {"y": y}),
}


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", SAVES)
def test_a_save_that_runs_out_of_room_keeps_the_old_file(tmp_path, name):
    run, path, x = Run().train(1), tmp_path / name, nn.Variable((4, 6))
    y = PF.affine(x, 8, name="first")
    SAVES[name](path, run, x, y)
    old = path.read_bytes()
    run.train(1)
    with pytest.raises(OSError, match="too large"), files_limited_to(len(old) // 2):
        SAVES[name](path, run, x, y)
    assert path.read_bytes() == old
    assert os.listdir(tmp_path) == [name]


# HDF5 holds small arrays back and writes large ones at once, so both must meet the full disk.
FULL_DISK = """
import os, resource
import nnlayers as nn, nnlayers.parametric_functions as PF, nnlayers.solvers as S
from nnlayers.io.nnp import save

y = x = nn.Variable((1, 100))
for i, width in enumerate([100, 100, 300, 300, 100]):
    y = PF.affine(y, width, name=str(i))
solver = S.Adam()
solver.set_parameters(nn.get_parameters())
network = {"name": "net", "batch_size": 1, "outputs": {"y": y}, "names": {"x": x}}
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for room in range(600_000, 0, -99_999):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    for write in (
        lambda: nn.save_parameters("a.h5"),
        lambda: solver.save_states("a.h5"),
        lambda: save("a.nnp", {"networks": [network]}),
    ):
        try:
            write()
        except OSError as error:
            print(error.errno, os.listdir())
"""


def test_hdf5_on_a_full_disk_raises_and_the_process_lives(tmp_path):
    command = [sys.executable, "-c", FULL_DISK]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.splitlines() == [f"{errno.EFBIG} []"] * 21


def refuse(monkeypatch, call, code, applies=lambda target: True):
    """Make `os.<call>` fail, and return the list of its failed calls."""
    real, refused = getattr(os, call), []

    def mock(target, *args, **kwargs):
        if applies(target):
            refused.append(target)
            raise OSError(code, os.strerror(code))
        return real(target, *args, **kwargs)

    monkeypatch.setattr(os, call, mock)
    return refused


def is_folder(target):
    return stat.S_ISDIR(os.stat(target).st_mode)


@pytest.mark.parametrize(
    "refusal",
    [
        ("chmod", errno.EPERM),
        ("chmod", errno.ENOTSUP),
        ("fsync", errno.EINVAL, is_folder),
        ("fsync", errno.ENOSYS),
        ("listdir", errno.EACCES),
    ],
)
def test_a_mount_that_refuses_a_step_still_gets_the_checkpoint(tmp_path, monkeypatch, refusal):
    (path := tmp_path / "run.safetensors").write_text("old")
    refused = refuse(monkeypatch, *refusal)
    nn.save_checkpoint(path, extra={"step": 2})
    monkeypatch.undo()
    assert refused
    assert nn.load_checkpoint(path) == {"step": 2}
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_data_that_does_not_reach_the_disk_keeps_the_old_file(tmp_path, monkeypatch, code):
    (path := tmp_path / "run.safetensors").write_text("old")
    refuse(monkeypatch, "fsync", code)
    with pytest.raises(OSError, match=os.strerror(code)):
        nn.save_checkpoint(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("target", ["sys.argv[1]", "open(sys.argv[1], 'wb', buffering=0)"])
def test_a_forked_child_that_exits_leaves_its_parents_save_alone(tmp_path, target):
    script = f"""
import os, sys
from nnlayers.io.files import atomic_write
with atomic_write({target}) as scratch:
    scratch.write_text("whole")
    if os.fork() == 0:
        sys.exit()
    os.wait()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "whole"}
