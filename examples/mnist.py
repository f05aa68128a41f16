"""Train a small convolutional network on MNIST. It also runs under `mpiexec -n N`."""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.data import ArrayIterator
from nnlayers.ext_utils import get_extension_context
from nnlayers.monitor import Monitor, MonitorSeries, save_tiles

# Reading the loss makes the host wait for the device, so most steps leave it unread.
STEPS_PER_REPORT = 20


def lenet(image):
    """Ten scores for each 1x28x28 image. Calling it again shares the parameters."""
    h = image / 255
    for name in ("conv1", "conv2"):
        h = F.relu(F.max_pooling(PF.convolution(h, 16, (5, 5), name=name), (2, 2)))
    h = F.relu(PF.affine(h, 50, name="fc1"))
    return PF.affine(h, 10, name="fc2")


def predict(images):
    """The digit that the network sees in each image."""
    batches = ArrayIterator([images], min(len(images), 500))
    scores = lenet(*batches.as_variables())
    forward = nn.compile(scores)
    digits = []
    while batches.epoch == 0:
        batches.advance()
        forward()
        digits.extend(scores.d.argmax(axis=1))
    return np.array(digits[: len(images)])


def train(examples, args, communicator):
    rank, ranks = (communicator.rank, communicator.size) if communicator else (0, 1)
    share = math.ceil(args.batch_size / ranks)
    steps = math.ceil(len(examples.images) / (share * ranks))

    # The examples go to the device once, and each step picks its batch from them there.
    batches = ArrayIterator(examples, share, shuffle=True, rank=rank, ranks=ranks)
    image, label = batches.as_variables()
    loss = F.mean(F.softmax_cross_entropy(lenet(image), label))
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, communicator=communicator)

    checkpoint = args.output / "checkpoint.safetensors"
    done = {"epochs": 0, "steps": 0}
    if args.resume and checkpoint.exists():
        try:
            done = nn.load_checkpoint(checkpoint, solvers=[solver], iterators=[batches])
        except (OSError, ValueError) as error:
            sys.exit(f"error: cannot resume with this data and checkpoint: {error}")
    monitor = Monitor(args.output, resume_at=done["steps"]) if rank == 0 else None
    curve = MonitorSeries("loss", monitor, verbose=False)
    if args.resume and rank == 0:
        print(f"resuming after epoch {done['epochs']}" if done["epochs"] else "no checkpoint yet")

    total, initial = max(args.epochs, done["epochs"]) * steps, done["epochs"] * steps
    with tqdm(total=total, initial=initial, unit="step", disable=rank > 0) as bar:
        for epoch in range(done["epochs"], args.epochs):
            solver.set_learning_rate(max(0.008 * 0.7**epoch, 0.0001))
            start = time.perf_counter()
            for i in range(1, steps + 1):
                batches.advance()
                step()
                if i % STEPS_PER_REPORT == 0 or i == steps:
                    value, seconds = float(loss.d), time.perf_counter() - start
                    curve.add(done["steps"] + i - 1, value)
                    speed = f"{i * share * ranks / seconds:,.0f} images/s"
                    bar.set_postfix_str(f"loss {value:.3f}, {speed}", refresh=False)
                bar.update()
            done = {"epochs": epoch + 1, "steps": done["steps"] + steps}
            if rank == 0:
                bar.write(f"epoch {epoch + 1}: {seconds:.3f} s, loss {value:.3f}")
                nn.save_checkpoint(checkpoint, solvers=[solver], iterators=[batches], extra=done)
    return curve


def report(examples, curve, folder):
    nn.save_parameters(folder / "parameters.safetensors")
    digits, labels = predict(examples.images), examples.labels[:, 0]
    wrong = np.flatnonzero(digits != labels)[:100]
    captions = [f"{labels[i]}>{digits[i]}" for i in wrong]
    save_tiles(folder / "mistakes.png", examples.images[wrong], captions)
    print(f"{folder} holds parameters.safetensors, {curve.plot().name} and mistakes.png")
    print(f"test accuracy {np.mean(digits == labels):.1%}")


def check(mnist):
    """Refuse data that `lenet` cannot take."""
    size, test_size = (images.shape[2:] for images, _ in mnist)
    if size != test_size:
        raise ValueError(f"the training images are {size} pixels, but the test images {test_size}")
    if min(size) < 16:
        raise ValueError(f"the images are {size} pixels, and the network needs at least (16, 16)")
    for name, labels in (("training", mnist.train.labels), ("test", mnist.test.labels)):
        if len(labels) == 0:
            raise ValueError(f"the {name} set is empty")
        if labels.max() > 9:
            raise ValueError(f"the {name} labels go up to {labels.max()}, and digits only to 9")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--context", default="cpu", help="numpy, cpu (default), cuda or cudnn")
    add("--type-config", default="float", help="float (default), tf32, half, bfloat16 or double")
    add("--data", metavar="DIR", help="a folder of IDX files; by default, the packaged sample")
    add("--download", action="store_true", help="fetch all of MNIST, into --data if it is given")
    add("--mirror", metavar="URL", default=nn.data.MNIST_MIRROR, help="where to fetch it from")
    add("--epochs", metavar="N", type=positive, default=5, help="default: 5")
    add(
        "--batch-size", metavar="N", type=positive, default=128, help="over all ranks; default: 128"
    )
    add("--output", metavar="DIR", type=Path, default="mnist-run", help="default: mnist-run")
    add("--resume", action="store_true", help="go on from the checkpoint in --output")
    return parser.parse_args()


def main():
    args = parse_arguments()
    try:
        nn.set_default_context(get_extension_context(args.context, type_config=args.type_config))
        communicator = nn.communicators.world()
        mnist = nn.data.mnist(args.data, download=args.download, mirror=args.mirror)
        check(mnist)
        args.output.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    curve = train(mnist.train, args, communicator)
    if communicator is None or communicator.rank == 0:
        report(mnist.test, curve, args.output)


if __name__ == "__main__":
    main()
