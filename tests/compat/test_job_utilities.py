"""The helpers with which a script finds its ranks and reports its progress."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from nnabla.utils import communicator_util
from nnabla.utils.progress import configure_progress, progress

from nnlayers.communicators import launch
from nnlayers.compat import progress as progress_module
from tests.communicators.test_ranks import MPIEXEC

ON_EACH_RANK = """
import sys, numpy as np, nnabla as nn
from nnabla.utils.communicator_util import *
comm = create_communicator(extension_module="cpu")
total = nn.NdArray.from_numpy_array(np.float32([comm.rank + 1]))
current_communicator().all_reduce(total)
sys.stdout.write(f"{comm.rank} {single_or_rankzero()} {total.data[0]}\\n")
"""


def test_a_lone_process_has_no_communicator():
    assert communicator_util.create_communicator() is None
    assert communicator_util.current_communicator() is None
    assert communicator_util.single_or_rankzero()


@pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")
def test_ranks_share_a_communicator(tmp_path):
    (script := tmp_path / "ranks.py").write_text(ON_EACH_RANK)
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "nnlayers", "run", script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert sorted(job.stdout.splitlines()) == ["0 True 3.0", "1 False 3.0"], job.stderr


def test_a_failure_to_join_may_be_ignored(monkeypatch, capsys):
    def missing():
        raise ImportError("no mpi4py")

    monkeypatch.setattr(launch, "is_launched", lambda: True)
    monkeypatch.setattr(launch, "mpi", missing)
    with pytest.raises(ImportError):
        communicator_util.create_communicator(extension_module="cpu")
    assert communicator_util.create_communicator(True, "cpu") is None
    assert "no mpi4py" in capsys.readouterr().out


def test_progress_reaches_the_callback_and_once_a_second_the_file(tmp_path, monkeypatch):
    clock, calls, texts, file = iter([0, 0, 0.5, 1.5, 1.6]), [], [], tmp_path / "progress.txt"
    monkeypatch.setattr(progress_module, "_listeners", progress_module._Listeners())
    monkeypatch.setattr(progress_module, "time", SimpleNamespace(monotonic=clock.__next__))
    configure_progress(file, lambda *report: calls.append(report))
    reports = [("Train", 0.125), ("Train", 0.25), ("Train", 0.5), (None, 0)]
    for report in reports:
        progress(*report)
        texts.append(file.read_text())
    assert calls == [(None, 0), *reports]
    assert texts == ["Train (12.50%)", "Train (12.50%)", "Train (50.00%)", ""]
