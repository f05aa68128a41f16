"""Transformers."""

import numpy as np

BERT_VOCABULARY = 30522


def gpt(n, tokens, classes, width=384, heads=6, blocks=6):
    x = n.embed(tokens, classes, width) + n.table(tokens.shape[1], width)
    for _ in range(blocks):
        x = x + n.linear(n.causal_attention(n.linear(n.layer_norm(x), 3 * width), heads), width)
        x = x + n.linear(n.gelu(n.linear(n.layer_norm(x), 4 * width)), width)
    return n.linear(n.layer_norm(x), classes)


def _split_heads(n, x, heads):
    return n.transpose(x.reshape((*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def _join_heads(n, x):
    return n.transpose(x, (0, 2, 1, 3)).reshape((x.shape[0], x.shape[2], -1))


def _self_attention(n, x, heads, **options):
    width = x.shape[-1]
    packed = n.linear(x, 3 * width)
    q, k, v = (_split_heads(n, packed[..., i * width : (i + 1) * width], heads) for i in range(3))
    return n.linear(_join_heads(n, n.attention(q, k, v, **options)), width)


def _feed_forward(n, x):
    return n.linear(n.gelu(n.linear(x, 4 * x.shape[-1])), x.shape[-1])


def _pre_norm_blocks(n, x, heads, blocks, causal):
    for _ in range(blocks):
        x = x + _self_attention(n, n.layer_norm(x), heads, causal=causal)
        x = x + _feed_forward(n, n.layer_norm(x))
    return n.layer_norm(x)


def gpt2(n, tokens, vocabulary, width=768, heads=12, blocks=12):
    table = n.table(vocabulary, width, fan_in=width)
    x = n.lookup(tokens, table) + n.table(tokens.shape[1], width, fan_in=width)
    return _pre_norm_blocks(n, x, heads, blocks, causal=True) @ table.T


def vit(n, images, classes, width=384, heads=6, blocks=12, patch=16):
    batch = images.shape[0]
    patches = n.conv(images, width, patch, patch, bias=True).reshape((batch, width, -1))
    first = n.broadcast(n.table(1, width), (batch, 1, width))
    x = n.concatenate([first, n.transpose(patches, (0, 2, 1))], 1)
    x = _pre_norm_blocks(n, x + n.table(x.shape[1], width), heads, blocks, causal=False)
    return n.linear(x[:, 0], classes)


def bert(n, tokens, is_token, classes, width=768, heads=12, blocks=6, dropout=0.1):
    x = n.layer_norm(n.embed(tokens, BERT_VOCABULARY, width) + n.table(tokens.shape[1], width))
    for _ in range(blocks):
        attended = _self_attention(n, x, heads, mask=is_token[:, None, None], dropout=dropout)
        x = n.layer_norm(x + n.dropout(attended, dropout))
        x = n.layer_norm(x + n.dropout(_feed_forward(n, x), dropout))
    return n.linear(x[:, 0], classes)


def _rotations(length, head_width):
    angles = np.outer(range(length), 1e4 ** -(np.arange(0, head_width, 2) / head_width))
    return np.stack([np.cos(angles), np.sin(angles)])


def _rotate(n, x, cos, sin):
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return n.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama(n, tokens, vocabulary, width=576, heads=9, key_heads=3, hidden=1536, blocks=8):
    table, head_width = n.table(vocabulary, width, fan_in=width), width // heads
    rotations = n.constant(_rotations, tokens.shape[1], head_width)
    cos, sin = rotations[0], rotations[1]
    x = n.lookup(tokens, table)
    for _ in range(blocks):
        h = n.rms_norm(x)
        q, k, v = (
            _split_heads(n, n.linear(h, count * head_width, bias=False), count)
            for count in (heads, key_heads, key_heads)
        )
        h = n.attention(_rotate(n, q, cos, sin), _rotate(n, k, cos, sin), v, causal=True)
        x = x + n.linear(_join_heads(n, h), width, bias=False)
        h = n.rms_norm(x)
        gate, up = n.linear(h, hidden, bias=False), n.linear(h, hidden, bias=False)
        x = x + n.linear(n.silu(gate) * up, width, bias=False)
    return n.rms_norm(x) @ table.T
