"""Networks of 1-D convolutions."""


def wavenet(n, samples, levels, width=128, skip_width=256, stacks=3, depth=10):
    length = samples.shape[1]
    x, skips = n.transpose(n.embed(samples, levels, width), (0, 2, 1)), []
    dilations = [2**layer for layer in range(depth)] * stacks
    for dilation in dilations:
        # Both ends are padded, so the convolution is causal once the far end is cut off.
        h = n.conv1d(x, 2 * width, 2, dilation, dilation)[:, :, :length]
        h = n.tanh(h[:, :width]) * n.sigmoid(h[:, width:])
        skips.append(n.conv1d(h, skip_width, 1))
        if len(skips) < len(dilations):  # Nothing would read the last residual.
            x = x + n.conv1d(h, width, 1)
    h = n.conv1d(n.relu(sum(skips[1:], skips[0])), skip_width, 1)
    return n.transpose(n.conv1d(n.relu(h), levels, 1), (0, 2, 1))
