"""One operation as a cuDNN frontend graph, with the fastest of its execution plans."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import cudnn
from cuda.pathfinder import load_nvidia_dynamic_lib

from nnlayers import forks
from nnlayers.cuda import device
from nnlayers.cuda.libraries import tuning
from nnlayers.graph.context import Context
from nnlayers.graph.spec import Spec
from nnlayers.plan.decline import Declined
from nnlayers.plan.family import shares_kernels
from nnlayers.runtime.recent import Recent

#: Takes the graph and its input tensors, and returns the output tensors.
Describe = Callable[..., Sequence[Any]]

_TYPES = {
    "float32": cudnn.data_type.FLOAT,
    "float16": cudnn.data_type.HALF,
    "bfloat16": cudnn.data_type.BFLOAT16,
}
_MIN_WORKSPACE_LIMIT = 32 << 20
# Some plans are compiled as they are built, which takes a good part of a second each.
_TUNING_SECONDS = 0.5
_FEWEST_CANDIDATES = 4
_handle_in_use = forks.lock()
#: With one of these, the engines that compile their kernels do so once for all of a family's sizes.
_kernel_caches: Recent[Any] = Recent(256)


@functools.cache
def _handle(gpu: device.Gpu) -> Any:
    # cuDNN and its frontend open these by bare name, which finds a wheel's copy only once loaded.
    for library in ("cudart", "nvrtc"):
        load_nvidia_dynamic_lib(library)
    return cudnn.create_handle()


def _barred_notes(context: Context) -> list[Any]:
    """The marks of engines that are less exact, or less repeatable, than `context` promises."""
    notes = cudnn.numerical_note
    # A transform spreads inf and NaN beyond the windows that hold them.
    barred = [notes.REDUCED_PRECISION_REDUCTION, notes.WINOGRAD, notes.FFT]
    if context.dtype == context.wide_dtype:
        barred.append(notes.DOWN_CONVERT_INPUTS)  # To 16 bits. TF32 counts only as TENSOR_CORE.
    if context.type_config == "float":
        barred.append(notes.TENSOR_CORE)
    if context.deterministic:
        barred.append(notes.NONDETERMINISTIC)
    return barred


def _is_refusal(error: Exception) -> bool:
    """A descriptor that cuDNN refuses comes as a RuntimeError, as a failing device does."""
    return isinstance(error, cudnn.cudnnGraphNotSupportedError) or "NOT_SUPPORTED" in str(error)


class Operation:
    """`name` and the Specs identify it in the tuning cache. If it `tunes`, up to `candidates` plans
    are timed. It raises Declined if cuDNN has no plan.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        describe: Describe,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        candidates: int,
        tunes: bool,
    ) -> None:
        self._gpu = device.gpu_of(context)
        operands = [*inputs, *outputs]
        # A plan that is faster only by a large workspace would raise the step's peak memory.
        self._limit = max(_MIN_WORKSPACE_LIMIT, sum(spec.nbytes for spec in operands))
        barred = _barred_notes(context)
        version = f"cuDNN {cudnn.backend_version()} {context.type_config} {candidates}"
        key = (version, str(barred), name, *(f"{x} {x.strides}" for x in operands))
        with self._gpu.current():
            try:
                self._build(context, name, describe, inputs, outputs)
            except Exception as error:
                if _is_refusal(error):
                    raise Declined(f"cuDNN refuses {name} of {inputs}: {error}") from error
                raise
            self._graph.deselect_numeric_notes(barred)
            count = self._graph.get_execution_plan_count()
            self._wanted, self._tried = candidates, 0
            self._deadline = time.monotonic() + _TUNING_SECONDS
            chosen = -1
            if tunes and count > 1:
                chosen = tuning.fastest(self._gpu, count, self._candidate, operands, *key)
            prepared = self._prepared(chosen) if chosen >= 0 else None
            prepared = prepared or self._first_choice(count)
        if prepared is None:
            raise Declined(f"cuDNN has no plan for {name} of {inputs}")
        self.run, self.workspace_bytes = prepared

    def _build(
        self,
        context: Context,
        name: str,
        describe: Describe,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
    ) -> None:
        options = {}
        if shares_kernels():
            kinds = ((x.dtype, x.ndim) for x in inputs)
            kernels = _kernel_caches.get((context, name, *kinds), cudnn.create_kernel_cache)
            options = {"kernel_cache": kernels, "is_dynamic_shape_enabled": True}
        graph = self._graph = cudnn.pygraph(
            handle=_handle(self._gpu),
            io_data_type=_TYPES[context.dtype.name],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            **options,
        )
        sources = [
            graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=_TYPES[x.dtype.name])
            for x in inputs
        ]
        results = describe(graph, *sources)
        for tensor, y in zip(results, outputs, strict=True):
            tensor.set_output(True).set_dim(list(y.shape)).set_stride(list(y.strides))
            tensor.set_data_type(_TYPES[y.dtype.name])
        self._tensors = [*sources, *results]
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    def _first_choice(self, count: int) -> tuple[tuning.Run, int] | None:
        """The first plan that builds. Among candidates, one with a modest workspace goes first."""
        first = None
        for prepared in filter(None, map(self._prepared, range(count))):
            if self._wanted == 1 or prepared[1] <= self._limit:
                return prepared
            first = first or prepared
        return first

    def _candidate(self, index: int) -> tuple[tuning.Run, int] | None:
        late = self._tried >= _FEWEST_CANDIDATES and time.monotonic() > self._deadline
        prepared = None if late or self._tried == self._wanted else self._prepared(index)
        if prepared is None or prepared[1] > self._limit:
            return None
        self._tried += 1
        return prepared

    def _prepared(self, index: int) -> tuple[tuning.Run, int] | None:
        try:
            self._graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError):
            return None
        workspace = self._graph.get_workspace_size_plan_at_index(index)
        return functools.partial(self._run, index), workspace

    def _run(self, index: int, addresses: Sequence[int]) -> None:
        *operands, workspace = addresses
        pack = dict(zip(self._tensors, operands, strict=True))
        with _handle_in_use:
            cudnn.set_stream(handle=_handle(self._gpu), stream=self._gpu.stream)
            self._graph.execute_plan_at_index(pack, workspace, index, _handle(self._gpu))
