"""Write logits.npz: what two published models give in PyTorch.

It needs torch, timm and transformers: python -m tests.examples.published.record
"""

import numpy as np
import timm
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.examples.published.inputs import GPT, LOGITS, RESNET, SENTENCE, WORD_STRIDE, images

torch.set_grad_enabled(False)
resnet = timm.create_model(f"hf_hub:{RESNET}", pretrained=True).eval()
gpt = AutoModelForCausalLM.from_pretrained(GPT).eval()
tokens = AutoTokenizer.from_pretrained(GPT)(SENTENCE, return_tensors="pt").input_ids
scores = gpt(tokens).logits.numpy()
np.savez(
    LOGITS,
    resnet=resnet(torch.from_numpy(images())).numpy(),
    tokens=tokens.numpy(),
    gpt=scores[..., ::WORD_STRIDE],
    likeliest=scores.argmax(axis=-1),
)
