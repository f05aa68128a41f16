"""PyTorch at its best: channels-last, tuned cuDNN, TF32 or autocast, and a fused optimizer."""

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import models
from benchmarks.sides.weights import initial


class Builder:
    """Runs the model once, making each layer's module, which `Replayer` then hands out in order."""

    def __init__(self, device):
        self.device, self.modules, self.readers = device, torch.nn.ModuleList(), []

    def _fill(self, parameter, fan_in, ours=None, to_torch=lambda a: a, back=lambda a: a):
        values = to_torch(initial(len(self.readers), ours or tuple(parameter.shape), fan_in))
        parameter.data.copy_(torch.from_numpy(np.ascontiguousarray(values)))
        self.readers.append(lambda: back(parameter.grad.float().cpu().numpy()))

    def _add(self, module, *inputs):
        self.modules.append(module.to(self.device, memory_format=torch.channels_last))
        return module(*inputs)

    def _convolution(self, module, x, fan_in):
        for parameter in module.parameters():
            self._fill(parameter, fan_in)
        return self._add(module, x)

    def conv(self, x, maps, kernel, stride=1, pad=0, groups=1, bias=False):
        module = torch.nn.Conv2d(x.shape[1], maps, kernel, stride, pad, groups=groups, bias=bias)
        return self._convolution(module, x, x.shape[1] // groups * kernel**2)

    def conv1d(self, x, maps, kernel, pad=0, dilation=1):
        module = ChannelsLastConv1d(x.shape[1], maps, kernel, pad, dilation)
        return self._convolution(module, x, x.shape[1] * kernel)

    def deconv(self, x, maps, kernel, stride, pad, bias=False):
        module = torch.nn.ConvTranspose2d(x.shape[1], maps, kernel, stride, pad, bias=bias)
        return self._convolution(module, x, x.shape[1] * (kernel // stride) ** 2)

    def linear(self, x, width, bias=True):
        module = torch.nn.Linear(x.shape[-1], width, bias)
        self._fill(module.weight, x.shape[-1], (x.shape[-1], width), np.transpose, np.transpose)
        if bias:
            self._fill(module.bias, x.shape[-1])
        return self._add(module, x)

    def _norm(self, module, x):
        self._fill(module.weight, None)
        self._fill(module.bias, 100)
        return self._add(module, x)

    def batch_norm(self, x):
        return self._norm(torch.nn.BatchNorm2d(x.shape[1]), x)

    def layer_norm(self, x):
        return self._norm(torch.nn.LayerNorm(x.shape[-1]), x)

    def group_norm(self, x, groups):
        return self._norm(torch.nn.GroupNorm(groups, x.shape[1]), x)

    def rms_norm(self, x):
        module = torch.nn.RMSNorm(x.shape[-1], eps=1e-5)
        self._fill(module.weight, None)
        return self._add(module, x)

    def table(self, rows, width, fan_in=1):
        module = Table(rows, width)
        self._fill(module.weight, fan_in)
        return self._add(module)

    def constant(self, make, *sizes):
        return self._add(Constant(make(*sizes)))

    def embed(self, tokens, rows, width):
        module = torch.nn.Embedding(rows, width)
        self._fill(module.weight, 1)
        return self._add(module, tokens)

    def last_state(self, x, layers):
        width, number = x.shape[-1], len(self.readers)
        module = LastState(width, layers)
        shapes = (
            (1, 4, width, 2 * width),
            (layers - 1, 1, 4, width, 2 * width),
            (layers, 1, 4, width),
        )
        first, rest, bias = (initial(number + i, shape, width) for i, shape in enumerate(shapes))
        weights = np.concatenate([first[None], rest]).reshape(layers, 4 * width, 2 * width)
        for (w_x, w_h, b_x, b_h), w, b in zip(module.lstm.all_weights, weights, bias, strict=True):
            for target, values in ((w_x, w[:, :width]), (w_h, w[:, width:]), (b_x, b.ravel())):
                target.data.copy_(torch.from_numpy(values))
            b_h.data.zero_()

        def weight_grads():
            pairs = (torch.cat([w[0].grad, w[1].grad], 1) for w in module.lstm.all_weights)
            return torch.stack(list(pairs)).cpu().numpy()

        self.readers += [
            lambda: weight_grads()[0],
            lambda: weight_grads()[1:],
            lambda: torch.stack([w[2].grad for w in module.lstm.all_weights]).cpu().numpy(),
        ]
        return self._add(module, x)

    def __getattr__(self, name):
        return getattr(Replayer(()), name)


class Table(torch.nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(rows, width))

    def forward(self):
        return self.weight


class Constant(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = torch.nn.Buffer(torch.tensor(values, dtype=torch.float32))

    def forward(self):
        return self.values


class ChannelsLastConv1d(torch.nn.Module):
    """A 2-D convolution of height 1, because `Conv1d` has no channels-last layout."""

    def __init__(self, channels, maps, kernel, pad, dilation):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, maps, (1, kernel), 1, (0, pad), (1, dilation))

    def forward(self, x):
        return self.conv(x.unsqueeze(2)).squeeze(2)


class LastState(torch.nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.lstm = torch.nn.LSTM(width, width, layers)

    def forward(self, x):
        return self.lstm(x.transpose(0, 1))[1][0][-1]


class Replayer:
    def __init__(self, modules):
        self.modules, self.position = modules, 0

    def _next(self):
        self.position += 1
        return self.modules[self.position - 1]

    def conv(self, x, *sizes, **options):
        return self._next()(x)

    conv1d = deconv = conv
    linear = batch_norm = layer_norm = group_norm = rms_norm = embed = last_state = conv

    def table(self, *sizes, **options):
        return self._next()()

    constant = table

    def lookup(self, index, table):
        return F.embedding(index, table)

    def transpose(self, x, axes):
        return x.permute(axes)

    def broadcast(self, x, shape):
        return x.expand(shape)

    def concatenate(self, parts, axis):
        return torch.cat(parts, axis)

    def upsample(self, x):
        return F.interpolate(x, scale_factor=2, mode="nearest")

    def dropout(self, x, p):
        return F.dropout(x, p)

    def silu(self, x):
        return F.silu(x)

    def relu(self, x):
        return F.relu(x)

    def leaky_relu(self, x, slope):
        return F.leaky_relu(x, slope)

    def sigmoid(self, x):
        return x.sigmoid()

    def tanh(self, x):
        return x.tanh()

    def exp(self, x):
        return x.exp()

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def max_pool(self, x, kernel, stride, pad):
        return F.max_pool2d(x, kernel, stride, pad)

    def flatten(self, x):
        return x.flatten(1)

    def average(self, x):
        return x.mean((2, 3))

    def attention(self, q, k, v, mask=None, causal=False, dropout=0.0):
        grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped)

    def causal_attention(self, packed, heads):
        batch, length, _ = packed.shape
        q, k, v = (t.transpose(1, 2) for t in packed.view(batch, length, 3, heads, -1).unbind(2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y.transpose(1, 2).reshape(batch, length, -1)


class Side:
    """`mode` is "eager", "loop" (eager, fed and read at each step) or "compiled".

    On a GPU the compiled step is also captured whole in one CUDA graph.
    """

    def __init__(self, workload, batch, context, type_config, mode):
        self.gpu, self.mode = context in ("cuda", "cudnn"), mode
        device = "cuda" if self.gpu else "cpu"
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
            type_config != "float"
        )
        self.batch = [torch.from_numpy(array) for array in workload.data(batch)]
        self.inputs = [
            x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
            for x in (array.to(device, copy=True) for array in self.batch)
        ]
        model, classes = getattr(models, workload.model), workload.classes
        self.options, self.checked_options = workload.arguments(), workload.arguments(checking=True)
        self.builder = Builder(device)
        with torch.no_grad():
            model(self.builder, *(x[:2] for x in self.inputs[:-1]), classes, **self.options)
        modules = list(self.builder.modules)

        self.initial = [w.detach().cpu().clone() for w in self.builder.modules.parameters()]

        def loss(inputs, options, autocast=type_config == "bfloat16"):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                y, target = model(Replayer(modules), *inputs[:-1], classes, **options), inputs[-1]
                y, *penalties = y if isinstance(y, tuple) else (y,)
                if target.is_floating_point():
                    return sum(penalties, F.mse_loss(y, target))
                return sum(penalties, F.cross_entropy(y.flatten(0, -2), target.flatten()))

        self._plain_loss = loss
        self.loss = (
            torch.compile(loss, fullgraph=True, dynamic=False) if mode == "compiled" else loss
        )
        parameters, self.graph = self.builder.modules.parameters(), None
        self.captures = self.gpu and mode == "compiled"
        rate = workload.learning_rate
        if workload.solver == "momentum":
            self.optimizer = torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)
        else:
            kind = torch.optim.AdamW if workload.solver == "adamw" else torch.optim.Adam
            self.optimizer = kind(parameters, rate, fused=True, capturable=self.captures)

    def gradients(self, loss=None):
        with torch.no_grad():
            for w, values in zip(self.builder.modules.parameters(), self.initial, strict=True):
                w.copy_(values)
        self.optimizer.zero_grad(set_to_none=False)
        value = (loss or self.loss)(self.inputs, self.checked_options)
        value.backward()
        return value.item(), [read() for read in self.builder.readers]

    def exact_gradients(self):
        matmul = torch.backends.cuda.matmul
        allowed, matmul.allow_tf32 = matmul.allow_tf32, False
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            results = self.gradients(lambda *batch: self._plain_loss(*batch, autocast=False))
        matmul.allow_tf32 = allowed
        return results

    def _train(self):
        self.optimizer.zero_grad()
        loss = self.loss(self.inputs, self.options)
        loss.backward()
        self.optimizer.step()
        return loss

    def _capture(self):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._train()
        torch.cuda.synchronize()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._train()

    def step(self):
        if self.captures:
            if self.graph is None:
                self._capture()
            self.graph.replay()
        elif self.mode == "loop":
            for x, array in zip(self.inputs, self.batch, strict=True):
                x.copy_(array)
            self._train().item()
        else:
            self._train()

    def release_memory(self):
        torch.cuda.empty_cache()

    def wait(self):
        if self.gpu:
            torch.cuda.synchronize()
