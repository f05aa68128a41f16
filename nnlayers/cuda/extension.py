"""The `cuda` extension. Importing this registers its subclasses."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence

import nnlayers.cuda
from nnlayers.cuda import device
from nnlayers.cuda.capture import staggered
from nnlayers.cuda.even_products import pad_products
from nnlayers.cuda.flow import Flow
from nnlayers.cuda.kernel import Kernel, read_source
from nnlayers.cuda.random_masks import draw_masks_apart
from nnlayers.cuda.row_fusion import fuse_rows
from nnlayers.cuda.rows import take_before_converting
from nnlayers.cuda.tallies import tally_columns
from nnlayers.cuda.tensor_cores.choice import use_tensor_cores
from nnlayers.graph.context import Context
from nnlayers.graph.extension import Extension, Task
from nnlayers.graph.function import Function
from nnlayers.plan.ops import Graph
from nnlayers.plan.stage import Stage

for _module in pkgutil.iter_modules(nnlayers.cuda.__path__):
    if not _module.ispkg:
        importlib.import_module(f"nnlayers.cuda.{_module.name}")


class CudaExtension(Extension):
    name = "cuda"
    chain: tuple[str, ...] = ("cuda", "numpy")
    generates_kernels = True
    overlaps = True

    def check(self, context: Context) -> None:
        device.gpu_of(context)

    def memory(self, context: Context) -> device.Gpu:
        return device.gpu_of(context)

    def rewrite_stages(self, stages: Sequence[Stage], may_fuse: bool) -> Sequence[Stage]:
        stages = use_tensor_cores(stages, may_fuse)
        return tally_columns(stages) if may_fuse else stages

    def rewrite(self, graph: Graph) -> Graph:
        return pad_products(fuse_rows(take_before_converting(draw_masks_apart(graph))))

    def sources(self, function: Function) -> list[str]:
        values = (x for v in vars(function).values() for x in (v if isinstance(v, list) else [v]))
        prelude = read_source("prelude.cuh")
        return [x.source.partition(prelude)[2] for x in values if isinstance(x, Kernel)]

    def run(self, tasks: Sequence[Task], context: Context) -> None:
        with device.gpu_of(context).current():
            for task in tasks:
                task.run()

    def record(self, tasks: Sequence[Task], context: Context) -> Callable[[], None]:
        return Flow._of(staggered(tasks), context)._recorded()
