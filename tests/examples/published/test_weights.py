"""The examples' networks, with published weights, against logits recorded from PyTorch."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnlayers as nn
from examples.gpt import gpt
from examples.resnet import resnet18
from tests.conftest import enter
from tests.examples.published.inputs import GPT, LOGITS, RESNET, WORD_STRIDE, images
from tests.support.case import assert_close

pytestmark = pytest.mark.slow

# Each pattern and its replacement, in order, turn our parameters' names into theirs.
ENDINGS = {"(conv/W|affine/W|gamma)$": "weight", "(affine/b|beta)$": "bias", "/": "."}
RESNET_NAMES = {
    "stem/conv": "conv1/conv",
    "stem/bn": "bn1",
    "stage(.)/block": r"layer\1/",
    "conv(.)/bn": r"bn\1",
    "shortcut/conv": "downsample/0/conv",
    "shortcut/bn": "downsample/1",
    "(mean|var)$": r"running_\1",
    "head": "fc",
}
GPT_NAMES = {
    "^": "transformer/",
    "tokens": "wte/weight",
    "positions": "wpe/weight",
    "block": "h/",
    "norm/layer_normalization": "ln_f",
    "norm(.)/layer_normalization": r"ln_\1",
    "qkv": "attn/c_attn",
    "mix": "attn/c_proj",
    "widen": "mlp/c_fc",
    "narrow": "mlp/c_proj",
}


@pytest.fixture(params=["numpy", "cpu", "cuda", "cudnn"], autouse=True)
def extension(request):
    enter(request, request.param, fallback=False)


def download(repository):
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(repository, "model.safetensors"))


def run_with(weights, names, scores):
    for name, parameter in nn.get_parameters(grad_only=False).items():
        for pattern, replacement in (names | ENDINGS).items():
            name = re.sub(pattern, replacement, name)
        parameter.d = weights[name].reshape(parameter.shape)
    nn.compile(scores)()
    return scores.d


def test_resnet18():
    weights = download(RESNET)
    weights["fc.weight"] = weights["fc.weight"].T
    scores = resnet18(nn.Variable.from_numpy_array(images()), 1000, training=False)
    assert_close(run_with(weights, RESNET_NAMES, scores), np.load(LOGITS)["resnet"], 1e-4)


def test_distilgpt2():
    weights, recorded = download(GPT), np.load(LOGITS)
    tokens = nn.Variable.from_numpy_array(recorded["tokens"])
    weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: tokens.shape[1]]
    scores = run_with(weights, GPT_NAMES, gpt(tokens, 50257, width=768, heads=12, blocks=6))
    assert_close(scores[..., ::WORD_STRIDE], recorded["gpt"], 1e-4)
    np.testing.assert_array_equal(scores.argmax(axis=-1), recorded["likeliest"])
