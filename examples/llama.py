"""Continue a prompt with a Llama-style model, after fine-tuning it with LoRA if given a text."""

import argparse
import math
import sys
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from llama_generation import Generator
from llama_loading import find_folder, load_adapters, load_model, load_tokenizer, stop_tokens
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import trange

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lora_step(model, solver, batch_size, length):
    """A function that trains the adapters on windows of `length + 1` tokens, and gives the loss."""
    windows = nn.Variable.from_numpy_array(np.zeros((batch_size, length + 1), int))
    loss = F.softmax_cross_entropy(model(windows[:, :-1]), windows[:, 1:]).mean()
    solver.set_parameters(model.adapters)
    step = nn.compile(loss, solver=solver, clip_norm=1.0)

    def train_on(batch):
        windows.d = batch
        step()
        return loss.item()

    return train_on


def fine_tune(model, text, args, rng):
    windows = sliding_window_view(np.array(text), min(args.length + 1, len(text)))
    solver = S.Adam(args.learning_rate)
    train_on = lora_step(model, solver, args.batch_size, windows.shape[1] - 1)
    schedule = S.CosineScheduler(args.learning_rate, args.steps)
    for i in (bar := trange(args.steps, unit="step")):
        solver.set_learning_rate(schedule.get_learning_rate(i))
        loss = train_on(windows[rng.integers(len(windows), size=args.batch_size)])
        if not math.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {i + 1}: lower --learning-rate")
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)


def write(model, tokenizer, prompt, stops, args, rng):
    """Print the prompt, and its continuation as that is drawn."""

    def draw(logits):  # From the softmax, or at temperature 0 the likeliest.
        return np.argmax(logits + args.temperature * rng.gumbel(size=logits.shape))

    print(tokenizer.decode(prompt), end="", flush=True)
    stream = tokenizer.decode_stream(prompt, skip_special_tokens=True)
    drawn = islice(Generator(model)(prompt, draw), args.tokens)
    for token in takewhile(lambda token: token not in stops, drawn):
        print(stream.step(token) or "", end="", flush=True)  # A token may end inside a character.
    print()


def read_tokens(path, tokenizer):
    try:
        tokens = tokenizer.encode(path.read_text("utf-8-sig")).ids
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if len(tokens) < 2:
        raise ValueError(f"{path} has {len(tokens)} tokens, and training needs at least 2")
    return tokens


def run(args):
    nn.set_default_context(get_extension_context(args.context, type_config=args.type_config))
    folder, rng = find_folder(args.model), np.random.default_rng(args.seed)
    model, tokenizer, stops = load_model(folder), load_tokenizer(folder), stop_tokens(folder)
    prompt, longest = tokenizer.encode(args.prompt).ids, model.config.longest
    if (size := tokenizer.get_vocab_size()) > model.config.vocabulary:
        raise ValueError(f"the tokenizer has {size} tokens, the model {model.config.vocabulary}")
    if not prompt:
        raise ValueError("--prompt has no tokens")
    if len(prompt) + args.tokens > longest:
        asked = f"a prompt of {len(prompt)} tokens and --tokens {args.tokens}"
        raise ValueError(f"{asked} exceed the model's {longest} positions")
    if args.adapters:
        load_adapters(model, args.adapters)
    if args.text:
        if args.length > longest:
            raise ValueError(f"--length {args.length} exceeds the model's {longest} positions")
        text = read_tokens(args.text, tokenizer)
        args.output.mkdir(parents=True, exist_ok=True)
        if not args.adapters:
            model.add_adapters(args.rank, rng)
        fine_tune(model, text, args, rng)
        nn.save_parameters(path := args.output / "adapters.safetensors", model.adapters)
        print(f"saved {path}", file=sys.stderr)
    write(model, tokenizer, prompt, stops, args, rng)


def at_least(least, kind):
    def number(text):
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {least}, got {text}")
        return kind(text)

    return number


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help=f"a folder, or a name on the hub: {DEFAULT_MODEL}")
    add("--context", default="cpu", help="numpy, cpu (default), cuda or cudnn")
    add("--type-config", default="float", help="float (default), tf32, half, bfloat16 or double")
    add("--prompt", metavar="TEXT", default="Once upon a time", help="the text to continue")
    add("--text", metavar="FILE", type=Path, help="a text in UTF-8 to fine-tune on")
    add("--adapters", metavar="FILE", type=Path, help="start from those of an earlier run")
    add("--output", metavar="DIR", type=Path, default="llama-run", help="default: llama-run")
    for name, least, default, meaning in (
        ("--tokens", 0, 100, "the most tokens to write"),
        ("--temperature", 0, 0.0, "0 always takes the likeliest token"),
        ("--seed", 0, 0, "for the adapters, the batches and the draws"),
        ("--steps", 1, 100, "updates"),
        ("--batch-size", 1, 1, "windows of text in an update"),
        ("--length", 1, 256, "tokens in a window"),
        ("--rank", 1, 8, "of new adapters"),
        ("--learning-rate", 0, 0.002, "at the first step"),
    ):
        number = at_least(least, type(default))
        add(name, metavar="N", type=number, default=default, help=f"{meaning}: {default}")
    return parser.parse_args(arguments)


def main(arguments=None):
    try:
        run(parse_arguments(arguments))
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
