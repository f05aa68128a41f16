"""Finds how a graph depends on its batch size, by comparing its sketches at three sizes.

Two sizes settle each formula, and the third checks it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.io.onnx.rebatch import needs_fixed_batch
from nnlayers.io.onnx.sketch import Call, Sketch, Tensor


def generalize(sketches: Sequence[Sketch], sizes: Sequence[int], source: Tensor, axis: int) -> None:
    """Make the first sketch compute its constants from the size of `source` on `axis`."""
    sketch, calls = sketches[0], sketches[0].calls
    for other in sketches[1:]:
        for ours, theirs in zip(calls, [*other.calls, None], strict=False):
            if ours != theirs:
                raise needs_fixed_batch(ours.origin, "its structure depends on the batch size")
    sketch.calls, sketch.origin = [], "Batch"
    batch = sketch("Gather", sketch("Shape", source), sketch.constant(axis))
    computed: dict[Tensor, Tensor] = {}
    formulas: dict[tuple[object, ...], Tensor] = {}

    def general(tensor: Tensor, call: Call) -> Tensor:
        if tensor in sketch.constants and tensor not in computed:
            values = [each.constants[tensor] for each in sketches]
            computed[tensor] = tensor
            if tensor not in sketch.names and any(_key(v) != _key(values[0]) for v in values[1:]):
                key = tuple(map(_key, values))
                if key not in formulas:
                    formulas[key] = _formula(sketch, batch, values, sizes, call.origin)
                computed[tensor] = formulas[key]
        return computed.get(tensor, tensor)

    for call in calls:
        inputs = tuple(general(tensor, call) for tensor in call.inputs)
        sketch.calls.append(call._replace(inputs=inputs))


def _key(values: np.ndarray) -> tuple[object, ...]:
    return values.shape, values.dtype, values.tobytes()


def _formula(
    sketch: Sketch, batch: Tensor, values: list[np.ndarray], sizes: Sequence[int], origin: str
) -> Tensor:
    """What gives `values` at `sizes`: a sum with a multiple of the batch, or a mean's factor."""
    first, dtype = values[0], values[0].dtype
    pairs = list(zip(values, sizes, strict=True))
    if all(v.shape == first.shape for v in values):
        slope = (values[1] - first) // (sizes[1] - sizes[0])
        offset = first - slope * sizes[0]
        if all(np.array_equal(v, offset + slope * n) for v, n in pairs):
            product = sketch(
                "Mul", sketch.cast(batch, np.int64, dtype), sketch.constant(slope, dtype)
            )
            return sketch("Add", product, sketch.constant(offset, dtype))
        for op, power in (("Div", -1), ("Mul", 1)):
            factors = [v / float(n) ** power for v, n in pairs]
            if dtype.kind == "f" and np.allclose(factors, factors[0], rtol=1e-6, atol=0):
                factor = sketch.constant(np.mean(factors, axis=0), dtype)
                return sketch(op, factor, sketch.cast(batch, np.int64, dtype))
    raise needs_fixed_batch(origin, "it holds a constant that depends on the batch size")
