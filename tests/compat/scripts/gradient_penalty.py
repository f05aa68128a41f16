"""A Wasserstein critic with a gradient penalty, trained on a static and then a dynamic graph."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np

SHAPE = (4, 2, 4, 4)
rng = np.random.RandomState(0)


def critic(x):
    h = PF.convolution(x, 3, (3, 3), pad=(1, 1), stride=(2, 2), name="first")
    h = F.leaky_relu(PF.layer_normalization(h), 0.2)
    return PF.affine(F.tanh(h), 1, with_bias=False)


def objective(real, fake, share):
    mixed = share * real + (1 - share) * fake
    mixed.need_grad = True
    (slope,) = nn.grad([critic(mixed)], [mixed])
    penalty = F.mean((F.sum(slope**2, axis=[1, 2, 3]) ** 0.5 - 1) ** 2).apply(persistent=True)
    return F.mean(critic(fake)) - F.mean(critic(real)) + 10 * penalty, penalty


def batch():
    return rng.randn(*SHAPE) + 1, rng.randn(*SHAPE), rng.rand(SHAPE[0], 1, 1, 1)


real, fake, share = nn.Variable(SHAPE), nn.Variable(SHAPE), nn.Variable((SHAPE[0], 1, 1, 1))
loss, penalty = objective(real, fake, share)
solver = S.RMSprop(0.005)
solver.set_parameters(nn.get_parameters())
for step in range(10):
    if step < 7:
        real.d, fake.d, share.d = batch()
        loss.forward(clear_no_need_grad=True)
    else:
        with nn.auto_forward():
            loss, penalty = objective(*map(nn.Variable.from_numpy_array, batch()))
    solver.zero_grad()
    loss.backward(clear_buffer=True)
    solver.update()
    print("loss", loss.d, penalty.d)
