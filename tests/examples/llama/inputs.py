"""What the recording and the tests agree on: a prompt for SmolLM2, and tiny random models."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDED = Path(__file__).with_name("recorded.npz")
PROMPT = "The capital of France is Paris, and the river that flows through it"
#: The file keeps SmolLM2's logits of one token in this many.
TOKEN_STRIDE = 211

WORDS = ["<end>", "<unknown>", "größer", "kleiner", "eins", "zwei", "drei", "vier"]
TINY_TOKENS = np.random.default_rng(0).integers(len(WORDS), size=(2, 9))
TINY = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 300,
    "eos_token_id": 0,
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 40}
VARIANTS = {
    "tied": {"tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "biased": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, **LLAMA3},
    },
}


def tiny_tensors(settings):
    rng, shapes = np.random.default_rng(0), {"model.embed_tokens.weight": (len(WORDS), 24)}
    attention = {"q": (32, 24), "k": (16, 24), "v": (16, 24), "o": (24, 32)}
    mlp = {"gate": (20, 24), "up": (20, 24), "down": (24, 20)}
    for block in ("model.layers.0", "model.layers.1"):
        for part, layers in (("self_attn", attention), ("mlp", mlp)):
            for name, shape in layers.items():
                shapes[f"{block}.{part}.{name}_proj.weight"] = shape
                if settings.get("mlp_bias"):
                    shapes[f"{block}.{part}.{name}_proj.bias"] = shape[:1]
        shapes |= {f"{block}.{n}_layernorm.weight": (24,) for n in ("input", "post_attention")}
    shapes["model.norm.weight"] = (24,)
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (len(WORDS), 24)
    return {n: rng.normal("norm" in n, 0.3, shape).astype("f2") for n, shape in shapes.items()}


def write_tiny(folder, **settings):
    (folder / "config.json").write_text(json.dumps(TINY | settings))
    save_file(tiny_tensors(settings), folder / "model.safetensors")
    return folder
