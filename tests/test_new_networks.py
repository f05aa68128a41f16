"""Three networks written from the manual alone, each trained until it has learned."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context

FLOAT = [("cpu", "float"), ("gpu", "float"), ("cudnn", "float")]
BFLOAT16 = [("gpu", "bfloat16"), ("cudnn", "bfloat16")]


@pytest.fixture
def device(request):
    """Make one of FLOAT or BFLOAT16 the default context."""
    name, type_config = request.param
    context = get_extension_context("cpu") if name == "cpu" else request.getfixturevalue(name)
    nn.set_default_context(context.replace(type_config=type_config))


def on(devices):
    return pytest.mark.parametrize("device", devices, indirect=True, ids="-".join)


def compiled(loss, solver):
    return nn.compile(loss, solver=solver)


def plain_loop(loss, solver):
    def step():
        loss.forward(clear_no_need_grad=True)
        solver.zero_grad()
        loss.backward(clear_buffer=True)
        solver.update()

    return step


both_loops = pytest.mark.parametrize("make_step", [compiled, plain_loop])


def adam(scope, *settings):
    solver = S.Adam(*settings)
    with nn.parameter_scope(scope):
        solver.set_parameters(nn.get_parameters())
    return solver


def evaluate(y):
    y.forward(clear_buffer=True)
    return y.d.astype(np.float32)


def discs(rng, count, size, wander):
    """Masks of one disc each, whose centre is up to `wander` pixels from the middle."""
    rows, columns = np.mgrid[:size, :size] - (size - 1) / 2
    row, column = rng.uniform(-wander, wander, (2, count, 1, 1, 1))
    radius = rng.uniform(0.2, 0.35, (count, 1, 1, 1)) * size
    return (np.hypot(rows - row, columns - column) < radius).astype(np.float32)


def unet(image, training):
    def block(h, maps, name):
        with nn.parameter_scope(name):
            h = PF.convolution(h, maps, (3, 3), pad=(1, 1), with_bias=False)
            return F.relu(PF.batch_normalization(h, batch_stat=training))

    with nn.parameter_scope("unet"):
        fine = block(image, 8, "fine")
        middle = block(F.max_pooling(fine, (2, 2)), 8, "middle")
        coarse = block(F.max_pooling(middle, (2, 2)), 8, "coarse")
        h = block(F.concatenate(F.unpooling(coarse, (2, 2)), middle, axis=1), 8, "up")
        h = PF.deconvolution(h, 8, (2, 2), stride=(2, 2), name="widen")
        return PF.convolution(F.concatenate(h, fine, axis=1), 1, (1, 1), name="logits")


@on(FLOAT + BFLOAT16)
@both_loops
def test_unet_finds_discs_in_noise(device, make_step):
    rng = np.random.default_rng(0)

    def batch():
        masks = discs(rng, 8, size=16, wander=4)
        return masks + 0.7 * rng.standard_normal(masks.shape, np.float32), masks

    image, mask = nn.Variable((8, 1, 16, 16)), nn.Variable((8, 1, 16, 16))
    loss = F.mean(F.sigmoid_cross_entropy(unet(image, training=True), mask))
    step = make_step(loss, adam("unet", 0.02))
    for _ in range(100):
        image.d, mask.d = batch()
        step()

    image.d, truth = batch()
    found = evaluate(unet(image, training=False)) > 0
    # A threshold on each pixel reaches about 0.45.
    overlap = np.logical_and(found, truth).sum() / np.logical_or(found, truth).sum()
    assert overlap > 0.75


def generator(count):
    with nn.parameter_scope("generator"):
        h = F.relu(PF.affine(F.randn(shape=(count, 4)), (8, 4, 4), name="project"))
        return PF.deconvolution(h, 1, (4, 4), pad=(1, 1), stride=(2, 2), name="widen")


def critic(image):
    with nn.parameter_scope("critic"):
        h = PF.convolution(image, 8, (4, 4), pad=(1, 1), stride=(2, 2), name="first")
        h = PF.convolution(F.leaky_relu(h, 0.2), 16, (3, 3), name="second")
        return PF.affine(F.leaky_relu(h, 0.2), 1, name="score")


@on(FLOAT + BFLOAT16)
# The test of Poisson's equation also takes higher derivatives through the plain loop.
@pytest.mark.parametrize("make_step", [compiled, pytest.param(plain_loop, marks=pytest.mark.slow)])
def test_gan_with_a_gradient_penalty_draws_discs(device, make_step):
    rng = np.random.default_rng(0)
    real = nn.Variable((16, 1, 8, 8))
    fake = generator(16)
    share = F.rand(shape=(16, 1, 1, 1))
    between = share * real + (1 - share) * fake
    (slope,) = nn.grad([critic(between)], [between])
    steepness = F.sum(slope**2, axis=(1, 2, 3)) ** 0.5
    penalty = F.mean((steepness - 1) ** 2)
    critic_loss = F.mean(critic(fake)) - F.mean(critic(real)) + 10 * penalty
    generator_loss = -F.mean(critic(fake))
    solvers = adam("critic", 0.005, 0.5, 0.9), adam("generator", 0.002, 0.5, 0.9)
    critic_step, generator_step = map(make_step, (critic_loss, generator_loss), solvers)

    for _ in range(200):
        for _ in range(3):
            real.d = discs(rng, 16, size=8, wander=0.5)
            critic_step()
        generator_step()

    wanted = discs(rng, 1000, size=8, wander=0.5).mean(axis=0)
    drawn = np.mean([evaluate(fake) for _ in range(16)], axis=(0, 1))
    assert np.mean((drawn - wanted) ** 2) < 0.15 * wanted.var()
    assert abs(np.mean([evaluate(steepness) for _ in range(16)]) - 1) < 0.25


def field(points):
    with nn.parameter_scope("field"):
        h = F.tanh(PF.affine(points, 24, name="first"))
        h = F.tanh(PF.affine(h, 24, name="second"))
        return PF.affine(h, 1, name="value")


# bfloat16 has too few digits for the residual of a differential equation.
@on(FLOAT)
@both_loops
def test_physics_informed_net_solves_poissons_equation(device, make_step):
    """On [-1, 1]², the Laplacian of u is -π²/2 cos(πx/2) cos(πy/2), and u is 0 at the edge."""
    x, y = (F.rand(-1, 1, (64, 1)).apply(need_grad=True) for _ in range(2))
    u_x, u_y = nn.grad([field(F.concatenate(x, y, axis=1))], [x, y])
    (u_xx,), (u_yy,) = nn.grad([u_x], [x]), nn.grad([u_y], [y])
    source = -(np.pi**2) / 2 * F.cos(np.pi / 2 * x) * F.cos(np.pi / 2 * y)
    ticks = np.linspace(-1, 1, 17, dtype=np.float32)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    edge = nn.Variable.from_numpy_array(grid[abs(grid).max(axis=1) == 1])
    loss = F.mean((u_xx + u_yy - source) ** 2) + 10 * F.mean(field(edge) ** 2)
    solver = adam("field")
    step = make_step(loss, solver)

    schedule = S.CosineScheduler(0.02, max_iter=800)
    for i in range(800):
        solver.set_learning_rate(schedule.get_learning_rate(i))
        step()

    exact = np.cos(np.pi / 2 * grid).prod(axis=1, keepdims=True)
    error = evaluate(field(nn.Variable.from_numpy_array(grid))) - exact
    assert np.linalg.norm(error) < 0.08 * np.linalg.norm(exact)
