"""A small run with every kind of state. `python -m tests.io.training PATH STEPS` resumes it."""

import sys
from pathlib import Path

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context

ROWS = np.sin(np.arange(66, dtype=np.float32)).reshape(11, 6)


class Run:
    def __init__(self, solver=None, **options):
        nn.clear_parameters()
        self.rows = nn.data.ArrayIterator([ROWS], 4, shuffle=True, seed=5)
        self.targets = nn.data.data_iterator_simple(lambda i: (ROWS[i, :2],), 11, 4, shuffle=True)
        self.target = nn.Variable((4, 2))
        h = PF.batch_normalization(PF.affine(*self.rows.as_variables(), 8, name="first"))
        h = F.dropout(F.dropout(F.tanh(h), 0.2), 0.2, seed=7)
        self.loss = F.mean((PF.affine(h, 2, name="second") - self.target) ** 2)
        self.solver = solver or S.Adam(0.01)
        self.solver.set_parameters(nn.get_parameters())
        self.step = nn.compile(self.loss, solver=self.solver, **options)
        self.parts = {"solvers": [self.solver], "iterators": [self.rows, self.targets]}

    def train(self, steps):
        for _ in range(steps):
            self.rows.advance()
            self.target.d = self.targets.next()[0] + np.float32(np.random.rand())
            self.step()
            self.solver.set_learning_rate(self.solver.learning_rate() * 0.999)
        return self


def weights():
    return {name: w.d.tobytes() for name, w in nn.get_parameters(grad_only=False).items()}


def main(path, steps):
    nn.set_default_context(get_extension_context("numpy"))
    nn.seed(0)
    np.random.seed(0)
    run = Run()
    done = nn.load_checkpoint(path, **run.parts)["done"] if path.exists() else 0
    for step in range(done, steps):
        run.train(1)
        if step == done:
            print("running", flush=True)
        nn.save_checkpoint(path, **run.parts, extra={"done": step + 1})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
