"""Small networks that the planner's tests share, so that they share compiled kernels too."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close


class Net:
    """Two layers and a solver. `how` is "compiled", "loop", or "stepwise" for no plan at all."""

    def __init__(self, how="compiled", solver=S.Momentum, **options):
        nn.clear_parameters()
        nn.seed(0)
        self.how, self.rng = how, np.random.default_rng(0)
        self.x = nn.Variable((4, 3))
        self.hidden = F.tanh(PF.affine(self.x, 5, name="first"))
        self.y = PF.affine(self.hidden, 2, name="second")
        self.loss = F.mean((self.y - 1) ** 2)
        self.parameters = nn.get_parameters()
        self.w = self.parameters["first/affine/W"]
        self.solver = solver(0.1)
        self.solver.set_parameters(self.parameters)
        self.step = nn.compile(self.loss, solver=self.solver, **options)
        self.feed()

    def feed(self):
        self.x.d = self.rng.standard_normal(self.x.shape, np.float32)

    def forward(self):
        hook = (lambda node: None) if self.how == "stepwise" else None
        self.loss.forward(clear_no_need_grad=True, function_pre_hook=hook)

    def finish(self):
        self.solver.zero_grad()
        self.loss.backward(clear_buffer=self.how == "loop")
        self.solver.update()

    def run(self):
        if self.how == "compiled":
            self.step()
        else:
            self.forward()
            self.finish()

    def train(self, steps=4):
        """Four steps are enough for every kind of plan to be replayed."""
        for _ in range(steps):
            self.feed()
            self.run()
        return self

    def observe(self):
        return [v.data.get_data("r").copy() for v in (self.loss, *self.parameters.values())]


def assert_as_stepwise(script, how, **options):
    """`script(net)` leaves the same loss and parameters as it does on the reference, unplanned."""
    net = Net(how, **options)
    script(net)
    with nn.context_scope(get_extension_context("numpy")):
        reference = Net("stepwise", **options)
        script(reference)
    for have, want in zip(net.observe(), reference.observe(), strict=True):
        assert_close(have, want)
