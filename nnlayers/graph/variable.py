"""Variable: a point in the graph, with its values and their gradient."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlayers.graph.comparison import truth
from nnlayers.graph.context import CONTEXT, RECOMPUTE
from nnlayers.graph.edits import edits
from nnlayers.graph.hooks import FUNCTION_POST, FUNCTION_PRE
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.operand import Operand
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.spec import DType, Shape, as_shape
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.services import services

if TYPE_CHECKING:
    from nnlayers.graph.node import Hook, Node

_SYMBOLIC = (
    "a Function's backward and expand see shapes but no values: build the result from other "
    "functions, or put the NumPy code in the forward of a second Function and call that"
)


class Variable(Operand):
    """A leaf that the user fills, or a function's result.

    Args:
        shape: its sizes.
        need_grad: whether `backward` computes its gradient.
        info: anything; the library does not read it.
    """

    # Most Variables never change these, so they stay on the class.
    name = ""
    info: Any = None
    _parent: Node | None = None
    _grad: NdArray | None = None
    _need_grad: bool | None = None  # None inherits from the parent's inputs.
    _inherits_grad = False
    _persistent = False
    _recompute = False
    _planned = False
    _readers: set[weakref.ref[Node]] | None = None
    #: Whether it comes from a reduction, and so keeps 32 bits or more under a 16-bit context.
    _wide = False
    #: Whether a call under `auto_forward` has used it as an index, and widened its sources.
    _feeds_index = False
    #: This Variable and those unlinked from it, by id. They count as equal, and share `_hash`.
    _twins: weakref.WeakValueDictionary[int, Variable] | None = None
    _hash: int | None = None
    _history: Any = None  # The executor's.

    def __init__(self, shape: Any = (), need_grad: bool | None = None, info: Any = None) -> None:
        self._data = NdArray(shape)
        self._need_grad = None if need_grad is None else bool(need_grad)
        self.info = info
        self._recompute = RECOMPUTE.get()

    @staticmethod
    def _on(data: NdArray, parent: Node | None = None) -> Variable:
        variable = Variable.__new__(Variable)
        variable._data, variable._parent = data, parent
        return variable

    @staticmethod
    def _blank(shape: Shape, dtype: DType, parent: Node | None = None) -> Variable:
        return Variable._on(NdArray._on(Storage(math.prod(shape), dtype), shape), parent)

    @staticmethod
    def _symbol(shape: Shape, dtype: DType) -> Variable:
        """Stands for values inside an expansion or a gradient rule."""
        symbol = Variable._blank(shape, dtype)
        symbol._data._storage.clear(_SYMBOLIC)
        return symbol

    @staticmethod
    def from_numpy_array(
        data: ArrayLike, grad: ArrayLike | None = None, need_grad: bool | None = None
    ) -> Variable:
        """A leaf that holds a copy of `data`, with its dtype."""
        variable = Variable._on(NdArray.from_numpy_array(data))
        variable._need_grad = None if need_grad is None else bool(need_grad)
        if grad is not None:
            variable.g = grad
        return variable

    @staticmethod
    def from_dlpack(
        array: Any, need_grad: bool | None = None, *, copy: bool | None = None
    ) -> Variable:
        """A leaf whose values are `NdArray.from_dlpack(array)`."""
        variable = Variable._on(NdArray.from_dlpack(array, copy=copy))
        variable._need_grad = need_grad
        return variable

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self._data.__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of a leaf belongs to no graph."""
        if self._parent is not None:
            raise TypeError(
                f"only a leaf can be copied or pickled, got {self!r}: take its .d or its "
                "get_unlinked_variable()"
            )
        links = ("_planned", "_readers", "_twins", "_hash", "_history")
        return {name: value for name, value in vars(self).items() if name not in links}

    def __repr__(self) -> str:
        name = f"{self.name!r}, " if self.name else ""
        source = f", from {self._parent.name}" if self._parent else ""
        values = self._data._listing(sys._getframe(1))
        return f"<Variable({name}{self.shape}, need_grad={self.need_grad}{source}){values}>"

    def __hash__(self) -> int:
        return self._hash or id(self) >> 4

    def _is_same(self, other: object) -> bool:
        return self is other or id(other) in (self._twins or ())

    def __bool__(self) -> bool:
        return truth(self, self._parent is not None, sys._getframe(1))

    @property
    def _array(self) -> NdArray:
        return self._data

    def _edited(self) -> None:
        if self._planned:
            edits.note()

    @property
    def shape(self) -> Shape:
        return self._data._shape

    @property
    def dtype(self) -> DType:
        """The type in which the values are stored."""
        return self._data._storage.dtype

    @property
    def d(self) -> np.ndarray:
        """The values, as a writable host view. Assigning an array copies it with its dtype."""
        return self._data.get_data()

    @d.setter
    def d(self, value: ArrayLike) -> None:
        self._data.data = value

    @property
    def g(self) -> np.ndarray:
        """The gradient, as `d` gives the values."""
        return self.grad.get_data()

    @g.setter
    def g(self, value: ArrayLike) -> None:
        self.grad.data = value

    @property
    def data(self) -> NdArray:
        """The array of values. Assigning one shares it."""
        return self._data

    @data.setter
    def data(self, array: NdArray) -> None:
        if array is not self._data:
            self._data._storage.prepare_change()
            if self._parent is not None:
                self._parent._store(self, self._shareable("data", array))
            self._data = self._shareable("data", array)
            self._edited()

    @property
    def grad(self) -> NdArray:
        """The array of the gradient. Assigning one shares it."""
        if self._grad is None:
            self._grad = NdArray._on(Storage(self.size), self.shape)
        return self._grad

    @grad.setter
    def grad(self, array: NdArray) -> None:
        if array is not self._grad:
            self._grad = self._shareable("grad", array)
            self._edited()

    def _shareable(self, name: str, array: NdArray) -> NdArray:
        if not isinstance(array, NdArray):
            raise TypeError(
                f"{name} must be an NdArray, got {type(array).__name__}: assign to .{name[0]}"
            )
        if array.shape != self.shape:
            raise ValueError(f"{name} has shape {array.shape}, expected {self.shape}")
        array._share()
        return array

    @property
    def need_grad(self) -> bool:
        """Whether `backward` reaches it. A result inherits this unless it is set."""
        return self._inherits_grad if self._need_grad is None else self._need_grad

    @need_grad.setter
    def need_grad(self, value: bool) -> None:
        if self._readers and bool(value) != self.need_grad:
            self._data._storage.prepare_change()  # It decides what a call keeps for backward.
        self._set_flag("_need_grad", value)

    @property
    def persistent(self) -> bool:
        """Whether this result and its gradient stay readable under clear flags and `compile`."""
        return self._persistent

    @persistent.setter
    def persistent(self, value: bool) -> None:
        self._set_flag("_persistent", value)

    @property
    def recompute(self) -> bool:
        """Whether forward drops its values, and backward computes them again."""
        return self._recompute

    @recompute.setter
    def recompute(self, value: bool) -> None:
        self._set_flag("_recompute", value)

    def _set_flag(self, name: str, value: bool) -> None:
        if getattr(self, name) != bool(value):
            setattr(self, name, bool(value))
            self._edited()

    def apply(self, **kwargs: Any) -> Variable:
        """Set attributes, and return this Variable."""
        for name, value in kwargs.items():
            setattr(self, name, value)
        return self

    @property
    def parent(self) -> Node | None:
        """The node that computes it; None for a leaf."""
        return self._parent

    @property
    def rank(self) -> int:
        """The number of functions on the longest path from a leaf."""
        return 0 if self._parent is None else self._parent.rank + 1

    @property
    def function_references(self) -> list[Node]:
        """The living nodes that read it, oldest first."""
        readers = (reference() for reference in tuple(self._readers or ()))
        return sorted(filter(None, readers), key=lambda node: node._serial)

    def visit(self, f: Callable[[Node], object]) -> None:
        """Call `f` on every node behind this Variable, inputs first."""
        for node in ordered_nodes([self]):
            f(node)

    def visit_check(self, f: Callable[[Node], object]) -> bool:
        """Whether `f` is true for any node behind this Variable."""
        return any(f(node) for node in ordered_nodes([self]))

    def forward(
        self,
        clear_buffer: bool = False,
        clear_no_need_grad: bool = False,
        function_pre_hook: Hook | None = None,
        function_post_hook: Hook | None = None,
    ) -> None:
        """Compute the values from the leaves.

        Args:
            clear_buffer: keep no intermediate values, except persistent ones.
            clear_no_need_grad: keep those only for `backward`.
        """
        hooks = (FUNCTION_PRE.before(function_pre_hook), FUNCTION_POST.after(function_post_hook))
        services.executor.forward((self,), clear_buffer, clear_no_need_grad, hooks)

    def backward(
        self,
        grad: ArrayLike | NdArray | None = 1,
        clear_buffer: bool = False,
        communicator_callbacks: Any = None,
        function_pre_hook: Hook | None = None,
        function_post_hook: Hook | None = None,
    ) -> None:
        """Add to the gradients of the leaves, and overwrite those of the intermediates.

        Args:
            grad: the gradient of this Variable; None takes it from `.g`.
            clear_buffer: keep no intermediate values or gradients, except persistent ones.
            communicator_callbacks: one or more of `Communicator.all_reduce_callback`.
        """
        hooks = (FUNCTION_PRE.before(function_pre_hook), FUNCTION_POST.after(function_post_hook))
        services.executor.backward(self, grad, clear_buffer, hooks)
        callbacks = communicator_callbacks or ()
        for callback in callbacks if isinstance(callbacks, Sequence) else (callbacks,):
            callback()

    def get_unlinked_variable(self, need_grad: bool | None = None) -> Variable:
        """A leaf that shares this Variable's values and gradient."""
        leaf = Variable._on(self._data)
        leaf._grad = self.grad
        leaf._need_grad = self.need_grad if need_grad is None else bool(need_grad)
        leaf._twins = self._twins = self._twins or weakref.WeakValueDictionary({id(self): self})
        self._twins[id(leaf)] = leaf
        leaf._hash, leaf._wide = hash(self), self._wide
        self._share()
        return leaf

    unlinked = get_unlinked_variable

    def _share(self) -> None:
        """From now on, plans keep its values."""
        if not self._data._storage.shared:
            self._data._storage.shared = True
            self._edited()

    def no_grad(self) -> Variable:
        """This result in a copy of its graph, on the same values, that needs no gradient."""
        copies: dict[Node, tuple[Variable, ...]] = {}

        def copy_of(x: Variable) -> Variable:
            if x._parent is not None:
                return copies[x._parent][x._parent._position(x)]
            return x.get_unlinked_variable(False) if x.need_grad else x

        for node in ordered_nodes([self]):
            with CONTEXT.scope(node.context):
                results = node._call(*map(copy_of, node.inputs))
            copies[node] = results if isinstance(results, tuple) else (results,)
        return copy_of(self)

    def clear_all_graph_links(self) -> None:
        """Make a leaf of this Variable and of every one behind it. Their values stay."""
        nodes = ordered_nodes([self])
        for node in nodes:
            node._arrays[0]._storage.prepare_change()
        for node in nodes:
            for y in node._all_results():
                y._parent = y._history = None
            for x in node._sources:
                if x._readers is not None:
                    x._readers.discard(weakref.ref(node))
        edits.note()

    @property
    def get_number_of_references(self) -> int:
        """How many living Variables are this one or unlinked from it."""
        return len(self._twins or (self,))

    def reshape(self, shape: Any = (), *more: Any, unlink: bool = False) -> Variable:
        """The same values under another shape, as `(3, -1)` or `3, -1`. One size may be -1.

        With `unlink`, which may also follow a sequence, the result is a leaf.
        """
        if len(more) == 1 and np.iterable(shape):
            return self.reshape(shape, unlink=more[0])
        result = super().reshape(shape, *more)
        if not unlink:
            return result
        leaf = Variable._on(self._data.view(result.shape))
        leaf._grad, leaf._need_grad = self.grad.view(result.shape), self.need_grad
        self._edited()
        return leaf

    def reset_shape(self, shape: Any, force: bool = False) -> None:
        """Change the shape in place. Another size needs `force`, and loses the values."""
        shape = as_shape(shape)
        self._data._storage.prepare_change()
        if math.prod(shape) == self.size:
            self._data = NdArray._on(self._data._storage, shape)
            self._grad = self._grad and NdArray._on(self._grad._storage, shape)
        elif force:
            self._data, self._grad = NdArray(shape), None
        else:
            raise ValueError(f"reset_shape: {shape} has another size than {self.shape}: use force")
        self._edited()

    def rewire_on(self, var: Variable) -> None:
        """Become the result of `var`'s node, so that the graph behind `var` feeds this one."""
        if var.shape != self.shape:
            raise ValueError(f"rewire_on: var has shape {var.shape}, expected {self.shape}")
        if var.visit_check(lambda node: any(x is self for x in node._sources)):
            raise ValueError("rewire_on: var is computed from this Variable")
        self._data._storage.prepare_change()
        var._data._storage.prepare_change()
        if self._parent is not None:
            self._parent._replace_result(self, Variable._on(self._data))
        self._become(var)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = tuple(map(_in_graph, key)) if isinstance(key, tuple) else _in_graph(key)
        self._update_in_place(lambda old: services.indexer.set(old, key, _in_graph(value)))

    def bool_fill_(self, mask: Any, value: float) -> Variable:
        """Become `F.bool_fill(self, mask, value)`, and return this Variable."""
        self._update_in_place(lambda old: OPERATIONS["BoolFill"](old, _in_graph(mask), value))
        return self

    masked_fill_ = bool_fill_

    def _update_in_place(self, change: Callable[[Variable], Variable]) -> None:
        """Become `change(self)`. The nodes that already read this Variable keep the old one."""
        new = change(self)
        old = Variable._on(self._data)
        vars(old).update(vars(self))
        for node in self.function_references:
            node._sources = tuple(old if x is self else x for x in node._sources)
        if self._parent is not None:
            self._parent._replace_result(self, old)
        self._readers = self._history = None
        self._become(new)

    def _become(self, other: Variable) -> None:
        self._data, self._grad, self._parent = other._data, other.grad, other._parent
        self._need_grad, self._inherits_grad = other._need_grad, other._inherits_grad
        if other._parent is not None:
            other._parent._replace_result(other, self)
        edits.note()


def _in_graph(operand: Any) -> Any:
    """An NdArray as a leaf, so that the call which takes it does not run at once."""
    return Variable._on(operand) if isinstance(operand, NdArray) else operand


def forward_all(
    variables: Iterable[Variable],
    clear_buffer: bool = False,
    clear_no_need_grad: bool = False,
    function_pre_hook: Hook | None = None,
    function_post_hook: Hook | None = None,
) -> None:
    """`forward` for several Variables, computing what they share once."""
    roots = (variables,) if isinstance(variables, Variable) else tuple(variables)
    for root in roots:
        if not isinstance(root, Variable):
            raise TypeError(f"forward_all: variables must be Variables, got {root!r}")
    hooks = (FUNCTION_PRE.before(function_pre_hook), FUNCTION_POST.after(function_post_hook))
    services.executor.forward(roots, clear_buffer, clear_no_need_grad, hooks)
