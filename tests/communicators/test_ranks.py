"""Real MPI jobs, on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
MPIEXEC = shutil.which("mpiexec", path=SEARCH_PATH)
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")


def launch(ranks, *programs):
    command = [sys.executable, "-m", "tests.communicators.programs", *programs]
    job = subprocess.run(
        [MPIEXEC, "-n", str(ranks), *command],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        env=os.environ | {"MPIEXEC_TIMEOUT": "240"},  # It then ends the ranks too.
    )
    assert "TIMED OUT" not in (job.stdout + job.stderr).upper(), job.stderr
    return job


@pytest.mark.parametrize(
    ("ranks", "programs"),
    [
        (
            2,
            "collectives mismatches overlap training native_training threads caught_exit "
            "short_counts",
        ),
        (3, "collectives groups second_order scaled_callback uneven_ends"),
        pytest.param(
            4,
            "collectives groups training second_order scaled_callback short_counts uneven_ends",
            marks=pytest.mark.slow,
        ),
        pytest.param(2, "over_2_gib", marks=pytest.mark.slow),
    ],
    ids=["2", "3", "4", "large"],
)
def test_ranks_agree_with_one_process(ranks, programs):
    job = launch(ranks, *programs.split())
    assert job.returncode == 0, job.stderr
    assert job.stdout.count(" passed") == ranks * len(programs.split())


@pytest.mark.parametrize("program", ["failure", "failure_before_joining"])
def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(program):
    job = launch(2, program)
    assert job.returncode != 0
    assert "Rank 1 of 2 failed:\nTraceback" in job.stderr
    assert "OSError: the disk is full" in job.stderr
    assert "passed" not in job.stdout


@pytest.mark.parametrize("program", ["early_exit", "raised_exit"])
def test_an_exit_with_an_error_on_one_rank_ends_the_job(program):
    job = launch(2, program)
    assert job.returncode != 0 and "error: no such folder" in job.stderr
    assert "passed" not in job.stdout


def test_a_rank_that_takes_fewer_steps_ends_the_job():
    job = launch(2, "fewer_steps")
    assert job.returncode != 0
    assert "Rank 1 of 2 has exited while other ranks wait for it" in job.stderr
