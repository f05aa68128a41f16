"""Write recorded.npz: what transformers gives in float32.

It needs torch and transformers: python -m tests.examples.llama.record
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.examples.llama import inputs

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(inputs.SMOLLM2, dtype=torch.float32)
prompt = AutoTokenizer.from_pretrained(inputs.SMOLLM2)(inputs.PROMPT, return_tensors="pt")
greedy = model.generate(**prompt, max_new_tokens=20, do_sample=False, eos_token_id=None)
recorded = {
    "prompt": prompt.input_ids[0],
    "logits": model(**prompt).logits[..., :: inputs.TOKEN_STRIDE],
    "greedy": greedy[0, -20:],
}
for name, settings in inputs.VARIANTS.items():
    with tempfile.TemporaryDirectory() as folder:
        inputs.write_tiny(Path(folder), **settings)
        tiny = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        recorded[name] = tiny(torch.from_numpy(inputs.TINY_TOKENS)).logits
np.savez(inputs.RECORDED, **{name: values.numpy() for name, values in recorded.items()})
