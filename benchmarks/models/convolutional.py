"""Convolutional networks."""

import numpy as np

#: The steps of the diffusion that `unet` undoes.
NOISE_LEVELS = 1000


def _conv_norm(n, x, maps, kernel, stride=1, groups=1):
    return n.batch_norm(n.conv(x, maps, kernel, stride, kernel // 2, groups))


def _residual(n, x, h, stride):
    fits = stride == 1 and x.shape[1] == h.shape[1]
    return n.relu(h + (x if fits else _conv_norm(n, x, h.shape[1], 1, stride)))


def resnet18(n, x, classes, width=64):
    x = n.relu(_conv_norm(n, x, width, 3))
    for stage in range(4):
        for block in range(2):
            stride = 2 if stage and not block else 1
            h = n.relu(_conv_norm(n, x, width << stage, 3, stride))
            x = _residual(n, x, _conv_norm(n, h, width << stage, 3), stride)
    return n.linear(n.average(x), classes)


def resnet50(n, x, classes):
    x = n.max_pool(n.relu(_conv_norm(n, x, 64, 7, 2)), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            h = n.relu(_conv_norm(n, x, 64 << stage, 1))
            h = n.relu(_conv_norm(n, h, 64 << stage, 3, stride))
            x = _residual(n, x, _conv_norm(n, h, 256 << stage, 1), stride)
    return n.linear(n.average(x), classes)


def depthwise(n, x, classes):
    x = n.relu(_conv_norm(n, x, 32, 3))
    for maps, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        x = n.relu(_conv_norm(n, x, x.shape[1], 3, stride, groups=x.shape[1]))
        x = n.relu(_conv_norm(n, x, maps, 1))
    return n.linear(n.average(x), classes)


def _squeeze_and_excite(n, x, hidden):
    gate = n.sigmoid(n.linear(n.silu(n.linear(n.average(x), hidden)), x.shape[1]))
    return x * gate[:, :, None, None]


def regnety(n, x, classes, widths=(64, 128, 320, 768), depths=(1, 3, 8, 2), group_width=16):
    """With SiLU: through ReLU, rounding alone moves the gradients by more than the check allows."""
    x = n.silu(_conv_norm(n, x, 32, 3, 2))
    for maps, depth in zip(widths, depths, strict=True):
        for block in range(depth):
            stride = 1 if block else 2
            h = n.silu(_conv_norm(n, x, maps, 1))
            h = n.silu(_conv_norm(n, h, maps, 3, stride, groups=maps // group_width))
            h = _squeeze_and_excite(n, h, x.shape[1] // 4)
            x = n.silu(_conv_norm(n, h, maps, 1) + (x if block else _conv_norm(n, x, maps, 1, 2)))
    return n.linear(n.average(x), classes)


def _norm_channels(n, x):
    return n.transpose(n.layer_norm(n.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))


def convnext(n, x, classes, width=96, depths=(3, 3, 9, 3)):
    x = _norm_channels(n, n.conv(x, width, 4, 4, bias=True))
    for stage, depth in enumerate(depths):
        maps = width << stage
        if stage:
            x = n.conv(_norm_channels(n, x), maps, 2, 2, bias=True)
        for _ in range(depth):
            h = n.transpose(n.conv(x, maps, 7, 1, 3, groups=maps, bias=True), (0, 2, 3, 1))
            h = n.linear(n.gelu(n.linear(n.layer_norm(h), 4 * maps)), maps)
            x = x + n.transpose(h * n.table(1, maps), (0, 3, 1, 2))
    return n.linear(n.layer_norm(n.average(x)), classes)


def _sinusoids(width):
    angles = np.outer(range(NOISE_LEVELS), 1e4 ** -np.linspace(0, 1, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


def _norm_conv(n, x, maps):
    return n.conv(n.silu(n.group_norm(x, 32)), maps, 3, 1, 1, bias=True)


def _timed_block(n, x, time, maps):
    h = _norm_conv(n, x, maps) + n.linear(n.silu(time), maps)[:, :, None, None]
    return _norm_conv(n, h, maps) + (x if x.shape[1] == maps else n.conv(x, maps, 1, bias=True))


def unet(n, x, noise_level, channels, widths=(128, 256, 256)):
    time = n.lookup(noise_level, n.constant(_sinusoids, widths[0]))
    time = n.linear(n.silu(n.linear(time, 4 * widths[0])), 4 * widths[0])
    x, skips = n.conv(x, widths[0], 3, 1, 1, bias=True), []
    for level, maps in enumerate(widths):
        if level:
            x = n.conv(x, x.shape[1], 3, 2, 1, bias=True)
        for _ in range(2):
            x = _timed_block(n, x, time, maps)
            skips.append(x)
    x = _timed_block(n, x, time, widths[-1])
    for level, maps in enumerate(widths[::-1]):
        if level:
            x = n.conv(n.upsample(x), x.shape[1], 3, 1, 1, bias=True)
        for _ in range(2):
            x = _timed_block(n, n.concatenate([x, skips.pop()], 1), time, maps)
    return _norm_conv(n, x, channels)
