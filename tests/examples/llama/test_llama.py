"""examples/llama.py, on tiny random models and on SmolLM2."""

import json
import re
import runpy
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nnlayers as nn
from tests.conftest import enter
from tests.examples.llama import inputs
from tests.examples.llama.inputs import RECORDED, TINY_TOKENS, VARIANTS, WORDS, write_tiny
from tests.support.case import assert_close

tokenizers = pytest.importorskip("tokenizers", minversion="1")
EXAMPLES = Path(__file__).parents[3] / "examples"
VERSE = "größer eins kleiner eins zwei drei"
NORM = "model.layers.1.input_layernorm.weight"
EXTENSIONS = ["numpy", pytest.param("cpu", marks=pytest.mark.slow), "cuda"]


@pytest.fixture
def llama(monkeypatch, tmp_path):
    """The example's names. A tiny model is in the current folder."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(write_tiny(tmp_path))
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.truncation = tokenizers.Truncation(max_length=3)  # The example must ignore it.
    tokenizer.save("tokenizer.json")
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "llama.py")))


def run(llama, arguments=""):
    llama.main(f"--model . --context numpy {arguments}".split())


def refusal(llama, arguments=""):
    with pytest.raises(SystemExit) as caught:
        run(llama, arguments)
    return caught.value.code


def logits_of(model, tokens):
    logits = model(nn.Variable.from_numpy_array(np.array(tokens)))
    nn.compile(logits)()
    return logits.d


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_logits_match_transformers(llama, request, extension, variant):
    enter(request, extension)
    model = llama.load_model(write_tiny(Path(), **VARIANTS[variant]))
    assert {w.dtype for w in model.weights.values()} == {np.dtype(np.float16)}
    assert_close(logits_of(model, TINY_TOKENS), np.load(RECORDED)[variant], 1e-5)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_cache_that_grows_and_is_reused_gives_the_full_logits(llama, request, extension):
    enter(request, extension)
    model, rng = llama.load_model(Path()), np.random.default_rng(0)
    model.add_adapters(2, rng)
    for adapter in model.adapters.values():
        adapter.d += rng.normal(0, 0.1, adapter.shape)
    generate, seen = llama.Generator(model), []

    def choose(logits):
        seen.append(logits.copy())
        return rng.integers(len(WORDS))

    for length in (125, 100):
        seen.clear()
        prompt = rng.integers(len(WORDS), size=length).tolist()
        tokens = prompt + list(islice(generate(prompt, choose), 132 - length))
        assert_close(np.array(seen), logits_of(model, [tokens])[0, length - 1 : -1], 1e-4)
    assert generate.decode.cache_info().currsize == 2


def test_a_token_moves_no_cache_between_the_host_and_a_gpu(llama, cuda, monkeypatch):
    generate = llama.Generator(llama.load_model(Path()))
    tokens, moved = generate([1, 2, 3]), []
    list(islice(tokens, 4))
    for name in ("upload", "download"):
        move = getattr(cuda.memory, name)
        monkeypatch.setattr(
            cuda.memory, name, lambda a, b, move=move: (moved.append(b.size), move(a, b))
        )
    list(islice(tokens, 4))
    assert 0 < sum(moved) < generate.decode(128).cache.size / 8


def test_it_learns_a_verse_and_its_adapters_load(llama, capsys):
    Path("verse.txt").write_text(f"{VERSE}\n" * 9, encoding="utf-8-sig", newline="\r\n")
    writing, expected = "--prompt größer --tokens 11", f"{VERSE} {VERSE}\n"
    run(
        llama,
        f"{writing} --text verse.txt --steps 40 --length 12 --batch-size 8 --learning-rate .03",
    )
    printed = capsys.readouterr()
    assert printed.out == expected
    assert re.search(r"40/40.*loss \d", printed.err)
    run(llama, f"{writing} --adapters llama-run/adapters.safetensors")
    assert capsys.readouterr().out == expected


@pytest.mark.slow
def test_it_learns_in_bfloat16(llama, capsys):
    Path("verse.txt").write_text(f"{VERSE}\n" * 9, encoding="utf-8")
    training = "--text verse.txt --steps 60 --length 12 --batch-size 8 --learning-rate .03"
    run(llama, f"--context cpu --type-config bfloat16 --prompt größer --tokens 11 {training}")
    assert capsys.readouterr().out == f"{VERSE} {VERSE}\n"


def test_writing_ends_at_a_stop_token(llama, capsys):
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": list(range(len(WORDS)))}))
    run(llama, "--prompt eins")
    assert capsys.readouterr().out == "eins\n"


def test_shards_load_as_one_file(llama):
    tensors = load_file("model.safetensors")
    Path("model.safetensors").unlink()
    shards = {name: f"model-{'mlp' in name}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({n: x for n, x in tensors.items() if shards[n] == shard}, shard)
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    weights = llama.load_model(Path()).weights
    np.testing.assert_equal({name: w.d for name, w in weights.items()}, tensors)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: the architecture is gpt2, not llama"),
        ({"hidden_act": "gelu"}, "the activation is gelu"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "the rotary scaling is yarn"),
        ({"quantization_config": {}}, "the model is quantized"),
        ({"hidden_size": None}, "config.json lacks 'hidden_size'"),
        ({"intermediate_size": 21}, "down_proj.weight has shape (24, 20), expected (24, 21)"),
    ],
)
def test_another_model_is_named(llama, settings, message):
    write_tiny(Path(), **settings)
    assert message in refusal(llama)


def test_a_tokenizer_with_too_many_tokens_is_refused(llama):
    tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
    tokenizer.add_tokens(["fünf"])
    tokenizer.save("tokenizer.json")
    assert refusal(llama) == "error: the tokenizer has 9 tokens, the model 8"


def test_a_missing_or_damaged_tensor_is_named(llama):
    tensors = load_file("model.safetensors")
    save_file(tensors | {NORM: np.ones(24, np.int8)}, "model.safetensors")
    assert f"{NORM} is I8" in refusal(llama)
    del tensors[NORM]
    save_file(tensors, path := Path("model.safetensors"))
    assert refusal(llama) == f"error: . lacks the tensor {NORM}"
    path.write_bytes(path.read_bytes()[:-9])
    assert refusal(llama).startswith("error: model.safetensors: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text empty.txt", "empty.txt has 0 tokens"),
        ("--text latin.txt", "latin.txt is not UTF-8"),
        ("--text latin.txt --length 301", "exceeds the model's 300 positions"),
        ("--tokens 300", "exceed the model's 300 positions"),
        ("--prompt=", "--prompt has no tokens"),
        ("--adapters model.safetensors", "does not hold adapters for this model"),
    ],
)
def test_bad_arguments_are_named(llama, arguments, message):
    Path("empty.txt").touch()
    Path("latin.txt").write_text(VERSE, encoding="latin-1")
    assert message in refusal(llama, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["cpu", "cudnn"])
def test_smollm2_matches_transformers(llama, request, extension):
    enter(request, extension)
    folder, recorded = llama.find_folder(inputs.SMOLLM2), np.load(RECORDED)
    model, prompt = llama.load_model(folder), llama.load_tokenizer(folder).encode(inputs.PROMPT).ids
    assert prompt == recorded["prompt"].tolist()
    assert_close(logits_of(model, [prompt])[..., :: inputs.TOKEN_STRIDE], recorded["logits"], 1e-4)
    assert list(islice(llama.Generator(model)(prompt), 20)) == recorded["greedy"].tolist()
