"""Tables: constants that follow from sizes. A family's plan computes them again for each shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import DType, Shape
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import Symbol, is_symbolic

Maker = Callable[..., ArrayLike]


def table(shape: Shape, dtype: DTypeLike, make: Maker, *arguments: Any) -> Variable:
    """A constant that holds `make(*arguments)`, in C order under `shape`.

    `make` is pure and sees plain numbers. It must get every size as an argument of its own.
    """
    build = Table if is_symbolic(*shape, *arguments) else filled
    return Variable._on(NdArray._on(build(shape, np.dtype(dtype), make, arguments), shape))


def filled(shape: Shape, dtype: DType, make: Maker, arguments: tuple[Any, ...]) -> Storage:
    storage = Storage(math.prod(shape), dtype)
    storage.assign(np.reshape(make(*arguments), shape), dtype)
    return storage


class Table(Storage):
    """A table whose sizes are Symbols. It has no values, and a Stencil puts them in its place."""

    __slots__ = ("recipe",)

    def __init__(self, shape: Shape, dtype: DType, make: Maker, arguments: tuple[Any, ...]) -> None:
        super().__init__(math.prod(shape), dtype)
        self.clear("a table has no values until its sizes are known")
        self.recipe, self.written = (shape, dtype, make, arguments), tick()

    @property
    def key(self) -> Hashable:
        """Equal for tables that are equal at any sizes."""
        _, _, make, arguments = self.recipe
        return make, *[(Symbol, x.name) if isinstance(x, Symbol) else repr(x) for x in arguments]
