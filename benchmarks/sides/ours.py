"""nnlayers: compiled, as the unchanged nnabla loop, or rebuilt at every step."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from benchmarks import models
from benchmarks.sides.weights import initial
from nnlayers.ext_utils import get_extension_context


class Layers:
    def __init__(self):
        self.parameters, self.statistics, self.position = [], {}, 0

    def parameter(self, shape, fan_in):
        if self.position == len(self.parameters):
            values = initial(self.position, shape, fan_in)
            self.parameters.append(nn.Variable.from_numpy_array(values, need_grad=True))
        self.position += 1
        return self.parameters[self.position - 1]

    relu, gelu, silu = staticmethod(F.relu), staticmethod(F.gelu), staticmethod(F.swish)
    sigmoid, tanh, exp = staticmethod(F.sigmoid), staticmethod(F.tanh), staticmethod(F.exp)
    leaky_relu = staticmethod(F.leaky_relu)
    transpose, broadcast = staticmethod(F.transpose), staticmethod(F.broadcast)
    lookup, dropout = staticmethod(F.embed), staticmethod(F.dropout)
    attention = staticmethod(F.scaled_dot_product_attention)

    def constant(self, make, *sizes):
        return nn.Variable.from_numpy_array(np.float32(make(*sizes)))

    def concatenate(self, parts, axis):
        return F.concatenate(*parts, axis=axis)

    def upsample(self, x):
        return F.interpolate(x, scale=(2, 2), mode="nearest")

    def conv(self, x, maps, kernel, stride=1, pad=0, groups=1, bias=False):
        fan_in = x.shape[1] // groups * kernel**2
        w = self.parameter((maps, x.shape[1] // groups, kernel, kernel), fan_in)
        b = self.parameter((maps,), fan_in) if bias else None
        return F.convolution(x, w, b, pad=(pad, pad), stride=(stride, stride), group=groups)

    def conv1d(self, x, maps, kernel, pad=0, dilation=1):
        fan_in = x.shape[1] * kernel
        w, b = self.parameter((maps, x.shape[1], kernel), fan_in), self.parameter((maps,), fan_in)
        return F.convolution(x, w, b, pad=(pad,), dilation=(dilation,))

    def deconv(self, x, maps, kernel, stride, pad, bias=False):
        fan_in = x.shape[1] * (kernel // stride) ** 2
        w = self.parameter((x.shape[1], maps, kernel, kernel), fan_in)
        b = self.parameter((maps,), fan_in) if bias else None
        return F.deconvolution(x, w, b, pad=(pad, pad), stride=(stride, stride))

    def linear(self, x, width, bias=True):
        w = self.parameter((x.shape[-1], width), x.shape[-1])
        b = self.parameter((width,), x.shape[-1]) if bias else None
        return F.affine(x, w, b, base_axis=x.ndim - 1)

    def batch_norm(self, x):
        shape = (1, x.shape[1], 1, 1)
        gamma, beta = self.parameter(shape, None), self.parameter(shape, 100)
        running = self.statistics.setdefault(
            self.position, (nn.Variable(shape), nn.Variable(shape))
        )
        return F.batch_normalization(x, beta, gamma, *running)

    def layer_norm(self, x):
        gamma, beta = self.parameter(x.shape[-1:], None), self.parameter(x.shape[-1:], 100)
        return F.layer_normalization(x, beta, gamma, batch_axis=tuple(range(x.ndim - 1)))

    def rms_norm(self, x):
        return F.rms_normalization(x, self.parameter(x.shape[-1:], None), eps=1e-5)

    def group_norm(self, x, groups):
        shape = (1, x.shape[1], 1, 1)
        gamma, beta = self.parameter(shape, None), self.parameter(shape, 100)
        return F.group_normalization(x, beta, gamma, groups)

    def max_pool(self, x, kernel, stride, pad):
        return F.max_pooling(x, (kernel, kernel), (stride, stride), pad=(pad, pad))

    def flatten(self, x):
        return F.reshape(x, (x.shape[0], -1))

    def average(self, x):
        return self.flatten(F.global_average_pooling(x))

    def table(self, rows, width, fan_in=1):
        return self.parameter((rows, width), fan_in)

    def embed(self, tokens, rows, width):
        return F.embed(tokens, self.table(rows, width))

    def causal_attention(self, packed, heads):
        batch, length, _ = packed.shape
        parts = F.split(F.reshape(packed, (batch, length, 3, heads, -1)), axis=2)
        q, k, v = (F.transpose(part, (0, 2, 1, 3)) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, causal=True)
        return F.reshape(F.transpose(y, (0, 2, 1, 3)), (batch, length, -1))

    def last_state(self, x, layers):
        batch, _, width = x.shape
        first = self.parameter((1, 4, width, 2 * width), width)
        rest = self.parameter((layers - 1, 1, 4, width, 2 * width), width)
        bias = self.parameter((layers, 1, 4, width), width)
        zeros = F.constant(0, (layers, 1, batch, width))
        steps = F.transpose(x, (1, 0, 2))
        _, states, _ = F.lstm(steps, zeros, zeros, first, rest, bias, num_layers=layers)
        return states[-1, 0]


class Side:
    """`mode` is "compiled", "fed" (compiled, with the loop's feeding), "loop" or "eager".

    "cuda" is compiled without cuDNN, and "mma" also without the instructions that only Hopper has.
    """

    def __init__(self, workload, batch, context, type_config, mode):
        extension = "cuda" if mode in ("cuda", "mma") else context
        self.context = get_extension_context(extension, type_config=type_config)
        if mode == "mma":
            self.context.memory.capability = min(self.context.memory.capability, 89)
        nn.set_default_context(self.context)
        self.workload, self.mode, self.layers = workload, mode, Layers()
        self.batch = workload.data(batch)
        self.inputs = [nn.Variable.from_numpy_array(array) for array in self.batch]
        self.loss = self._network()
        solver = {"adam": S.Adam, "adamw": S.AdamW, "momentum": S.Momentum}[workload.solver]
        self.solver = solver(workload.learning_rate)
        self.solver.set_parameters({str(i): w for i, w in enumerate(self.layers.parameters)})
        self.compiled = nn.compile(self.loss, solver=self.solver)

    def _network(self, checking=False):
        self.layers.position = 0
        model = getattr(models, self.workload.model)
        *inputs, target = self.inputs
        y = model(self.layers, *inputs, self.workload.classes, **self.workload.arguments(checking))
        criterion = F.squared_error if target.dtype.kind == "f" else F.softmax_cross_entropy
        y, *penalties = y if isinstance(y, tuple) else (y,)
        return sum(penalties, F.mean(criterion(y, target)))

    def gradients(self):
        loss = self._network(checking=True)
        step = nn.compile(loss, backward=True)
        for _ in range(2):  # On a GPU, the second run has the kernels that are timed.
            step()
        return float(loss.d), [np.array(w.g) for w in self.layers.parameters]

    def step(self):
        if self.mode in ("compiled", "cuda", "mma"):
            self.compiled()
            return
        for x, array in zip(self.inputs, self.batch, strict=True):
            x.d = array
        if self.mode == "fed":
            self.compiled()
        else:
            self.solver.zero_grad()
            if self.mode == "eager":
                with nn.auto_forward():
                    self.loss = self._network()
            else:
                self.loss.forward(clear_no_need_grad=True)
            self.loss.backward(clear_buffer=True)
            self.solver.update()
        float(self.loss.d)

    def release_memory(self):
        getattr(self.context.memory, "release_unused", lambda: None)()

    def wait(self):
        self.context.memory.synchronize()

    def profile(self):
        self.compiled.profile()
        return str(self.compiled.profile())
