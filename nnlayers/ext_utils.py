"""Choosing the extension that runs a graph."""

import difflib
import warnings

from nnlayers.graph.context import Context
from nnlayers.graph.extension import Extension, list_extensions, load_extension

__all__ = ["Extension", "get_extension_context", "list_extensions"]
_OPTIONS = ("device_id", "type_config", "fallback", "deterministic", "winograd")


def get_extension_context(
    ext_name: str,
    device_id: str | int = 0,
    type_config: str = "float",
    *,
    fallback: bool = True,
    deterministic: bool = False,
    winograd: bool = True,
    **ignored: object,
) -> Context:
    """A context for `ext_name`: "numpy", "cpu", "cuda", "cudnn" or another package's.

    Args:
        device_id: which GPU.
        type_config: "float", "tf32", "half", "bfloat16" or "double".
        fallback: if False, a function that would run on the NumPy reference raises.
        deterministic: use only kernels that give the same bits on every run.
        winograd: allow Winograd convolution on the CPU, whose relative error is up to 2e-5.

    Any other keyword gives a warning, where nnabla says nothing.
    """
    for name in ignored:
        close = difflib.get_close_matches(name, _OPTIONS, n=1)
        hint = f"did you mean {close[0]}=?" if close else f"the options are {', '.join(_OPTIONS)}"
        warnings.warn(f"{name}= is ignored: {hint}", stacklevel=2)
    extension = load_extension(ext_name)
    context = Context(
        [f"{ext_name}:{type_config}"],
        device_id=device_id,
        fallback=fallback,
        deterministic=deterministic,
        winograd=winograd,
    )
    extension.check(context)
    return context
