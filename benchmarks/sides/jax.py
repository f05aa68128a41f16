"""JAX: the whole step under `jit`, channels-last, with its state donated."""

import functools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models
from benchmarks.sides.weights import initial
from benchmarks.workloads import LEARNING_RATE


class Layers:
    """Makes the parameters if it is given none. XLA chooses the layouts."""

    def __init__(self, parameters):
        self.parameters, self.position = parameters, 0

    def parameter(self, shape, fan_in):
        if self.position == len(self.parameters):
            self.parameters.append(initial(self.position, shape, fan_in))
        self.position += 1
        return self.parameters[self.position - 1]

    relu, gelu = staticmethod(jax.nn.relu), staticmethod(jax.nn.gelu)

    def conv(self, x, maps, kernel, stride=1, pad=0, groups=1, bias=False):
        fan_in = x.shape[1] // groups * kernel**2
        w = self.parameter((maps, x.shape[1] // groups, kernel, kernel), fan_in)
        y = jax.lax.conv_general_dilated(
            x, w, (stride,) * 2, [(pad, pad)] * 2, feature_group_count=groups
        )
        return y + self.parameter((maps,), fan_in)[:, None, None] if bias else y

    def linear(self, x, width):
        w = self.parameter((x.shape[-1], width), x.shape[-1])
        return x @ w + self.parameter((width,), x.shape[-1])

    def _norm(self, x, axes, shape):
        unit = (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
        return unit * self.parameter(shape, None) + self.parameter(shape, 100)

    def batch_norm(self, x):
        return self._norm(x, (0, 2, 3), (1, x.shape[1], 1, 1))

    def layer_norm(self, x):
        return self._norm(x, -1, x.shape[-1:])

    def max_pool(self, x, kernel, stride, pad):
        sizes = (1, 1, kernel, kernel), (1, 1, stride, stride), [(0, 0)] * 2 + [(pad, pad)] * 2
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *sizes)

    def flatten(self, x):
        return x.reshape(x.shape[0], -1)

    def average(self, x):
        return x.mean((2, 3))

    def table(self, rows, width):
        return self.parameter((rows, width), 1)

    def embed(self, tokens, rows, width):
        return jnp.asarray(self.table(rows, width))[tokens]

    def causal_attention(self, packed, heads):
        parts = packed.reshape(*packed.shape[:2], 3, heads, -1)
        y = jax.nn.dot_product_attention(*(parts[:, :, i] for i in range(3)), is_causal=True)
        return y.reshape(*packed.shape[:2], -1)


def _update(solver, t, w, g, m, v):
    if solver == "momentum":
        m = 0.9 * m + LEARNING_RATE * g
        return w - m, m, v
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w - rate * m / (jnp.sqrt(v) + 1e-8) - (1e-4 * w if solver == "adamw" else 0), m, v


class Side:
    def __init__(self, workload, batch, context, type_config, mode):
        self.batch = jax.device_put(workload.data(batch))
        model = functools.partial(getattr(models, workload.model), **dict(workload.options))
        made = []
        jax.eval_shape(lambda x: model(Layers(made), x, workload.classes), self.batch[0])

        def loss(parameters, x, labels):
            logits = jax.nn.log_softmax(model(Layers(parameters), x, workload.classes))
            return -jnp.take_along_axis(logits, labels[..., None], -1).mean()

        def step(state, x, labels):
            t, weights, *moments = state
            value, grads = jax.value_and_grad(loss)(list(weights), x, labels)
            update = functools.partial(_update, workload.solver, t + 1)
            return (t + 1, *zip(*map(update, weights, grads, *moments), strict=True)), value

        self._loss, self._step = loss, jax.jit(step, donate_argnums=0)
        zeros = [tuple(map(jnp.zeros_like, made)) for _ in range(2)]
        self.state = (jnp.float32(0), tuple(map(jnp.asarray, made)), *zeros)

    def gradients(self):
        value, grads = jax.jit(jax.value_and_grad(self._loss))(list(self.state[1]), *self.batch)
        return float(value), [np.asarray(grad) for grad in grads]

    def exact_gradients(self):
        with jax.default_matmul_precision("highest"):
            return self.gradients()

    def step(self):
        self.state, _ = self._step(self.state, *self.batch)

    def release_memory(self):
        """JAX keeps its pool."""

    def wait(self):
        jax.block_until_ready(self.state)
