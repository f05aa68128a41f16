"""A process that forks while another of its threads is at work."""

import shlex
import sys

import pytest

from nnlayers.cpu import compiler
from tests.cpu import process

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
_PRELUDE = """
        import signal, threading

        def in_child(work):
            '''The child ends as a script does, with its exit handlers.'''
            if not (child := os.fork()):
                signal.alarm(60)
                work()
                sys.exit()
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def run(script, **variables):
    return process.run(_PRELUDE + script, PYTHONWARNINGS="ignore::DeprecationWarning", **variables)


def test_both_processes_finish_a_compile_that_the_fork_interrupts(tmp_path):
    started, resume = (tmp_path / name for name in ("started", "resume"))
    cc = tmp_path / "cc"
    cc.write_text(
        f"#!/bin/sh\nif mkdir {started}; then until [ -e {resume} ]; do sleep 0.01; done; fi\n"
        f'exec {shlex.join(compiler.command())} "$@"\n'
    )
    cc.chmod(0o755)
    script = f"""
        step, check = sum_of_squares(7)
        thread = threading.Thread(target=check)
        thread.start()
        while not os.path.exists("{started}"):
            time.sleep(0.01)
        in_child(lambda: sum_of_squares(5)[1]())
        os.mkdir("{resume}")
        thread.join()
        print(is_native(step))
    """
    assert run(script, CC=cc, NNLAYERS_CACHE=tmp_path / "cache") == (["0", "True"], [])


def test_a_child_computes_a_cached_property_that_its_parent_is_computing():
    script = """
        from nnlayers.cpu import compiler, library

        inside, resume = threading.Event(), threading.Event()

        def included(text):
            if text == "slow":
                inside.set()
                resume.wait()

        compiler.included = included
        threading.Thread(target=lambda: library.Unit("slow", ()).name).start()
        inside.wait()
        in_child(lambda: library.Unit("other", ()).name)
        resume.set()
    """
    assert run(script) == (["0"], [])


def test_a_fork_waits_for_postponed_work_in_other_threads_only():
    script = """
        from nnlayers import forks

        inside, done = threading.Event(), []

        def work():
            with forks.postponed():
                inside.set()
                time.sleep(0.2)
                done.append("done")

        threading.Thread(target=work).start()
        inside.wait()
        with forks.postponed():
            in_child(lambda: print(*done))
    """
    assert run(script) == (["done", "0"], [])


def test_a_child_starts_its_own_threads_for_nvrtc(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    script = """
        from nnlayers.cuda.compiler import start_compiling

        start_compiling("// parent", "sm_75").result()
        time.sleep(0.05)  # The pool now counts on an idle thread.
        in_child(lambda: start_compiling("// child", "sm_75").result())
    """
    assert run(script, NNLAYERS_CACHE=tmp_path) == (["0"], [])


@pytest.mark.parametrize(
    "busy",
    [
        "expression._interning",
        "plans._plans._lock",
        "plans.collector_paused()",
        "importing_the_extension()",
    ],
)
def test_a_child_plans_whatever_its_parent_was_doing(busy):
    script = f"""
        import contextlib, gc, types
        from nnlayers.graph.extension import load_extension
        from nnlayers.ir import expression
        from nnlayers.runtime import plans

        inside, resume = threading.Event(), threading.Event()

        def pause_import(name, *_):
            if name == "nnlayers.cpu.library":
                inside.set()
                time.sleep(0.2)

        @contextlib.contextmanager
        def importing_the_extension():
            sys.meta_path.insert(0, types.SimpleNamespace(find_spec=pause_import))
            yield load_extension("cpu")

        def work():
            with {busy}:
                inside.set()
                resume.wait()

        threading.Thread(target=work).start()
        inside.wait()
        in_child(lambda: (sum_of_squares(5)[1](), print(gc.isenabled())))
        resume.set()
    """
    assert run(script) == (["True", "0"], [])
