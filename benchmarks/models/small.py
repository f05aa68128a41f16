"""Networks whose steps are short, or made of many small products."""


def lenet(n, x, classes):
    for _ in range(2):
        x = n.relu(n.max_pool(n.conv(x, 16, 5, bias=True), 2, 2, 0))
    return n.linear(n.relu(n.linear(n.flatten(x), 50)), classes)


def mlp(n, x, classes):
    return n.linear(n.relu(n.linear(n.relu(n.linear(x, 1024)), 1024)), classes)


def lstm(n, x, classes):
    return n.linear(n.last_state(x, layers=2), classes)
