"""`nnabla.utils.save` and `nnabla.utils.load`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import nnlayers.functions as F
from nnlayers.compat.config import nnabla_config
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.variable import Variable, forward_all
from nnlayers.initializer import (
    BaseInitializer,
    ConstantInitializer,
    NormalInitializer,
    RangeInitializer,
    UniformInitializer,
)
from nnlayers.io import nnp, parameters
from nnlayers.io.files import File, FileFormatError, name_of
from nnlayers.io.nnp import container
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameters
from nnlayers.parameter import parameter_scope, set_parameter

__all__ = ["load", "save"]

_POSITION_OF_FORMAT = 6


@functools.wraps(nnp.save)
def save(*args: Any, **kwargs: Any) -> None:
    if len(args) <= _POSITION_OF_FORMAT:
        kwargs.setdefault("parameter_format", nnabla_config.get("MISC", "nnp_param_format"))
    nnp.save(*args, **kwargs)


class _Named:
    """A network's variable. `variable_instance` is its Variable."""

    def __init__(self, name: str, variable: Variable) -> None:
        self.name, self.variable_instance, self.shape = name, variable, variable.shape


class _Outputs:
    def __init__(self, outputs: Sequence[_Named]) -> None:
        self._outputs = [y.variable_instance for y in outputs]

    def forward(self, *args: Any, **kwargs: Any) -> None:
        forward_all(self._outputs, *args, **kwargs)


def _network(proto: Any, batch_size: int | None, origin: str) -> SimpleNamespace:
    built = nnp.NnpNetwork(proto, batch_size, origin=origin)
    return SimpleNamespace(
        name=built.name,
        batch_size=built.batch_size,
        inputs=list(built.inputs),
        outputs=list(built.outputs),
        parameters=list(built.parameters),
        variables={name: _Named(name, x) for name, x in built.variables.items()},
    )


def _generator(proto: Any) -> BaseInitializer:
    """What fills an input that no data set does."""
    scale = proto.multiplier
    makers: dict[str, Callable[[], BaseInitializer]] = {
        "Constant": lambda: ConstantInitializer(scale),
        "Normal": lambda: NormalInitializer(scale),
        "Range": lambda: RangeInitializer(0, scale),
        "Uniform": lambda: UniformInitializer((-scale, scale)),
    }
    return makers[proto.type]()


def _executor(proto: Any, networks: dict[str, SimpleNamespace], origin: str) -> SimpleNamespace:
    try:
        network = networks[proto.network_name]
        named = network.variables
        data = {named[v.variable_name]: v.data_name for v in proto.data_variable}
        generators = {named[v.variable_name]: _generator(v) for v in proto.generator_variable}
        outputs = {named[v.variable_name]: [v.type, v.data_name] for v in proto.output_variable}
        losses = [named[v.variable_name] for v in proto.loss_variable]
    except KeyError as error:
        raise FileFormatError(
            f"{origin}: executor {proto.name!r} names the unknown {error}"
        ) from None
    backward = proto.need_back_propagation and losses
    return SimpleNamespace(
        proto=proto,
        network=network,
        num_evaluations=max(proto.num_evaluations, 1),
        repeat_evaluation_type=proto.repeat_evaluation_type,
        need_back_propagation=proto.need_back_propagation,
        no_image_normalization=proto.no_image_normalization,
        dataset_assign=data,
        generator_assign=generators,
        output_assign=outputs,
        loss_variables=losses,
        parameters={named[name]: name for name in network.parameters},
        parameter_learning_rate_multipliers={
            named[v.variable_name]: v.learning_rate_multiplier
            for v in proto.parameter_variable
            if v.variable_name in named  # One that no function reads is never built.
        },
        forward_target=_Outputs(list(outputs)),
        backward_target=F.sink(*(y.variable_instance for y in losses)) if backward else None,
    )


def load(
    filenames: File | Sequence[File],
    prepare_data_iterator: bool = True,
    batch_size: int | None = None,
    exclude_parameter: bool = False,
    parameter_only: bool = False,
    extension: str = ".nntxt",
    context: str | None = None,
) -> SimpleNamespace:
    """Load the files' parameters into the current scope, and build their networks.

    The result has `networks` and `executors` by name, and `proto`. `context` is an extension's
    name, with an optional ":type_config".
    """
    files: Sequence[Any] = filenames if isinstance(filenames, (list, tuple)) else [filenames]
    origin = ", ".join(map(name_of, files))
    proto, stored = messages().NNablaProtoBuf(), {}
    for file in files:
        if name_of(file).lower().endswith((".h5", ".safetensors")):
            stored.update(parameters.read_parameters(file))
        else:
            contents = container.read(file, extension)
            proto.MergeFrom(contents.proto)
            stored.update(contents.parameters)
    if exclude_parameter:
        stored = {}
    parameters.check_fit(stored, origin)

    name, _, type_config = (context or "").partition(":")
    chosen = get_extension_context(name, type_config=type_config or "float") if name else None
    info = SimpleNamespace(proto=proto, batch_size=batch_size, networks={}, executors={})
    info.default_context = chosen or CONTEXT.get()
    info.global_config = SimpleNamespace(default_context=info.default_context)

    def build() -> None:
        with CONTEXT.scope(info.default_context):
            info.networks = {n.name: _network(n, batch_size, origin) for n in proto.network}
        info.executors = {e.name: _executor(e, info.networks, origin) for e in proto.executor}

    if not parameter_only:
        _rehearse(build, stored)
    parameters.restore(stored)
    if not parameter_only:
        build()
    return info


def _rehearse(build: Callable[[], None], stored: StoredParameters) -> None:
    """Build once in a scope apart, so that a broken network changes no parameter."""
    with warnings.catch_warnings(action="ignore"), parameter_scope("", {}):
        for name, (values, _) in stored.items():
            set_parameter(name, Variable(values.shape))
        build()
