"""A GAN whose two solvers meet at an unlinked variable."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solver as S
import numpy as np

BATCH, MAPS = 6, 8
rng = np.random.RandomState(0)


def generator(z):
    with nn.parameter_scope("gen"):
        h = PF.deconvolution(z, MAPS, (2, 2), with_bias=False, name="up1")
        h = F.elu(PF.batch_normalization(h, name="up1"))
        h = PF.deconvolution(h, MAPS / 2, (4, 4), pad=(1, 1), stride=(2, 2), name="up2")
        return F.tanh(PF.convolution(F.elu(h), 1, (3, 3), pad=(1, 1), name="out"))


def discriminator(x):
    with nn.parameter_scope("dis"):
        h = PF.convolution(x, MAPS // 2, (3, 3), pad=(1, 1), with_bias=False)
        h = F.average_pooling(F.leaky_relu(PF.batch_normalization(h), 0.2), (2, 2))
        return PF.affine(h, 1)


def loss_against(logits, target):
    return F.mean(F.sigmoid_cross_entropy(logits, F.constant(target, logits.shape)))


z, x = nn.Variable([BATCH, 3, 1, 1]), nn.Variable([BATCH, 1, 4, 4])
fake = generator(z)
fake.persistent = True
loss_gen = loss_against(discriminator(fake), 1)
fake_dis = fake.get_unlinked_variable(need_grad=True)
loss_dis = loss_against(discriminator(fake_dis), 0)
loss_dis += loss_against(discriminator(x), 1)

solvers = {"gen": S.Adam(0.01, beta1=0.5), "dis": S.Adam(0.01, beta1=0.5)}
for scope, solver in solvers.items():
    with nn.parameter_scope(scope):
        solver.set_parameters(nn.get_parameters())

for _ in range(10):
    z.d, x.d = rng.randn(*z.shape), np.tanh(rng.randn(*x.shape) + 1)
    for solver, loss in ((solvers["gen"], loss_gen), (solvers["dis"], loss_dis)):
        solver.zero_grad()
        loss.forward(clear_no_need_grad=True)
        loss.backward(clear_buffer=True)
        solver.weight_decay(1e-4)
        solver.update()
    print("loss", loss_gen.d, loss_dis.d, fake.d.std())
