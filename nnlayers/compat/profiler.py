"""`nnabla.utils.profiler`: the time of each node by itself, and of the whole graph."""

from __future__ import annotations

import csv
import sys
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import nnlayers.functions as F
from nnlayers.compat.top_level import __version__
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT
from nnlayers.graph.node import Node
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.parameter import get_parameters
from nnlayers.solvers.solver import Solver

__all__ = ["GraphProfiler", "GraphProfilerCsvWriter", "ProfileStat"]

_PER_SECOND = {"m": 1e3, "u": 1e6, "n": 1e9}
_WHOLE = {
    "forward_all": "forward all",
    "backward_all": "backward all",
    "training": "training(forward + backward + update)",
}


class ProfileStat(NamedTuple):
    parameter_scope: str | None
    inputs_shape: list[tuple[int, ...]]
    args_info: Any
    function_name: str
    mean_time: str
    n_run: int


class GraphProfiler:
    """Times `graph`, and with `solver` its training, which changes the parameters.

    A node alone is not fused with its neighbours, so the nodes' times add up to more than the
    graph's. `time_scale` is "m", "u" or "n", for milli-, micro- or nanoseconds.
    """

    def __init__(
        self,
        graph: Variable,
        device_id: str | int,
        ext_name: str,
        solver: Solver | None = None,
        n_run: int = 100,
        max_measure_execution_time: float = 1,
        time_scale: str = "m",
        backward_accum: bool = False,
    ) -> None:
        if time_scale not in _PER_SECOND or n_run < 1:
            raise ValueError(
                f"GraphProfiler: time_scale must be one of {list(_PER_SECOND)} and n_run "
                f"positive, got {time_scale!r} and {n_run}"
            )
        self.graph, self.device_id, self.ext_name, self.solver = graph, device_id, ext_name, solver
        self.n_run, self.max_measure_execution_time = n_run, max_measure_execution_time
        self.time_scale = time_scale
        self.result: dict[str, Any] = {"forward": [], "backward": []}
        self._memory = get_extension_context(ext_name, device_id).memory
        named = get_parameters(grad_only=False).items()
        self._scopes = {p._data._storage: name.rpartition("/")[0] for name, p in named}

    def _measure(self, run: Callable[[], object]) -> tuple[str, int]:
        run()  # Makes the plan.
        self._memory.synchronize()
        start, runs, seconds = time.perf_counter(), 0, 0.0
        while runs < self.n_run and seconds <= self.max_measure_execution_time:
            run()
            self._memory.synchronize()
            runs, seconds = runs + 1, time.perf_counter() - start
        return f"{seconds / runs * _PER_SECOND[self.time_scale]:.8g}", runs

    def _profile_nodes(self, direction: str) -> None:
        self.graph.forward()
        self.result[direction] = [self._profile(n, direction) for n in ordered_nodes([self.graph])]

    def _profile(self, node: Node, direction: str) -> ProfileStat:
        inputs = [Variable.from_numpy_array(x.d, need_grad=x.need_grad) for x in node.inputs]
        with CONTEXT.scope(node.context), AUTO_FORWARD.scope(False):
            outputs = node._call(*inputs)
            root = F.sink(*outputs) if isinstance(outputs, tuple) else outputs
        root.forward()
        scopes = (self._scopes.get(x._data._storage) for x in node.inputs)
        return ProfileStat(
            next(filter(None, scopes), None),
            [x.shape for x in inputs],
            node.info.args.items(),
            node.name,
            *self._measure(getattr(root, direction)),
        )

    def time_profiling_forward(self) -> None:
        self._profile_nodes("forward")

    def time_profiling_backward(self) -> None:
        self._profile_nodes("backward")

    def training_function(self) -> None:
        assert self.solver is not None
        self.graph.forward(clear_no_need_grad=True)
        self.solver.zero_grad()
        self.graph.backward(clear_buffer=True)
        self.solver.update()

    def time_profiling_whole_graph(self) -> None:
        training = None if self.solver is None else self.training_function
        runs: tuple[Any, ...] = (self.graph.forward, self.graph.backward, training)
        for key, run in zip(_WHOLE, runs, strict=True):
            if run is not None:
                self.result[key], self.result[f"n_run_{key}"] = self._measure(run)

    def run(self) -> None:
        self.time_profiling_forward()
        self.time_profiling_backward()
        self.time_profiling_whole_graph()

    def get_result(self) -> dict[str, Any]:
        return self.result

    def print_result(self) -> None:
        print(f"time scale: {self.time_scale}")
        for direction in ("forward", "backward"):
            print(direction.center(44, "-"), *self.result[direction], "", sep="\n")
        print(
            ", ".join(f"{_WHOLE[key]}: {self.result[key]}" for key in _WHOLE if key in self.result)
        )


class GraphProfilerCsvWriter:
    """Writes the results of a `GraphProfiler` that has run, by default to standard output."""

    def __init__(self, gb: GraphProfiler, file: IO[str] | None = None) -> None:
        self.gb, self.file = gb, file or sys.stdout

    def write(self) -> None:
        profiler, result = self.gb, self.gb.result
        if "forward_all" not in result:
            raise ValueError("GraphProfilerCsvWriter: call the profiler's run first")
        columns = "parameter_scope function_name inputs_shape args_info forward backward"
        rows: list[Any] = [
            ("num. of run", profiler.n_run),
            ("device id", profiler.device_id),
            ("ext name", profiler.ext_name),
            ("time scale", profiler.time_scale),
            ("nnabla version", __version__),
            (),
            (*columns.split(), "forward_n_run", "backward_n_run"),
        ]
        for f, b in zip(result["forward"], result["backward"], strict=True):
            arguments = ", ".join(f"{name}: {value}" for name, value in f.args_info)
            measured = (f.mean_time, b.mean_time, f.n_run, b.n_run)
            rows.append((f.parameter_scope, f.function_name, f.inputs_shape, arguments, *measured))
        for key in filter(result.__contains__, _WHOLE):
            rows += [(), (_WHOLE[key], result[key]), (f"{key}_n_run", result[f"n_run_{key}"])]
        csv.writer(self.file, lineterminator="\n").writerows(rows)
