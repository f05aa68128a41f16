"""A variational autoencoder. With --sample, the graph draws its own noise."""

import sys

import nnabla as nn
import nnabla.functions as F
import nnabla.initializer as I
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np

BATCH, LATENT = 8, 2
rng = np.random.RandomState(0)
sampling = "--sample" in sys.argv
if sampling:
    nn.seed(0)


@PF.parametric_function_api("dense")
def dense(x, units, fix_parameters=False):
    """An affine layer and its activation."""
    sigma = I.calc_normal_std_he_forward(x.size // BATCH, units)
    return F.elu(PF.affine(x, units, w_init=I.NormalInitializer(sigma)))


x = nn.Variable((BATCH, 1, 3, 3))
noise = F.randn(shape=(BATCH, LATENT)) if sampling else nn.Variable((BATCH, LATENT))
target = F.greater_equal_scalar(x, 128)
h = dense(x / 256.0, 12, name="encoder")
mu, logvar = PF.affine(h, LATENT, name="mu"), PF.affine(h, LATENT, name="logvar")
h = dense(mu + F.exp(0.5 * logvar) * noise, 12, name="decoder")
logits = PF.affine(h, (1, 3, 3), name="pixels")
likelihood = F.sum(F.sigmoid_cross_entropy(logits, target), axis=(1, 2, 3))
divergence = -0.5 * F.sum(1.0 + logvar - mu**2 - F.exp(logvar), axis=1)
loss = F.mean(likelihood + divergence)

solver = S.Adam(0.02)
solver.set_parameters(nn.get_parameters())
for _ in range(12):
    x.d = rng.randint(0, 160, x.shape).astype(np.uint8)
    if not sampling:
        noise.d = rng.randn(*noise.shape)
    solver.zero_grad()
    loss.forward(clear_no_need_grad=True)
    loss.backward(clear_buffer=True)
    solver.update()
    print("loss", loss.d)
