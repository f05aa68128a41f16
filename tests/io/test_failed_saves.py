"""Every kind of file survives a save that the system stops half way."""

import contextlib
import os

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
    with pytest.raises(Exception, match="too large"), files_limited_to(len(old) // 2):
        SAVES[name](path, run, x, y)
    assert path.read_bytes() == old
    assert os.listdir(tmp_path) == [name]
