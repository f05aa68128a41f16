"""The sides of a comparison, and the process in which one of them runs."""

from benchmarks.server import Server

#: Each side's framework, its mode, and the sides that it is compared with.
SIDES = {
    "nnlayers": ("ours", "compiled", ("torch.compile", "torch", "jax")),
    "nnlayers-fed": ("ours", "fed", ()),
    "nnlayers-loop": ("ours", "loop", ("nnlayers-fed", "torch-loop")),
    "nnlayers-eager": ("ours", "eager", ("torch-loop",)),
    "nnlayers-cuda": ("ours", "cuda", ("nnlayers",)),
    "nnlayers-mma": ("ours", "mma", ("nnlayers",)),
    "torch.compile": ("pytorch", "compiled", ()),
    "torch": ("pytorch", "eager", ()),
    "torch-loop": ("pytorch", "loop", ()),
    "jax": ("jax", "compiled", ()),
}


_CACHES = ("NNLAYERS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


class Process(Server):
    """Call it with the name of one of `Worker`'s methods, and that method's arguments."""

    def __init__(self, side, workload, options, cache=None, threads=None):
        framework, mode, _ = SIDES[side]
        environment = {"peer_python": None if framework == "ours" else options.peer_python}
        if threads is not None:
            environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        if cache is not None:
            environment |= {name: f"{cache}/{side}/{name}" for name in _CACHES}
        super().__init__("benchmarks.worker", framework, *workload, mode, **environment)
        self.side = side
