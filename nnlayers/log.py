"""The logger through which monitors report. It prints to standard output in nnabla's form."""

import logging
import sys


class _StandardOutput(logging.Handler):
    """Looks `sys.stdout` up each time, since notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stdout, flush=True)


_handler = _StandardOutput()
_handler.setFormatter(logging.Formatter("%(asctime)s [%(name)s][%(levelname)s]: %(message)s"))
logger = logging.getLogger("nnlayers")
logger.setLevel(logging.INFO)
logger.addHandler(_handler)
logger.propagate = False
