"""Train a ResNet-18 on files in MNIST's format, such as Fashion-MNIST, or on CIFAR-10."""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
from tqdm import trange

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.data import ArrayIterator
from nnlayers.ext_utils import get_extension_context

# Reading the loss makes the host wait for the device, so most steps leave it unread.
STEPS_PER_REPORT = 20


def conv_norm(x, maps, kernel, stride, training, name):
    window = {"pad": (kernel // 2, kernel // 2), "stride": (stride, stride)}
    h = PF.convolution(x, maps, (kernel, kernel), **window, with_bias=False, name=name)
    return PF.batch_normalization(h, batch_stat=training, name=name)


def residual_block(x, maps, stride, training):
    h = F.relu(conv_norm(x, maps, 3, stride, training, "conv1"))
    h = conv_norm(h, maps, 3, 1, training, "conv2")
    if h.shape != x.shape:
        x = conv_norm(x, maps, 1, stride, training, "shortcut")
    return F.relu(h + x)


def resnet18(image, classes, width=64, training=True):
    """A score for each class. Images more than 64 pixels high are first shrunk fourfold."""
    if image.shape[2] > 64:
        h = F.relu(conv_norm(image, width, 7, 2, training, "stem"))
        h = F.max_pooling(h, (3, 3), stride=(2, 2), pad=(1, 1))
    else:
        h = F.relu(conv_norm(image, width, 3, 1, training, "stem"))
    for stage in range(4):
        for block in range(2):
            with nn.parameter_scope(f"stage{stage + 1}/block{block}"):
                h = residual_block(h, width << stage, 2 if stage and not block else 1, training)
    return PF.affine(F.global_average_pooling(h), classes, name="head")


def augmented(image):
    shifted = F.random_shift(image, (image.shape[2] // 10, image.shape[3] // 10))
    # Photographs look right in a mirror; grey sets tend to hold digits or letters, which do not.
    return F.random_flip(shifted) if image.shape[1] == 3 else shifted


def accuracy(scores_of, examples):
    batches = np.split(examples.images, range(250, len(examples.images), 250))
    guesses = np.concatenate([scores_of(batch).d.argmax(axis=1) for batch in batches])
    return np.mean(guesses == examples.labels[:, 0])


def train(data, args):
    classes = int(max(data.train.labels.max(), data.test.labels.max())) + 1
    batches = ArrayIterator(data.train, args.batch_size, shuffle=True)
    image, label = batches.as_variables()
    scores = resnet18(augmented(image / 255), classes, args.width)
    loss = F.mean(F.softmax_cross_entropy(scores, label))
    solver = S.Nesterov(args.learning_rate)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, weight_decay=5e-4)
    scores_of = nn.compile(lambda x: resnet18(x / 255, classes, args.width, training=False))

    steps = math.ceil(batches.size / args.batch_size)
    total = args.epochs * steps
    schedule = S.LinearWarmupScheduler(S.CosineScheduler(args.learning_rate, total), total // 10)
    start = time.perf_counter()
    for i in (bar := trange(total, unit="step")):
        solver.set_learning_rate(schedule.get_learning_rate(i))
        batches.advance()
        step()
        epoch, done = i // steps + 1, i % steps + 1
        if done % STEPS_PER_REPORT == 0 or done == steps:
            value, seconds = float(loss.d), time.perf_counter() - start
            speed = f"{done * args.batch_size / seconds:,.0f} images/s"
            bar.set_postfix_str(f"loss {value:.3f}, {speed}", refresh=False)
        if done == steps:
            nn.save_parameters(args.output / "parameters.safetensors")
            result = f"loss {value:.3f}, test accuracy {accuracy(scores_of, data.test):.1%}"
            bar.write(f"epoch {epoch}: {seconds:.3f} s, {result}")
            start = time.perf_counter()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def rate(text):
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, got {text}")
    return float(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--context", default="cpu", help="numpy, cpu (default), cuda or cudnn")
    add("--type-config", default="float", help="float (default), tf32, half, bfloat16 or double")
    either("--data", metavar="DIR", help="a folder of IDX files; by default, a sample of MNIST")
    either("--cifar10", metavar="DIR", help="a folder of CIFAR-10's binary or Python batches")
    add("--width", metavar="N", type=positive, default=16, help="default: 16; the full net has 64")
    add("--epochs", metavar="N", type=positive, default=3, help="default: 3")
    add("--batch-size", metavar="N", type=positive, default=128, help="default: 128")
    add("--learning-rate", metavar="X", type=rate, default=0.1, help="at its peak; default: 0.1")
    add("--output", metavar="DIR", type=Path, default="resnet-run", help="default: resnet-run")
    return parser.parse_args()


def main():
    args = parse_arguments()
    try:
        nn.set_default_context(get_extension_context(args.context, type_config=args.type_config))
        data = nn.data.cifar10(args.cifar10) if args.cifar10 else nn.data.mnist(args.data)
        for name, examples in (("training", data.train), ("test", data.test)):
            if len(examples.labels) == 0:
                raise ValueError(f"the {name} set is empty")
        args.output.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    nn.seed(0)
    train(data, args)


if __name__ == "__main__":
    main()
