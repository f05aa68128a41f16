"""Train a small GPT on the characters of a text file, and print a sample of what it writes."""

import argparse
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import trange

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.initializer import NormalInitializer

# Reading the loss makes the host wait for the device, so most steps leave it unread.
STEPS_PER_REPORT = 20
SMALL_VALUES = NormalInitializer(0.02)


def dense(x, width, name):
    return PF.affine(x, width, base_axis=2, w_init=SMALL_VALUES, name=name)


def norm(x, name):
    return PF.layer_normalization(x, batch_axis=(0, 1), name=name)


def attention(x, heads):
    batch, length, width = x.shape
    packed = F.reshape(dense(x, 3 * width, "qkv"), (batch, length, 3, heads, width // heads))
    q, k, v = (F.transpose(part, (0, 2, 1, 3)) for part in F.split(packed, axis=2))
    y = F.scaled_dot_product_attention(q, k, v, causal=True)
    return dense(F.reshape(F.transpose(y, (0, 2, 1, 3)), x.shape), width, "mix")


def gpt(tokens, vocabulary, width, heads, blocks):
    """GPT-2: for tokens (batch, length), the scores of the token that follows each."""
    table, places = (
        PF.get_parameter_or_create(name, (rows, width), SMALL_VALUES)
        for name, rows in (("tokens", vocabulary), ("positions", tokens.shape[1]))
    )
    x = F.embed(tokens, table) + places
    for block in range(blocks):
        with nn.parameter_scope(f"block{block}"):
            x = x + attention(norm(x, "norm1"), heads)
            x = x + dense(F.gelu(dense(norm(x, "norm2"), 4 * width, "widen")), width, "narrow")
    return F.affine(norm(x, "norm"), F.transpose(table, (1, 0)), base_axis=2)


def train(model, codes, args, rng):
    windows = sliding_window_view(codes, args.length + 1)
    solver = S.AdamW(args.learning_rate, beta2=0.99)

    @nn.compile(solver=solver, clip_norm=1.0)
    def step(tokens, following):
        return F.mean(F.softmax_cross_entropy(model(tokens), following))

    cosine = S.CosineScheduler(args.learning_rate, args.steps)
    schedule = S.LinearWarmupScheduler(cosine, args.steps // 10)
    start = time.perf_counter()
    for i in (bar := trange(args.steps, unit="step")):
        batch = windows[rng.integers(len(windows), size=args.batch_size)]
        solver.set_learning_rate(schedule.get_learning_rate(i))
        loss = step(batch[:, :-1], batch[:, 1:])
        if (i + 1) % STEPS_PER_REPORT == 0 or i + 1 == args.steps:
            value, seconds = float(loss.d), time.perf_counter() - start
            speed = f"{(i + 1) * args.batch_size * args.length / seconds:,.0f} characters/s"
            bar.set_postfix_str(f"loss {value:.3f}, {speed}", refresh=False)
    print(f"{args.steps} steps: {seconds:.3f} s, loss {value:.3f}")


def write(model, prompt, args, rng, temperature=0.8):
    """`prompt`, continued one drawn token at a time."""
    scores_of, tokens = nn.compile(model), np.zeros((1, args.length), int)
    written = list(prompt)
    for _ in range(args.sample):
        # Attention looks only back, so what lies past a short window does not matter.
        window = written[-args.length :]
        tokens[0, : len(window)] = window
        last = scores_of(tokens).d[0, len(window) - 1].astype(float) / temperature
        written.append(np.argmax(last + rng.gumbel(size=last.shape)))  # A draw from the softmax.
    return written


def read_characters(path, least):
    """The text's distinct characters, and the text as positions among them."""
    text = path.read_text("utf-8-sig") if path else "\n".join(topics.values())
    if len(text) < least:
        raise ValueError(f"the text has {len(text)} characters, and --length needs {least}")
    return np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def rate(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and above 0, got {text}")
    return float(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--context", default="cpu", help="numpy, cpu (default), cuda or cudnn")
    add("--type-config", default="float", help="float (default), tf32, half, bfloat16 or double")
    add("--text", metavar="FILE", type=Path, help="in UTF-8; by default, Python's help topics")
    for name, default, meaning in (
        ("--steps", 600, "updates"),
        ("--batch-size", 32, "windows of text in an update"),
        ("--length", 64, "characters in a window"),
        ("--width", 128, "features of a character"),
        ("--heads", 4, "attention heads"),
        ("--blocks", 4, "transformer blocks"),
        ("--sample", 500, "characters to write at the end"),
    ):
        add(name, metavar="N", type=positive, default=default, help=f"{meaning}: {default}")
    add("--learning-rate", metavar="X", type=rate, default=0.003, help="at its peak: 0.003")
    add("--output", metavar="DIR", type=Path, default="gpt-run", help="default: gpt-run")
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"--heads {args.heads} must divide --width {args.width}")
    return args


def main():
    args = parse_arguments()
    try:
        nn.set_default_context(get_extension_context(args.context, type_config=args.type_config))
        alphabet, codes = read_characters(args.text, args.length + 1)
        args.output.mkdir(parents=True, exist_ok=True)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {args.text} is not UTF-8 text: {error}")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")

    def model(tokens):
        return gpt(tokens, len(alphabet), args.width, args.heads, args.blocks)

    rng = np.random.default_rng(0)
    train(model, codes, args, rng)
    nn.save_parameters(args.output / "parameters.safetensors")
    print("".join(map(chr, alphabet[write(model, codes[:1], args, rng)])))


if __name__ == "__main__":
    main()
