"""Function: the base class of every layer."""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from nnlayers.graph.context import Context, Mode
from nnlayers.graph.keys import Key
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import Array, DType, Spec, is_float
from nnlayers.graph.variable import Variable

Specs: TypeAlias = tuple[Spec, ...]
Arrays: TypeAlias = tuple[Array, ...]
Variables: TypeAlias = tuple[Variable, ...]
Gradients: TypeAlias = tuple[Variable | None, ...]
Backward = TypeVar("Backward", bound=Callable[..., Gradients])

INDEX_DTYPE = np.dtype(np.int64)


class Role(enum.Enum):
    """How an input reaches `forward`."""

    VALUE = enum.auto()  # Cast to the context's compute type.
    INDEX = enum.auto()  # As int64; a stored float truncates. It has no gradient.
    DATA = enum.auto()  # Moved, not computed with: integers as stored, floats as values.
    STORED = enum.auto()  # In whatever type it is stored.


class Function:
    """A layer: its arguments go to `__init__`, and calling it on Variables adds it to the graph.

    Each call works on a shallow copy, so `setup` may keep what it works out on `self`. `forward`
    must keep nothing there: calls with equal attributes and inputs are taken to be equal.

    `class MineCuda(Mine, extension="cuda", dtypes=[np.float32])` implements `Mine` for one
    extension, and for the listed compute types or else all. Its `__init__` is never called.
    Several such subclasses are asked in order of `priority=`, highest first and by default 0,
    and a user's before any built-in one.
    """

    # Outside `__dict__`, so that a copy, which may be changed, does not take it along.
    __slots__ = ("__dict__", "__weakref__", "_known_key")
    #: Set on a call that is kept and made again, and so never changes.
    _known_key: Key

    extension: ClassVar[str] = "numpy"
    dtypes: ClassVar[tuple[DType, ...] | None] = None
    #: One for each input; the last serves for any further inputs.
    roles: tuple[Role, ...] = (Role.VALUE,)
    #: Set if `forward` allocates or waits for the host, so that it cannot be recorded.
    waits: ClassVar[bool] = False

    context: Context
    _definition: ClassVar[type[Function]]
    _implementations: ClassVar[dict[str, list[type[Function]]]]
    _rank: ClassVar[tuple[bool, int]]

    def __init_subclass__(
        cls,
        extension: str | None = None,
        dtypes: Sequence[DTypeLike] | None = None,
        priority: int = 0,
    ) -> None:
        if vars(cls).get("__slots__"):
            raise TypeError(f"{cls.__name__}: a call copies a Function's __dict__: drop __slots__")
        if dtypes is not None:
            cls.dtypes = tuple(np.dtype(dtype) for dtype in dtypes)
        if extension is None or extension == "numpy":
            cls._definition, cls._implementations = cls, {}
        else:
            cls.extension = extension
            # A mixin may come first among the bases; the most derived definition is meant.
            bases = (base._definition for base in cls.__bases__ if issubclass(base, Function))
            cls._definition = [*bases][-1]
            cls._rank = (not cls.__module__.startswith("nnlayers."), priority)
            rivals = cls._definition._implementations.get(extension, [])
            # Among equals the latest wins, as when a notebook's cell is run again.
            ranked = sorted([cls, *rivals], key=lambda subclass: subclass._rank, reverse=True)
            cls._definition._implementations[extension] = ranked

    def setup(self, inputs: Specs) -> Specs:
        """Check the inputs and return the outputs' Specs.

        An extension's subclass runs this once per plan, when strides are known, and prepares
        its kernels. Any further Specs that it returns are scratch, handed over after the outputs.
        """
        raise NotImplementedError(f"{self.name} must define setup")

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        """Fill `outputs`, and change no input."""
        raise NotImplementedError(f"{self.name} must define forward")

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        """Each input's gradient, built from other Functions, or None if it has none."""
        raise NotImplementedError(f"{self.name} defines no backward")

    def expand(self, inputs: Variables) -> Variables:
        """The outputs, built from other Functions.

        A class that also has a `forward` is expanded wherever an extension has no subclass for it.
        """
        raise NotImplementedError

    def accepts(self, inputs: Specs) -> bool:
        """Whether an extension's subclass takes this call. The base `setup` has run."""
        return True

    @property
    def name(self) -> str:
        return self._definition.__name__

    @property
    def arguments(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "context"}

    def __call__(self, *inputs: Any) -> Any:
        """The output, or a tuple of several. NdArrays in give NdArrays out, computed at once."""
        outputs = BUILDER.get().call(self, inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        shown = (f"{name}={reprlib.repr(value)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(shown)})"

    def _identity(self) -> tuple[Any, ...]:
        return (type(self), *vars(self), *vars(self).values())

    def _copy(self, as_class: type[Function] | None = None) -> Self:
        copy: Any = object.__new__(as_class or type(self))
        vars(copy).update(vars(self))
        same: Self = copy
        return same

    def _prepared(self, context: Context, inputs: Variables) -> tuple[Self, Specs, Specs]:
        """A copy on which the base `setup` has run, with the Specs that went in and came out."""
        function = self._copy()
        function.context = context
        specs = tuple(
            Spec(x.shape, function._dtype_of(position, x)) for position, x in enumerate(inputs)
        )
        outputs = function._definition.setup(function, specs)
        if not isinstance(outputs, (tuple, list)) or not all(isinstance(o, Spec) for o in outputs):
            raise TypeError(f"{self.name}.setup must return a tuple of Specs, got {outputs!r}")
        return function, specs, tuple(outputs)

    def _role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]

    def _dtype_of(self, position: int, x: Variable) -> DType:
        role = self._role(position)
        if role is Role.INDEX:
            return INDEX_DTYPE
        exact = not is_float(x.dtype) and not (x._parent is None and x.need_grad)
        if role is Role.STORED or (role is Role.DATA and exact):
            return x.dtype
        return self.context.dtype

    @property
    def _is_pure(self) -> bool:
        """Whether it is known to do nothing but compute from its inputs. `setup` has run."""
        return not self.waits and type(self).__module__.startswith("nnlayers.")

    def _overrides(self, method: str, base: type[Function] | None = None) -> bool:
        return getattr(type(self), method) is not getattr(base or Function, method)

    def _candidates(self, chain: Sequence[str]) -> Iterator[Self]:
        """This prepared function as each subclass that `chain` offers for its compute type."""
        for extension in chain:
            for subclass in self._definition._implementations.get(extension, ()):
                if subclass.dtypes is None or self.context.dtype in subclass.dtypes:
                    yield self._copy(subclass)


def takes_missing_grads(backward: Backward) -> Backward:
    """Marks a `backward` that takes None, in place of zeros, for an output with no gradient."""
    vars(backward)["takes_missing_grads"] = True
    return backward


def as_variable(value: Any) -> Variable:
    if isinstance(value, Variable):
        return value
    if isinstance(value, NdArray):
        return Variable._on(value)
    if value is None:
        raise TypeError("expected a Variable, got None")
    if isinstance(value, (list, tuple)) and any(isinstance(x, Variable) for x in value):
        # NumPy would copy their present values, cut off from the graph.
        raise TypeError(
            f"expected a Variable, got a {type(value).__name__} of them: "
            "pass them one by one, as in F.concatenate(*xs), or join them with F.stack(*xs)"
        )
    return Variable.from_numpy_array(value)


class Builder(Protocol):
    """Decides what calling a Function does: add a node, trace an expansion or lower to a plan."""

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]: ...


#: Its default, the GraphBuilder, is set in `nnlayers.wiring`.
BUILDER: Mode[Builder] = Mode("builder", None)  # type: ignore[arg-type]
