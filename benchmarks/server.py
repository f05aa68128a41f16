"""One side of a comparison in a process of its own, which works only when it is asked."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

#: With these, malloc keeps freed memory, which makes the peers faster on a CPU.
_KEEP_MEMORY = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 32))


class Server:
    """`serve(*arguments)` in `module` gives a function, and calling this calls that one.

    A peer names the `peer_python` that has its framework. Arguments and results travel as JSON.
    """

    def __init__(self, module, *arguments, peer_python=None, **environment):
        self._name = "the peer" if peer_python else "our side"
        paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._process = subprocess.Popen(
            [peer_python or sys.executable, "-m", __name__, module, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (_KEEP_MEMORY if peer_python else {}) | environment,
        )

    def __call__(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        return json.loads(answer or sys.exit(f"{self._name} failed; its error is above"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def main():
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)  # Compilers print too.
    answer = importlib.import_module(sys.argv[1]).serve(*json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
