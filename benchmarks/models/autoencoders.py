"""Autoencoders."""

import math

#: The length of the code that `vae` draws for an image.
LATENT_WIDTH = 128


def _encode(n, x, widths):
    x = n.leaky_relu(n.conv(x, widths[0], 4, 2, 1, bias=True), 0.2)
    for maps in widths[1:]:
        x = n.leaky_relu(n.batch_norm(n.conv(x, maps, 4, 2, 1)), 0.2)
    x = n.flatten(x)
    return n.linear(x, LATENT_WIDTH), n.linear(x, LATENT_WIDTH)


def _decode(n, code, widths, side, channels):
    x = n.linear(code, widths[0] * side**2).reshape((code.shape[0], widths[0], side, side))
    for maps in widths[1:]:
        x = n.deconv(n.relu(n.batch_norm(x)), maps, 4, 2, 1)
    return n.tanh(n.deconv(n.relu(n.batch_norm(x)), channels, 4, 2, 1, bias=True))


def vae(n, images, noise, channels, widths=(128, 256, 512, 1024)):
    """The reconstruction, and the code's KL divergence for each of the image's values."""
    mean, log_variance = _encode(n, images, widths)
    code = mean + n.exp(0.5 * log_variance) * noise
    divergence = 0.5 * (mean * mean + n.exp(log_variance) - log_variance - 1).sum()
    side = images.shape[-1] >> len(widths)
    return _decode(n, code, widths[::-1], side, channels), divergence / math.prod(images.shape)
