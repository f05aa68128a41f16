"""The benchmark's networks, written once against a small set of layers that each side supplies.

Every side makes its parameters in the same order, so that they can start from equal weights.
"""


def lenet(n, x, classes):
    for _ in range(2):
        x = n.relu(n.max_pool(n.conv(x, 16, 5, bias=True), 2, 2, 0))
    return n.linear(n.relu(n.linear(n.flatten(x), 50)), classes)


def mlp(n, x, classes):
    return n.linear(n.relu(n.linear(n.relu(n.linear(x, 1024)), 1024)), classes)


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


def gpt(n, tokens, classes, width=384, heads=6, blocks=6):
    x = n.embed(tokens, classes, width) + n.table(tokens.shape[1], width)
    for _ in range(blocks):
        x = x + n.linear(n.causal_attention(n.linear(n.layer_norm(x), 3 * width), heads), width)
        x = x + n.linear(n.gelu(n.linear(n.layer_norm(x), 4 * width)), width)
    return n.linear(n.layer_norm(x), classes)


def lstm(n, x, classes):
    return n.linear(n.last_state(x, layers=2), classes)
