"""Train a PyTorch model on MNIST, with an activation that is written once in nnlayers."""

import argparse
import sys

import torch

import nnlayers as nn
import nnlayers.functions as F

BATCH_SIZE = 64


@nn.to_torch
@nn.elementwise
def snake(x, a, *, eps=1e-9):
    """x plus a ripple, whose frequency `a` is learned."""
    return x + F.sin(a * x) ** 2 / (a + eps)


class Snake(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return snake(x, self.frequency)


def block(inputs, outputs):
    return [torch.nn.Conv2d(inputs, outputs, 5), torch.nn.MaxPool2d(2), Snake(outputs)]


def network():
    head = [torch.nn.Flatten(), torch.nn.Linear(32 * 4 * 4, 10)]
    return torch.nn.Sequential(*block(1, 16), *block(16, 32), *head)


def tensors(examples, device):
    images, labels = (torch.tensor(array, device=device) for array in examples)
    return images / 255, labels[:, 0].long()


def train(model, images, labels, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    add("--epochs", metavar="N", type=int, default=3, help="default: 3")
    add("--compile", action="store_true", help="run the model under torch.compile")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")

    torch.manual_seed(0)
    mnist, model = nn.data.mnist(), network().to(args.device)
    if args.compile:
        model.compile(fullgraph=True)
    train(model, *tensors(mnist.train, args.device), args.epochs)
    images, labels = tensors(mnist.test, args.device)
    with torch.no_grad():
        print(f"test accuracy {(model(images).argmax(1) == labels).float().mean():.1%}")
    frequencies = model[2].frequency
    print(f"frequencies, which began at 1: {frequencies.min():.2f} to {frequencies.max():.2f}")


if __name__ == "__main__":
    main()
