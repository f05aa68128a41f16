"""Reads a model as Hugging Face stores it: config.json, safetensors files and tokenizer.json."""

import contextlib
import json
from pathlib import Path

import numpy as np
from llama_model import Config, Llama
from safetensors import SafetensorError, safe_open

import nnlayers as nn

try:
    import huggingface_hub
    import tokenizers
except ImportError as error:
    raise SystemExit(f"error: {error}: pip install 'nnlayers[llama]'") from error

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def find_folder(model):
    """`model` if it is a folder, or else a download of the hub's model of that name."""
    if Path(model).is_dir():
        return Path(model)
    try:
        # A model that cannot run here is refused before its weights are fetched.
        read_config(Path(huggingface_hub.hf_hub_download(model, "config.json")))
        files = ["*.json", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise OSError(f"{model} is not a folder, and the hub did not give it: {error}") from error


@contextlib.contextmanager
def reading(path):
    """Names the file in the errors that its contents cause."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} lacks {error}") from error
    except (ArithmeticError, AttributeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def read_config(path):
    with reading(path):
        stored = json.loads(path.read_bytes())
        settings = {key: value for key, value in stored.items() if value is not None}
        if settings["model_type"] != "llama":
            raise ValueError(f"the architecture is {settings['model_type']}, not llama")
        if settings.get("hidden_act", "silu") != "silu":
            raise ValueError(f"the activation is {settings['hidden_act']}, not silu")
        if "quantization_config" in settings:
            raise ValueError("the model is quantized, and only float weights can be read")
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        key_heads = settings.get("num_key_value_heads", heads)
        head_width = settings.get("head_dim", width // heads)
        if heads % key_heads:
            raise ValueError(f"{heads} heads cannot share {key_heads} key-value heads equally")
        return Config(
            vocabulary=settings["vocab_size"],
            width=width,
            hidden=settings["intermediate_size"],
            blocks=settings["num_hidden_layers"],
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            eps=settings.get("rms_norm_eps", 1e-6),
            frequencies=rotary_frequencies(settings, head_width),
            longest=settings.get("max_position_embeddings", 2048),
            tied=settings.get("tie_word_embeddings", False),
            attention_bias=settings.get("attention_bias", False),
            mlp_bias=settings.get("mlp_bias", False),
        )


def rotary_frequencies(settings, head_width):
    # transformers 5 writes rope_parameters, and earlier versions rope_theta and rope_scaling.
    rope = settings | settings.get("rope_parameters", {}) | settings.get("rope_scaling", {})
    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, head_width, 2) / head_width)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":  # Slows the pairs that turned only a few times in the original context.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return frequencies * (kept + (1 - kept) / rope["factor"])
        case other:
            raise ValueError(f"the rotary scaling is {other}, not default, linear or llama3")


def tensor_shapes(config):
    """The tensors that the model needs, by name."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    layers = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    has_bias = {"self_attn": config.attention_bias, "mlp": config.mlp_bias}
    shapes = {"model.embed_tokens.weight": (config.vocabulary, width)}
    for block in range(config.blocks):
        for layer, shape in layers.items():
            shapes[f"model.layers.{block}.{layer}.weight"] = shape
            if has_bias.get(layer.partition(".")[0]):
                shapes[f"model.layers.{block}.{layer}.bias"] = shape[:1]
    shapes["model.norm.weight"] = (width,)
    return shapes if config.tied else shapes | {"lm_head.weight": (config.vocabulary, width)}


def weight_files(folder):
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    with reading(index):
        return sorted({folder / n for n in json.loads(index.read_bytes())["weight_map"].values()})


def load_model(folder):
    config = read_config(folder / "config.json")
    shapes, weights = tensor_shapes(config), {}
    for path in weight_files(folder):
        with reading(path), safe_open(path, "numpy", backend="pread") as file:
            for name in filter(shapes.__contains__, file.keys()):
                tensor = file.get_slice(name)
                if (shape := tuple(tensor.get_shape())) != shapes[name]:
                    raise ValueError(f"{name} has shape {shape}, expected {shapes[name]}")
                if tensor.get_dtype() not in FLOAT_TYPES:
                    raise ValueError(f"{name} is {tensor.get_dtype()}, not one of {FLOAT_TYPES}")
                weights[name] = nn.Variable.from_numpy_array(file.get_tensor(name))
    if missing := [name for name in shapes if name not in weights]:
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"{folder} lacks the tensor {missing[0]}{others}")
    return Llama(config, {name: weights[name] for name in shapes})


def load_tokenizer(folder):
    with reading(path := folder / "tokenizer.json"):
        tokenizer = tokenizers.Tokenizer.from_file(path)
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()


def stop_tokens(folder):
    """The tokens that end a text."""
    path = folder / "generation_config.json"
    with reading(path := path if path.exists() else folder / "config.json"):
        return set(np.ravel(json.loads(path.read_bytes()).get("eos_token_id")).tolist())


def load_adapters(model, path):
    """Give `model` the adapters that an earlier run saved."""
    with nn.parameter_scope("adapters", {}):
        nn.load_parameters(path)
        stored = nn.get_parameters(grad_only=False)
    ranks = [x.shape[0] for name, x in stored.items() if name.endswith("lora_A.weight")]
    model.add_adapters(max(ranks, default=1), np.random.default_rng(0))
    if {n: x.shape for n, x in stored.items()} != {n: x.shape for n, x in model.adapters.items()}:
        raise ValueError(f"{path} does not hold adapters for this model")
    for name, adapter in model.adapters.items():
        adapter.d = stored[name].d
