"""Write docs/reference.md from the registry of Functions: python -m tests.reference

The table's rows show which classes each function and its gradient expand into.
"""

import inspect
from pathlib import Path

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.attention.primitive import Attention
from nnlayers.graph.extension import load_extension
from nnlayers.plan.choose import _GENERATED
from nnlayers.plan.fallback import FastReference
from tests.cases import CASES
from tests.support.inventory import public, reach, rows_of

PAGE = Path(__file__).parents[1] / "docs/reference.md"
EXTENSIONS = ("cpu", "cuda", "cudnn")
TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}

INTRODUCTION = """\
# Function reference

`python -m tests.reference` writes this page. `help(F.name)` gives a function's arguments, shapes
and details.

Every function runs on `numpy` under every `type_config`. The columns say how the other extensions
run it, together with its gradient:

| Entry | Meaning |
|---|---|
| all | Kernels for float16, bfloat16, float32 and float64. |
| f32, f64 | Kernels for these types. On `cpu`, 16-bit values go through the float32 kernel. |
| NumPy | Part of the work is a NumPy call. |
| host | Part of the work runs on the host, which waits for the GPU. |
| (blank) | `cudnn` uses the kernels of `cuda`, as for any type or shape that cuDNN declines. |

## Functions that leave the GPU

The shapes of their results depend on their inputs' values, so a compiled step is cut around them:
{leaving}. A `PythonFunction` also runs on the host.
"""


def kernels(definition, extension):
    """The types for which `extension` has a built-in subclass of `definition`."""
    if issubclass(definition, _GENERATED):
        return set(TYPES) if load_extension(extension).generates_kernels else set()
    subclasses = definition._implementations.get(extension, ())
    built_in = (c for c in subclasses if c.__module__.startswith("nnlayers."))
    return {str(dtype) for c in built_in for dtype in c.dtypes or TYPES}


def listed(types):
    if types == set(TYPES):
        return "all"
    return ", ".join(short for name, short in TYPES.items() if name in types)


def support(classes, extension):
    if extension == "cudnn":
        return listed({dtype for c in classes for dtype in kernels(c, extension)})
    types = set(TYPES)
    for definition in classes:
        prefers_numpy = extension == "cpu" and issubclass(definition, FastReference)
        if found := kernels(definition, extension):
            types &= found
        elif prefers_numpy or definition.expand is nn.Function.expand:
            return "NumPy" if extension == "cpu" else "host"
    return listed(types)


def entries():
    """For each function, what each extension's column says."""
    for extension in EXTENSIONS:
        load_extension(extension)
    reached = {name: reach(rows_of(name, CASES)).classes for name in public(F)}
    found = {name: [support(classes, e) for e in EXTENSIONS] for name, classes in reached.items()}
    for name in ("scaled_dot_product_attention", "multi_head_attention"):
        found[name][-1] = support([Attention], "cudnn")  # A plan finds it in their expansions.
    return found


def summary(function):
    return " ".join(inspect.getdoc(function).split("\n\n")[0].split()).replace("|", r"\|")


def table(title, header, rows):
    lines = ("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join([f"\n## {title}\n", *lines, ""])


def leaving_the_gpu(found):
    return sorted(name for name, columns in found.items() if "host" in columns)


def page(found):
    leaving = ", ".join(f"`{name}`" for name in leaving_the_gpu(found))
    functions = ([f"`{n}`", *found[n], summary(f)] for n, f in sorted(public(F).items()))
    layers = ([f"`{n}`", summary(f)] for n, f in sorted(public(PF).items()))
    return (
        INTRODUCTION.format(leaving=leaving)
        + table("`nnlayers.functions`", ["Function", *EXTENSIONS, "Result"], functions)
        + table("`nnlayers.parametric_functions`", ["Layer", "What it does"], layers)
    )


if __name__ == "__main__":
    PAGE.write_text(page(entries()), encoding="utf-8")
