"""NnpNetworkPass: changes to a stored network, made while its graph is built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nnlayers.graph.variable import Variable

Callback = TypeVar("Callback", bound=Callable[..., Any])


@dataclass(eq=False)
class StoredVariable:
    """What a callback sees of a variable: its message, and its Variable once that is made."""

    proto: Any
    variable: Variable | None = None

    @property
    def name(self) -> str:
        return str(self.proto.name)


@dataclass(eq=False)
class StoredFunction:
    """What a callback sees of a function, just before it is called."""

    proto: Any
    inputs: list[StoredVariable] = field(default_factory=list)
    outputs: list[StoredVariable] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.proto.name)


class NnpNetworkPass:
    """Collects changes; pass it to `NnpLoader.get_network` as `callback`."""

    def __init__(self, verbose: int = 0) -> None:
        self.verbose = verbose
        self._callbacks: dict[tuple[str, str], list[Callable[..., Any]]] = defaultdict(list)
        self._dropped: set[str] = set()
        self._bypassed: dict[str, tuple[int, int]] = {}
        self._ends: set[str] = set()
        self._fixes_parameters = False

    def _on(self, event: str, name: str) -> Callable[[Callback], Callback]:
        def register(callback: Callback) -> Callback:
            self._callbacks[event, name].append(callback)
            return callback

        return register

    def _notify(self, event: str, name: str, *arguments: Any) -> None:
        for callback in self._callbacks.get((event, name), ()):
            callback(*arguments)

    def on_generate_variable(self, name: str) -> Callable[[Callback], Callback]:
        """Decorates `callback(v)`, which may change `v.proto` or set `v.variable`."""
        return self._on("variable", name)

    def on_generate_function_by_name(self, name: str) -> Callable[[Callback], Callback]:
        """Decorates `callback(f)`, which may change `f.proto`. `f.inputs` have their Variables."""
        return self._on("name", name)

    def on_generate_function_by_type(self, name: str) -> Callable[[Callback], Callback]:
        """As `on_generate_function_by_name`, for every function of a type such as "Affine"."""
        return self._on("type", name)

    def on_function_pass_by_name(self, name: str) -> Callable[[Callback], Callback]:
        """Decorates `callback(f, variables, parameters)`, which runs before the others."""
        return self._on("pass by name", name)

    def on_function_pass_by_type(self, name: str) -> Callable[[Callback], Callback]:
        """As `on_function_pass_by_name`, for every function of a type."""
        return self._on("pass by type", name)

    def drop_function(self, *names: str) -> None:
        """Leave these functions out. What reads their outputs gets new inputs."""
        self._dropped.update(names)

    def remove_and_rewire(self, name: str, i: int = 0, o: int = 0) -> None:
        """Leave a function out, and use its input `i` in place of its output `o`."""
        self._bypassed[name] = (i, o)

    def use_up_to(self, *names: str) -> None:
        """Leave out all that is computed from these variables."""
        self._ends.update(names)

    def fix_parameters(self) -> None:
        """Set `need_grad` to False on the network's parameters."""
        self._fixes_parameters = True

    def set_variable(self, name: str, input_var: Variable) -> None:
        """Use `input_var`, of any shape, as the input or parameter `name`."""
        self.on_generate_variable(name)(lambda v: setattr(v, "variable", input_var))

    def set_batch_normalization_batch_stat_all(self, batch_stat: bool) -> None:
        """Normalise by each batch's statistics, or else by the running ones."""

        @self.on_generate_function_by_type("BatchNormalization")
        def change(f: StoredFunction) -> None:
            f.proto.batch_normalization_param.batch_stat = batch_stat

    def force_average_pooling_global(self, name: str, by_type: bool = False) -> None:
        """Make an AveragePooling's window as large as its input."""

        @self._on("type" if by_type else "name", name)
        def change(f: StoredFunction) -> None:
            pooling = f.proto.average_pooling_param
            pooling.kernel.dim[:] = pooling.stride.dim[:] = _pooled_sizes(f)

    def check_average_pooling_global(self, name: str, by_type: bool = False) -> None:
        """Raise unless an AveragePooling's window is as large as its input."""

        @self._on("type" if by_type else "name", name)
        def check(f: StoredFunction) -> None:
            kernel = tuple(f.proto.average_pooling_param.kernel.dim)
            if kernel != _pooled_sizes(f):
                raise ValueError(f"{f.name} pools {kernel} of {_pooled_sizes(f)}, so is not global")


def _pooled_sizes(f: StoredFunction) -> tuple[int, ...]:
    pooling, x = f.proto.average_pooling_param, f.inputs[0].variable
    assert x is not None
    return (x.shape[:-1] if pooling.channel_last else x.shape)[-len(pooling.kernel.dim) :]
