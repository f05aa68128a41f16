"""Generation with a key-value cache.

A plan has fixed shapes. So the prompt is padded to a power of two, and the cache doubles when it is
full: few plans are made, and a token reads at most twice the part of the cache that is in use.
"""

import functools

import numpy as np
from llama_model import causal_attention

import nnlayers as nn
import nnlayers.functions as F

SHORTEST_PROMPT, SMALLEST_CACHE = 16, 128
DLPACK_HOST = 1


def bucket(length, smallest):
    return max(smallest, 1 << (length - 1).bit_length())


def zeros(shape, dtype):
    return nn.Variable.from_numpy_array(np.zeros(shape, dtype))


def in_place(x):
    """The values of `x` where they lie. Writing through `.d` would upload all of them again."""
    if x.__dlpack_device__()[0] == DLPACK_HOST:
        return np.from_dlpack(x)
    import cupy

    return cupy.from_dlpack(x)


class Prefill:
    """Reads a whole prompt of up to `size` tokens."""

    def __init__(self, model, size):
        self.tokens, self.last = zeros((1, size), int), zeros((1,), int)
        entries = []

        def attend(q, k, v):
            entries.extend([k, v])
            return causal_attention(q, k, v)

        rotation = nn.Variable.from_numpy_array(model.rotation(range(size)))
        features = model.features(self.tokens, rotation, attend)
        self.logits = model.logits(F.gather(features, self.last, axis=1))
        self.entries = F.concatenate(*entries, axis=0)
        self.step = nn.compile([self.logits, self.entries])

    def __call__(self, prompt):
        """The next token's logits, and the cache: (2 * blocks, key heads, length, head width)."""
        # Attention looks only back, so what lies past the prompt does not matter.
        self.tokens.d[0, : len(prompt)], self.last.d = prompt, len(prompt) - 1
        self.step()
        return self.logits.d.ravel(), self.entries.d[:, :, : len(prompt)]


class Decode:
    """Reads one token, after fewer than `size` others whose keys and values are in `cache`."""

    def __init__(self, model, size):
        config, self.model, self.size = model.config, model, size
        self.token, self.position = zeros((1, 1), int), zeros((), int)
        self.rotation = nn.Variable.from_numpy_array(model.rotation([0]))
        self.cache = zeros((2 * config.blocks, config.key_heads, size, config.head_width), "f4")
        visible = nn.Variable.from_numpy_array(np.arange(size)) < self.position
        entries = []

        def attend(q, k, v):
            keys, values = self.cache[len(entries)], self.cache[len(entries) + 1]
            entries.extend([k, v])
            return cached_attention(q, k, v, keys, values, visible)

        self.logits = model.logits(model.features(self.token, self.rotation, attend))
        self.entries = F.cast(F.concatenate(*entries, axis=0), self.cache.dtype)
        self.step = nn.compile([self.logits, self.entries])

    def start_from(self, cache):
        self.cache.d[:, :, : cache.shape[2]] = cache
        self.cache.d[:, :, cache.shape[2] :] = 0

    def __call__(self, token, position):
        """The next token's logits. The keys and values of this one go into the cache."""
        self.token.d, self.position.d = token, position
        self.rotation.d = self.model.rotation([position])
        self.step()
        in_place(self.cache)[:, :, position] = in_place(self.entries)[:, :, 0]
        return self.logits.d.ravel()


def cached_attention(q, k, v, keys, values, visible):
    """One token attends to itself, and to the `visible` part of the cache, which is not copied."""
    key_heads, _, width = keys.shape
    # The heads that share their keys become the rows of one product.
    rows = q.reshape(1, key_heads, -1, width) / width**0.5
    past = F.where(visible, rows @ keys.swapaxes(1, 2), -np.inf)
    weights = F.softmax(F.concatenate(past, (rows * k).sum(axis=-1, keepdims=True)), axis=-1)
    return (weights[..., :-1] @ values + weights[..., -1:] * v).reshape(q.shape)


class Generator:
    """Continues one prompt at a time, and keeps its plans. Add the model's adapters first."""

    def __init__(self, model):
        self.prefill = functools.cache(functools.partial(Prefill, model))
        self.decode = functools.cache(functools.partial(Decode, model))

    def __call__(self, prompt, choose=np.argmax):
        """Yields tokens without end. `choose` picks each from its logits."""
        logits, cache = self.prefill(bucket(len(prompt), SHORTEST_PROMPT))(prompt)
        while True:
            used = cache.shape[2]
            decode = self.decode(bucket(used + 1, SMALLEST_CACHE))
            decode.start_from(cache)
            for position in range(used, decode.size):
                token = int(choose(logits))
                yield token
                logits = decode(token, position)
            cache = decode.cache.d
