"""A peer in a process of its own, which times one round whenever it is asked."""

import contextlib
import json
import os
import subprocess
import sys


@contextlib.contextmanager
def peer_timer(python, module, *arguments):
    """A timer for `main`'s `make_timer(*arguments)` in `module`, once that has warmed up."""
    command = [python, "-m", module, "--serve", json.dumps(arguments)]
    with subprocess.Popen(
        command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as peer:

        def time_round():
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline() or sys.exit("the peer failed; its error is above"))

        time_round()  # Its compiler must be done before either side is timed.
        yield time_round


def run(main, make_timer):
    """Run a benchmark's `main`, or in the peer's process answer each line with a step's seconds."""
    if sys.argv[1:2] != ["--serve"]:
        return main()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    time_round = make_timer(*json.loads(sys.argv[2]))
    for _ in sys.stdin:
        print(time_round(), file=answers, flush=True)
