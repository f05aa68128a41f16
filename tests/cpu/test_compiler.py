import shlex
import subprocess

import pytest

from nnlayers.cpu import compiler
from tests.cpu import process

TWO_PLANS = """
    for size in (5, 7):
        step, run = sum_of_squares(size)
        run()
    print("native" if is_native(step) else "numpy")
"""
WITHOUT_ZIG = "\n    sys.modules['ziglang'] = None"


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def counted(tmp_path):
    """The variables for an empty cache and a compiler that logs, and the number of its calls."""
    log = tmp_path / "log"
    log.touch()
    cc = program(tmp_path / "cc", f'echo >> {log}; exec {shlex.join(compiler.command())} "$@"')
    return {"CC": cc, "NNLAYERS_CACHE": tmp_path / "cache"}, lambda: len(log.read_text())


def test_without_a_compiler_one_line_says_what_to_install(tmp_path):
    printed, (line,) = process.run(WITHOUT_ZIG + TWO_PLANS, PATH=tmp_path, CC=None)
    assert printed == ["numpy"]
    assert "no C compiler" in line and "nnlayers[cc]" in line


def test_on_windows_one_line_names_wsl_and_no_compiler():
    on_windows = """
    import types
    from nnlayers.cpu import compiler
    compiler.sys = types.SimpleNamespace(platform="win32")"""
    printed, (line,) = process.run(on_windows + TWO_PLANS, CC="gcc")
    assert printed == ["numpy"]
    assert "running on NumPy" in line and "WSL" in line and "install" not in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo 'In file x' >&2; echo 'error: no room' >&2; exit 1", "error: no room"),
        ('for last; do :; done; echo rubbish > "$last"', "cannot be built here"),
    ],
)
def test_a_failing_compiler_is_named_in_one_line(text, cause, tmp_path):
    cc = program(tmp_path / "cc", text)
    printed, (line,) = process.run(TWO_PLANS, CC=cc, NNLAYERS_CACHE=tmp_path / "cache")
    assert printed == ["numpy"]
    assert cause in line and "to get native speed" in line


@pytest.mark.parametrize("value", ["no-such-compiler -O2", "gcc '"])
def test_a_wrong_cc_is_named(value, monkeypatch):
    monkeypatch.setenv("CC", value)
    with pytest.raises(RuntimeError, match=r"CC (names no-such-compiler|is not a command)"):
        compiler.commands.__wrapped__()


def test_an_unwritable_cache_costs_one_line(tmp_path):
    (tmp_path / "file").touch()
    printed, (line,) = process.run(TWO_PLANS, NNLAYERS_CACHE=tmp_path / "file" / "cache")
    assert printed == ["native"]
    assert "NNLAYERS_CACHE" in line


def test_the_cache_is_shared_reused_and_mended(counted):
    variables, calls = counted
    racing = [
        subprocess.Popen(process.command(TWO_PLANS), env=process.environment(**variables))
        for _ in range(2)
    ]
    assert [racer.wait() for racer in racing] == [0, 0]
    cold = calls()
    assert process.run(TWO_PLANS, **variables) == (["native"], [])
    assert calls() == cold > 0

    for entry in variables["NNLAYERS_CACHE"].iterdir():
        if entry.stat().st_size > 1000:
            entry.write_bytes(entry.read_bytes()[:500])
    assert process.run(TWO_PLANS, **variables) == (["native"], [])
    assert calls() > cold


def test_only_work_that_repeats_is_compiled(counted):
    variables, calls = counted
    script = """
        x = nn.Variable.from_numpy_array(np.full(1 << 20, 3, np.float32))
        y = x * x
        for _ in range({}):
            y.forward()
            assert (y.d == 9).all()
    """
    process.run(script.format(2), **variables)
    assert calls() == 0
    process.run(script.format(6), **variables)
    assert calls() > 0


@pytest.mark.slow
def test_ziglang_stands_in_for_a_system_compiler_that_fails(tmp_path):
    pytest.importorskip("ziglang")
    program(tmp_path / "cc", "exit 1")
    found = process.run(TWO_PLANS, PATH=tmp_path, CC=None, NNLAYERS_CACHE=tmp_path / "cache")
    assert found == (["native"], [])
