"""Define an activation and an L1-distance convolution, check them, and train them on MNIST."""

import argparse
import math
import sys

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.data import ArrayIterator
from nnlayers.ext_utils import get_extension_context
from nnlayers.initializer import ConstantInitializer, NormalInitializer
from nnlayers.parameter import get_parameter_or_create

BATCH_SIZE = 64
CHANNELS = 16


@nn.elementwise
def snake(x, a, *, eps=1e-9):
    """x plus a ripple, whose frequency `a` is learned."""
    return x + F.sin(a * x) ** 2 / (a + eps)


# A convolution that measures how far each window is from each filter, and multiplies nothing.
adder = nn.loop_nest("y[n, o, r, c] += -abs(x[n, i, r + p, c + q] - w[o, i, p, q])", name="adder")


def check_layers():
    rng = np.random.default_rng(0)
    for layer, shapes in ((snake, [(2, 3), (3,)]), (adder, [(2, 2, 5, 5), (3, 2, 3, 3)])):
        report = nn.check_gradients(layer, [rng.uniform(0.5, 2, s) for s in shapes], order=2)
        print(f"{layer.__name__}: gradients of orders 1 and 2 agree at {report.checked} points")


def block(x, convolve, training):
    # Distances are large and all negative, so they need normalising.
    h = PF.batch_normalization(F.max_pooling(convolve(x), (2, 2)), batch_stat=training)
    return snake(h, get_parameter_or_create("a", (1, CHANNELS, 1, 1), ConstantInitializer(1)))


def l1_convolution(x):
    shape = (CHANNELS, x.shape[1], 5, 5)
    return adder(x, get_parameter_or_create("filters", shape, NormalInitializer(1)))


def network(image, training):
    with nn.parameter_scope("first"):
        h = block(image / 255, lambda x: PF.convolution(x, CHANNELS, (5, 5)), training)
    with nn.parameter_scope("second"):
        h = block(h, l1_convolution, training)
    return PF.affine(h, 10)


def train(examples, epochs):
    batches = ArrayIterator(examples, BATCH_SIZE, shuffle=True)
    image, label = batches.as_variables()
    loss = F.mean(F.softmax_cross_entropy(network(image, training=True), label))
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver)
    for epoch in range(epochs):
        solver.set_learning_rate(0.02 * 0.5**epoch)
        for _ in range(math.ceil(len(examples.images) / BATCH_SIZE)):
            batches.advance()
            step()
        print(f"epoch {epoch + 1}: loss {float(loss.d):.3f}")


def accuracy(examples):
    batches = ArrayIterator([examples.images], min(len(examples.images), 250))
    scores = network(*batches.as_variables(), training=False)
    forward, digits = nn.compile(scores), []
    while batches.epoch == 0:
        batches.advance()
        forward()
        digits.extend(scores.d.argmax(axis=1))
    return np.mean(digits[: len(examples.labels)] == examples.labels[:, 0])


def run(mnist, epochs):
    size, test_size = (images.shape[2:] for images, _ in mnist)
    if size != test_size or min(size) < 16:
        raise ValueError(f"the images need one size of at least (16, 16): got {size}, {test_size}")
    print(adder)
    check_layers()
    train(mnist.train, epochs)
    print(f"test accuracy {accuracy(mnist.test):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--context", default="cpu", help="numpy, cpu (default), cuda or cudnn")
    add("--data", metavar="DIR", help="a folder of IDX files; by default, the packaged sample")
    add("--epochs", metavar="N", type=int, default=4, help="default: 4")
    args = parser.parse_args()
    try:
        nn.set_default_context(get_extension_context(args.context))
        run(nn.data.mnist(args.data), args.epochs)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
