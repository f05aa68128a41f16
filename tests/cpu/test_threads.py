import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import machine
from tests.cpu import process

pooled = pytest.mark.skipif(
    sys.platform != "linux" or machine.thread_count() < 2, reason="needs Linux and two threads"
)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("asked", "cores", "quotas", "expected"),
    [
        ("", 6, [], 6),
        ("3", 6, [], 3),
        (" 4,2", 6, [], 4),
        ("64", 6, [], 6),
        ("0", 6, [], 6),
        ("many", 6, [8, 2], 2),
    ],
)
def test_the_least_limit_counts(asked, cores, quotas, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(machine, "quotas", lambda *_: quotas)
    assert machine.thread_count.__wrapped__() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, set()),
        ({"cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/b/cpu.max": "5 10"}, {3, 1}),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, {2}),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, set()),
    ],
)
def test_quotas_of_both_cgroup_versions(files, expected, tmp_path):
    write_files(tmp_path, files | {"membership": "0::/a/b"})
    assert set(machine.quotas(tmp_path, tmp_path / "membership")) == expected


@pytest.mark.parametrize(
    ("files", "mask", "expected"),
    [
        ({}, 64, 16),
        ({}, 16, 16),  # The launcher has bound each rank to its share.
        ({"cpu.max": "800000 100000"}, 64, 2),
        ({"cpu.max": "200000 100000"}, 64, 1),
        ({"cpuset.cpus.effective": "0-9,20,22"}, 12, 3),
        ({"cpuset/cpuset.effective_cpus": "4-11"}, 8, 2),
    ],
)
def test_four_ranks_divide_their_container(files, mask, expected, tmp_path, monkeypatch):
    write_files(tmp_path, files)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(mask), raising=False)
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    assert machine.thread_count.__wrapped__() == expected


@pooled
def test_workers_start_sleep_when_idle_and_start_again_after_fork():
    script = """
        def states():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return [open(f"/proc/self/task/{i}/stat").read().split()[2] for i in others]

        _, run = sum_of_squares(1 << 20)
        assert states() == []
        run()
        while states() != ["S"]:
            time.sleep(0.01)
        if os.fork() == 0:
            run()
            os._exit(len(states()))
        run()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert process.run(script, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)[0] == ["1"]


@pooled
def test_one_allowed_core_starts_no_thread():
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        sum_of_squares(1 << 20)[1]()
        print(len(os.listdir("/proc/self/task")))
    """
    assert process.run(script, OPENBLAS_NUM_THREADS=1)[0] == ["1"]


def test_python_threads_run_steps_at_the_same_time():
    def repeat(value):
        x = nn.Variable((1 << 18,))
        y = F.sum(x + 1)
        step = nn.compile(y)
        for i in range(50):
            x.d = value + i % 2
            step()
            np.testing.assert_equal(y.d, x.size * (value + i % 2 + 1))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(repeat, range(3)))


def test_ctrl_c_stops_a_long_step_and_the_next_one_works():
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = nn.Variable((1 << 22,))
        y = F.sum(F.exp(F.reshape(x, (-1, 1)) * x))  # Most of an hour in one stage.
        step = nn.compile(y)
        step.dump()
        try:
            print("started", flush=True)
            step()
        except KeyboardInterrupt:
            sum_of_squares(1 << 20)[1]()
            print("stopped")
    """
    arguments = {"env": process.environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(process.command(script), **arguments) as child:
        try:
            assert child.stdout.readline() == "started\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "stopped\n"
        finally:
            child.kill()
