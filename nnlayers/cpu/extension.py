"""The `cpu` extension."""

from nnlayers.graph.extension import Extension


class CpuExtension(Extension):
    name = "cpu"
    chain = ("cpu", "numpy")
    generates_loops = True
    waits_for_repeats = True
