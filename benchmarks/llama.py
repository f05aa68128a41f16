"""Time examples/llama.py beside transformers and peft on the CPU: `python -m benchmarks.llama`.

The peer runs in a process of its own. Both sides run in float32 and in bfloat16, and take turns.
"""

import argparse
import functools
import itertools
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.custom_layers import enter, medians
from benchmarks.server import Server

ROOT = Path(__file__).parents[1]
#: With our `type_config` for each.
TYPES = {"float32": "float", "bfloat16": "bfloat16"}
RANK, LEARNING_RATE = 8, 1e-4
PROMPT = "The three most important inventions of the nineteenth century were, in order of time,"


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def our_work(dtype, folder, prompt, batch, tokens):
    """By name, functions that give the generated tokens and the step's loss."""
    from llama import lora_step
    from llama_generation import Generator
    from llama_loading import load_model

    nn, context = enter("cpu", TYPES[dtype])
    generate, tuned = Generator(load_model(folder)), load_model(folder)
    tuned.add_adapters(RANK, np.random.default_rng(0))
    train_on = lora_step(tuned, nn.solvers.Adam(LEARNING_RATE), len(batch), len(batch[0]) - 1)

    def write():
        with nn.context_scope(context):  # The first call builds its graphs.
            return list(itertools.islice(generate(prompt), tokens))

    return {"generation": write, "LoRA step": functools.partial(train_on, np.array(batch))}


def peer_work(dtype, folder, prompt, batch, tokens, compiles):
    import peft
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, base = (load(folder, dtype=dtype, attn_implementation="sdpa") for _ in range(2))
    prompt, batch = torch.tensor([prompt]), torch.tensor(batch)
    settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["q_proj", "v_proj"])
    tuned = peft.get_peft_model(base, lora).train()
    adapters = [p for p in tuned.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(adapters, LEARNING_RATE, fused=True)

    def loss_of(batch):
        logits = tuned(batch[:, :-1], use_cache=False).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    if compiles:
        torch._inductor.config.cpp_wrapper = True
        model.forward, loss_of = torch.compile(model.forward), torch.compile(loss_of)
        settings["cache_implementation"] = "static"

    @torch.inference_mode(not compiles)
    def generate():
        written = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
        return written[0, prompt.shape[1] :].tolist()

    def step():
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"generation": generate, "LoRA step": step}


def serve(*arguments):
    work = {dtype: peer_work(dtype, *arguments) for dtype in TYPES}
    return lambda dtype, task: timed(work[dtype][task])


def check_agreement(task, results):
    """In bfloat16, rounding may choose another token, so only their number is compared."""
    expected = results["transformers", "float32"]
    for (side, dtype), result in results.items():
        if task == "generation":
            agrees = result == expected if dtype == "float32" else len(result) == len(expected)
        else:
            agrees = abs(result - expected) < (1e-3 if dtype == "float32" else 3e-2) * expected
        if not agrees:
            sys.exit(f"{task}: {side} in {dtype} gives {result}, expected {expected}")


def compare(task, sides, rounds):
    """`sides` has, by framework and type, a function that gives seconds and a result."""
    check_agreement(task, {name: side()[1] for name, side in sides.items()})  # Also warms up.
    timers = [lambda side=side: side()[0] for side in sides.values()]
    seconds = dict(zip(sides, medians(timers, rounds), strict=True))
    rows = {
        dtype: [seconds[side, dtype] for side in ("nnlayers", "transformers")] for dtype in TYPES
    }
    rows["fastest"] = np.min(list(rows.values()), axis=0)
    for name, (ours, theirs) in rows.items():
        times = f"nnlayers {ours * 1e3:7.1f} ms  transformers {theirs * 1e3:7.1f} ms"
        print(f"  {name:8}  {times}  {theirs / ours:.2f}x", flush=True)


def main():
    sys.path.insert(0, str(ROOT / "examples"))
    from llama import DEFAULT_MODEL
    from llama_loading import find_folder, load_tokenizer, read_config

    from nnlayers.cpu.machine import thread_count

    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="with transformers and peft")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    parser.add_argument("--length", type=int, default=256, help="of the LoRA step's window")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="the peer, which takes minutes")
    options = parser.parse_args()

    folder = find_folder(options.model)
    prompt = list(load_tokenizer(folder).encode(PROMPT).ids)
    vocabulary = read_config(folder / "config.json").vocabulary
    batch = np.random.default_rng(0).integers(vocabulary, size=(1, options.length + 1)).tolist()
    work = {dtype: our_work(dtype, folder, prompt, batch, options.tokens) for dtype in TYPES}
    titles = {
        "generation": f"{options.tokens} greedy tokens after a prompt of {len(prompt)}",
        "LoRA step": f"rank {RANK}, {options.length} tokens",
    }

    arguments = str(folder.resolve()), prompt, batch, options.tokens, options.compile
    settings = {"peer_python": options.peer_python, "OMP_NUM_THREADS": str(thread_count())}
    with Server("benchmarks.llama", *arguments, **settings) as peer:
        for task, title in titles.items():
            print(f"{task}: {title}, on {thread_count()} threads", flush=True)
            sides = {}
            for dtype in TYPES:
                sides["nnlayers", dtype] = functools.partial(timed, work[dtype][task])
                sides["transformers", dtype] = functools.partial(peer, dtype, task)
            compare(task, sides, options.rounds)


if __name__ == "__main__":
    main()
