"""Train a small convolutional network on MNIST. It also runs under `mpiexec -n N`."""

import math

import numpy as np
from mnist_support import Run, set_up

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.data import ArrayIterator
from nnlayers.monitor import save_tiles


def lenet(image):
    """Ten scores for each 1x28x28 image. Calling it again shares the parameters."""
    h = image / 255
    for name in ("conv1", "conv2"):
        h = F.relu(F.max_pooling(PF.convolution(h, 16, (5, 5), name=name), (2, 2)))
    h = F.relu(PF.affine(h, 50, name="fc1"))
    return PF.affine(h, 10, name="fc2")


def train(batches, run, communicator):
    image, label = batches.as_variables()  # The data goes to the device once, and stays there.
    loss = F.mean(F.softmax_cross_entropy(lenet(image), label))
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, communicator=communicator)

    run.start(solver, batches)  # With --resume, from the last checkpoint.
    for epoch in run.remaining_epochs():
        solver.set_learning_rate(max(0.008 * 0.7**epoch, 0.0001))
        for _ in range(run.steps_per_epoch):
            batches.advance()
            step()  # Forward, backward and update.
            run.log(loss)
        run.save_checkpoint(solver, batches)


def predict(images):
    """The digit that the network sees in each image."""
    scores_of = nn.compile(lenet)  # It takes any number of images, such as the last few.
    batches = np.split(images, range(500, len(images), 500))
    return np.concatenate([scores_of(batch).d.argmax(axis=1) for batch in batches])


def report(examples, curve, folder):
    nn.save_parameters(folder / "parameters.safetensors")
    digits, labels = predict(examples.images), examples.labels[:, 0]
    wrong = np.flatnonzero(digits != labels)[:100]
    captions = [f"{labels[i]}>{digits[i]}" for i in wrong]
    save_tiles(folder / "mistakes.png", examples.images[wrong], captions)
    print(f"{folder} holds parameters.safetensors, {curve.plot().name} and mistakes.png")
    print(f"test accuracy {np.mean(digits == labels):.1%}")


def main():
    args, mnist, communicator = set_up(__doc__)
    rank, ranks = (communicator.rank, communicator.size) if communicator else (0, 1)
    share = math.ceil(args.batch_size / ranks)
    batches = ArrayIterator(mnist.train, share, shuffle=True, rank=rank, ranks=ranks)
    run = Run(args, mnist.train, batch_size=share * ranks, reports=rank == 0)
    train(batches, run, communicator)
    if rank == 0:
        report(mnist.test, run.curve, args.output)


if __name__ == "__main__":
    main()
