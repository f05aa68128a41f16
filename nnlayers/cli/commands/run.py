"""Run a script that imports nnabla, unchanged, on nnlayers."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path

from nnlayers import compat
from nnlayers.compat.old_numpy import advice_on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # One list, so that argparse leaves everything after the script to the script, `--` included.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.usage = "%(prog)s SCRIPT [ARGS]"


def run(args: argparse.Namespace) -> int:
    if not args.command or not os.path.isfile(args.command[0]):
        problem = f"no file {args.command[0]!r}" if args.command else "give a script to run"
        print(f"nnlayers run: {problem}", file=sys.stderr)
        return 2
    compat.install()
    # The shims serve the Python processes that the script starts.
    shims = str(Path(compat.__file__).with_name("shims"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [shims, os.getenv("PYTHONPATH")]))
    sys.argv = args.command
    sys.path[:0] = [str(Path(args.command[0]).resolve().parent), shims]
    try:
        runpy.run_path(args.command[0], run_name="__main__")
    except Exception as error:
        if advice := advice_on(error):
            error.add_note(advice)
        raise
    return 0
