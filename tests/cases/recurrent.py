import numpy as np
from scipy.special import expit

import nnlayers.functions as F
from tests.support.case import Case


def elman(activation):
    return lambda w, b, x, h: (activation(np.hstack([x, h]) @ w.T + b),)


def lstm_step(w, b, x, h, c):
    i, f, g, o = np.hstack([x, h]) @ w.mT + b[:, None]
    c = expit(f) * c + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(c), c


def gru_step(w, b, x, h):
    r, z = expit(np.hstack([x, h]) @ w[:2].mT + b[:2, None])
    for_x, for_h = np.hsplit(w[2], [x.shape[1]])
    return (z * h + (1 - z) * np.tanh(x @ for_x.T + b[2] + r * (h @ for_h.T + b[3])),)


def layers(step):
    def reference(x, *rest):
        *states, first, later, bias = rest
        finals = np.array(states)
        for layer, weights in enumerate([first, *(() if later is None else later)]):
            outputs = np.zeros((len(weights), *x.shape[:2], finals.shape[-1]))
            for d, w in enumerate(weights):
                b = np.zeros((4, w.shape[-2])) if bias is None else bias[layer, d]
                for t in range(len(x))[:: -1 if d else 1]:
                    finals[:, layer, d] = step(w, b, x[t], *finals[:, layer, d])
                    outputs[d, t] = finals[0, layer, d]
            x = np.concatenate(outputs, axis=-1)
        return (x, *finals)

    return reference


CASES = [
    Case(
        F.rnn,
        layers(elman(np.tanh)),
        [(3, 2, 4), (2, 2, 2, 3), (2, 3, 7), (1, 2, 3, 9), (2, 2, 3)],
        {"num_layers": 2, "bidirectional": True},
        domain=(-1, 1),
    ),
    Case(
        F.rnn,
        layers(elman(lambda z: np.maximum(z, 0))),
        [(1, 2, 4), (1, 1, 2, 3), (1, 3, 7), None, (1, 1, 3)],
        {"nonlinearity": "relu"},
        name="rnn_relu",
    ),
    Case(
        F.lstm,
        layers(lstm_step),
        [(3, 2, 2), (1, 2, 2, 3), (1, 2, 2, 3), (2, 4, 3, 5), None, (1, 2, 4, 3)],
        {"bidirectional": True},
        domain=(-1, 1),
    ),
    Case(
        F.gru,
        layers(gru_step),
        [(3, 2, 2), (2, 1, 2, 3), (1, 3, 3, 5), (1, 1, 3, 3, 6), (2, 1, 4, 3)],
        {"num_layers": 2, "dropout": 0.5, "training": False},
        domain=(-1, 1),
    ),
    Case(
        F.gru,
        layers(gru_step),
        [(2, 2, 129), (1, 1, 2, 130), (1, 3, 130, 259), None, None],
        domain=(-0.2, 0.2),
        order=1,
        name="gru_padded",
    ),
]
