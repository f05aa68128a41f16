"""PythonFunction: nnabla's way to write a layer in Python. `nn.Function` is the faster one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nnlayers.graph.context import CONTEXT, Context, Mode
from nnlayers.graph.function import (
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    as_variable,
)
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.plan.fallback import RunsOnHost

__all__ = ["PythonFunction"]

#: By name, rules that build a PythonFunction's gradients as graph, in place of `backward_impl`.
_GRAPH_RULES: Mode[Mapping[str, Callable[..., Gradients]]] = Mode("graph_rules", {})


class PythonFunction:
    """A layer whose methods work on Variables: through `.d` and `.g`, or `.data` and `.grad`.

    It runs on the host, so a step on a GPU waits for it. It has first-order gradients only.
    """

    _ctx: Context | None = None

    def __init__(self, ctx: Context | None = None) -> None:
        self._ctx = ctx

    @property
    def ctx(self) -> Context:
        """The context under which its methods run; by default that of its node."""
        return self._ctx or CONTEXT.get()

    @property
    def name(self) -> str:
        return type(self).__name__

    def min_outputs(self) -> int:
        """The number of outputs."""
        return 1

    def setup_impl(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        """Give each output its shape, with `reset_shape(shape, True)`."""
        raise NotImplementedError(f"{self.name} must define setup_impl")

    def forward_impl(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        """Fill the outputs' values. State is updated outside, with `F.assign` on an output."""
        raise NotImplementedError(f"{self.name} must define forward_impl")

    def backward_impl(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        propagate_down: Sequence[bool],
        accum: Sequence[bool],
    ) -> None:
        """Fill the gradient of each input for which `propagate_down` is true.

        These start at zero and `accum` is never true, since adding up is the engine's job.
        """
        raise NotImplementedError(f"{self.name} must define backward_impl")

    def grad_depends_input_data(self, i: int, j: int) -> bool:
        """Whether gradient `i` reads input `j`. Whatever it says, all inputs are kept."""
        return True

    def grad_depends_output_data(self, i: int, o: int) -> bool:
        """Whether gradient `i` reads output `o`. Whatever it says, all outputs are kept."""
        return True

    def __call__(self, *inputs: Any, n_outputs: int = -1) -> Any:
        variables = [as_variable(x) for x in inputs]
        outputs = [Variable() for _ in range(self.min_outputs() if n_outputs < 0 else n_outputs)]
        self.setup_impl(variables, outputs)
        return _Forward(_Call(self, variables, [y.shape for y in outputs]))(*inputs)


class _Call:
    """One use of a PythonFunction. It is equal only to itself, so no two uses are merged."""

    def __init__(
        self, function: PythonFunction, inputs: Sequence[Variable], shapes: Sequence[Shape]
    ) -> None:
        self.function, self.shapes = function, shapes
        self._inputs = [(weakref.ref(x), x.need_grad) for x in inputs]
        self.leaves = [position for position, x in enumerate(inputs) if x.parent is None]

    def wanted(self) -> tuple[bool, ...]:
        """Which inputs need a gradient by now."""
        return tuple(getattr(alive(), "need_grad", then) for alive, then in self._inputs)


class _HostCall(RunsOnHost, Function):
    roles = (Role.DATA,)
    waits = True

    def __init__(self, call: _Call) -> None:
        self._call = call

    @property
    def name(self) -> str:
        return self._call.function.name

    def _run(self, method: str, inputs: Arrays, copies: list[Variable], *rest: Any) -> None:
        """Call `method` on `copies` of the `inputs`."""
        function = self._call.function
        with CONTEXT.scope(function._ctx or self.context):
            getattr(function, method)(copies, *rest)
        for position in self._call.leaves:
            after = copies[position].data.get_data("r")
            before = inputs[position].astype(after.dtype, copy=False)  # A cast is no change.
            if not np.array_equal(before, after, equal_nan=True):
                raise RuntimeError(
                    f"{self.name}.{method} changed input {position}, but it works on a copy: "
                    "return the new values as an output, and store them with F.assign"
                )


class _Forward(_HostCall):
    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(shape, self.context.dtype) for shape in self._call.shapes)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        results = [Variable._blank(y.shape, y.dtype) for y in outputs]
        self._run("forward_impl", inputs, list(map(Variable.from_numpy_array, inputs)), results)
        for output, result in zip(outputs, results, strict=True):
            np.copyto(output, result.data.get_data("r"), casting="unsafe")

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        if rule := _GRAPH_RULES.get().get(self.name):
            return rule(self._call.function, grads, inputs, outputs)
        wanted = self._call.wanted()
        if not any(wanted):
            return (None,) * len(inputs)
        found = _Backward(self._call, wanted)(*inputs, *outputs, *grads)
        remaining = iter(found if isinstance(found, tuple) else [found])
        return tuple(next(remaining) if flag else None for flag in wanted)


class _Backward(_HostCall):
    """The wanted gradients, from the inputs, the outputs and the outputs' gradients."""

    def __init__(self, call: _Call, wanted: tuple[bool, ...]) -> None:
        self._call, self._wanted = call, wanted

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(x.shape, self.context.dtype) for x in compress(inputs, self._wanted))

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        count, results = len(self._wanted), len(self._call.shapes)
        xs = [
            Variable.from_numpy_array(x, None, flag)
            for x, flag in zip(inputs, self._wanted, strict=False)
        ]
        for x in xs:
            x.g = np.zeros(x.shape, self.context.dtype)
        ys = list(map(Variable.from_numpy_array, inputs[count:-results], inputs[-results:]))
        self._run("backward_impl", inputs, xs, ys, list(self._wanted), [False] * count)
        for output, x in zip(outputs, compress(xs, self._wanted), strict=True):
            np.copyto(output, x.grad.get_data("r"), casting="unsafe")

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        raise NotImplementedError(
            f"{self.name}: a PythonFunction has no second-order gradient: use nn.Function"
        )
