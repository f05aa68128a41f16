"""An LSTM language model, trained by truncated backpropagation through time."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np

BATCH, STEPS, WORDS, SIZE = 3, 4, 7, 6
text = (np.arange(BATCH * 41) ** 2 % WORDS).reshape(BATCH, -1)

x, t = nn.Variable((BATCH, STEPS)), nn.Variable((BATCH, STEPS))
h0, c0 = nn.Variable((BATCH, SIZE)), nn.Variable((BATCH, SIZE))
h0.data.zero()
c0.data.zero()
h, c, losses = h0, c0, []
for step, word in enumerate(F.split(x, axis=1)):
    h, c = PF.lstm_cell(PF.embed(word, WORDS, SIZE, name="words"), h, c, SIZE, name="cell")
    logits = PF.affine(h, WORDS, name="out")
    losses.append(F.mean(F.softmax_cross_entropy(logits, t[:, step].reshape((BATCH, 1)))))
h.persistent = c.persistent = True
loss = sum(losses) / STEPS


def clip_gradients(parameters, limit):
    norm = np.sqrt(sum(float(F.sum(p.grad**2).data) for p in parameters))
    if norm > limit:
        for parameter in parameters:
            parameter.grad *= limit / norm
    return norm


solver = S.Sgd(2.0)
solver.set_parameters(nn.get_parameters())
for start in range(0, 10 * STEPS, STEPS):
    x.d, t.d = text[:, start : start + STEPS], text[:, start + 1 : start + STEPS + 1]
    solver.zero_grad()
    loss.forward(clear_no_need_grad=True)
    loss.backward(clear_buffer=True)
    norm = clip_gradients(nn.get_parameters().values(), 0.3)
    solver.update()
    h0.data.copy_from(h.data)
    c0.d = c.d
    print("loss", loss.d, norm)
