"""A sketch as an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph.spec import DType
from nnlayers.io.onnx.sketch import ExportError, Sketch, Tensor

_OPSET = 18
_MOST_BYTES = 2**31 - (16 << 20)  # Protocol buffers stop at 2 GiB.
_SMALL_CONSTANT = 16


class Port(NamedTuple):
    """An input or an output. A size is a number, or a name if it follows the batch."""

    tensor: Tensor
    shape: list[int | str | None]
    dtype: DType


def serialized(sketch: Sketch, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> bytes:
    try:
        from onnx import helper, numpy_helper
    except ImportError as error:
        raise ImportError("export_onnx needs onnx: pip install 'nnlayers[onnx]'") from error
    nbytes = sum(values.nbytes for values in sketch.constants.values())
    if nbytes > _MOST_BYTES:
        raise ExportError(f"the parameters take {nbytes:,} bytes, past ONNX's limit of 2 GiB")

    names = {port.tensor: name for name, port in inputs.items()}
    taken = {*inputs, *outputs}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    initializers = []
    shared: dict[object, str] = {}
    for tensor, values in sketch.constants.items():
        small = values.size <= _SMALL_CONSTANT and tensor not in sketch.names
        key = (values.dtype, values.shape, values.tobytes()) if small else tensor
        if key not in shared:
            shared[key] = fresh(sketch.names.get(tensor, f"constant_{len(shared)}"))
            initializers.append(numpy_helper.from_array(values, shared[key]))
        names[tensor] = shared[key]

    nodes = []
    for number, call in enumerate(sketch.calls):
        title = f"{call.origin.partition(',')[0]}_{number}"
        names.update({y: fresh(f"{title}:{i}") for i, y in enumerate(call.outputs)})
        attributes: dict[str, Any] = {
            key: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
            for key, value in call.attributes.items()
        }
        ends = ([names[tensor] for tensor in side] for side in (call.inputs, call.outputs))
        nodes.append(helper.make_node(str(call.op), next(ends), next(ends), title, **attributes))
    nodes += [
        helper.make_node("Identity", [names[p.tensor]], [name]) for name, p in outputs.items()
    ]

    def declared(ports: Mapping[str, Port]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(p.dtype), p.shape)
            for name, p in ports.items()
        ]

    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "nnlayers", declared(inputs), declared(outputs), initializers),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="nnlayers",
    )
    contents: bytes = model.SerializeToString()
    return contents
