"""What mnist.py needs around its training: options, checks of the data, progress and resuming."""

import argparse
import hashlib
import math
import sys
import time
from pathlib import Path

from tqdm import tqdm

import nnlayers as nn
from nnlayers.ext_utils import get_extension_context
from nnlayers.monitor import Monitor, MonitorSeries

# Reading the loss makes the host wait for the device, so most steps leave it unread.
STEPS_PER_REPORT = 20


def set_up(description):
    """Choose the context, and return the options, the data and the communicator, if any."""
    args = parse_arguments(description)
    try:
        nn.set_default_context(get_extension_context(args.context, type_config=args.type_config))
        communicator = nn.communicators.world()
        mnist = nn.data.mnist(args.data, download=args.download, mirror=args.mirror)
        check(mnist)
        args.output.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    return args, mnist, communicator


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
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


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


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


class Run:
    """Counts epochs and steps, and keeps the progress bar, the loss curve and the checkpoint.

    `batch_size` is that of all ranks together. Only the rank that `reports` prints and writes.
    """

    def __init__(self, args, examples, batch_size, reports):
        self.args, self.batch_size, self.reports = args, batch_size, reports
        self.steps_per_epoch = math.ceil(len(examples.images) / batch_size)
        self.checkpoint = args.output / "checkpoint.safetensors"
        self.checksum = hashlib.sha256(b"".join(array.tobytes() for array in examples)).hexdigest()
        self.epochs = self.steps = 0

    def start(self, solver, batches):
        if self.args.resume and self.checkpoint.exists():
            try:
                self._resume(solver, batches)
            except (OSError, ValueError) as error:
                sys.exit(f"error: cannot resume with this data and checkpoint: {error}")
        monitor = Monitor(self.args.output, resume_at=self.steps) if self.reports else None
        self.curve = MonitorSeries("loss", monitor, verbose=False)
        if self.args.resume and self.reports:
            print(f"resuming after epoch {self.epochs}" if self.epochs else "no checkpoint yet")

    def _resume(self, solver, batches):
        done = nn.load_checkpoint(self.checkpoint, solvers=[solver], iterators=[batches])
        if "checksum" in done and done["checksum"] != self.checksum:
            raise ValueError("it was trained on other images or labels")
        self.epochs, self.steps = done["epochs"], done["steps"]

    def remaining_epochs(self):
        total = max(self.args.epochs, self.epochs) * self.steps_per_epoch
        initial = self.epochs * self.steps_per_epoch
        with tqdm(total=total, initial=initial, unit="step", disable=not self.reports) as self.bar:
            for epoch in range(self.epochs, self.args.epochs):
                self.epoch_start, self.epoch_steps = time.perf_counter(), 0
                yield epoch

    def log(self, loss):
        """Count a step, and now and then show its loss."""
        self.steps += 1
        self.epoch_steps += 1
        self.bar.update()
        is_last = self.epoch_steps == self.steps_per_epoch
        if self.epoch_steps % STEPS_PER_REPORT and not is_last:
            return
        value, seconds = float(loss.d), time.perf_counter() - self.epoch_start
        self.curve.add(self.steps - 1, value)
        speed = f"{self.epoch_steps * self.batch_size / seconds:,.0f} images/s"
        self.bar.set_postfix_str(f"loss {value:.3f}, {speed}", refresh=False)
        if is_last and self.reports:
            self.bar.write(f"epoch {self.epochs + 1}: {seconds:.3f} s, loss {value:.3f}")

    def save_checkpoint(self, solver, batches):
        """Count an epoch, and save all that `start` needs to go on after it."""
        self.epochs += 1
        if self.reports:
            done = {"epochs": self.epochs, "steps": self.steps, "checksum": self.checksum}
            nn.save_checkpoint(self.checkpoint, solvers=[solver], iterators=[batches], extra=done)
