"""Communicator: nnabla's collectives on NdArrays, and what a compiled step needs from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.communicators import launch
from nnlayers.communicators.collective import AllReduce, average
from nnlayers.communicators.consistency import check_parameters, common_type, match_arrays
from nnlayers.communicators.group import Link, Message, ProcessGroup, link_class
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import Array, DType
from nnlayers.graph.storage import tick
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Assemble, reshape
from nnlayers.parameter import get_parameters
from nnlayers.solvers.solver import Solver

Data = NdArray | Sequence[NdArray]


class Communicator:
    """The ranks of a job. Every rank of a group must make the same calls, in the same order.

    Arrays travel by NCCL under a GPU context, and by MPI otherwise. A process that `mpiexec` did
    not start is a job of one rank. `inplace` is accepted and ignored.
    """

    #: The most bytes of gradients that a compiled step sends in one piece.
    bucket_bytes = 16 << 20

    def __init__(self, ctx: Context | None = None) -> None:
        self._context = ctx or CONTEXT.get()
        self._groups: dict[str, ProcessGroup | None] = {}
        self._members: dict[str, list[int]] = {}
        self._registered: list[Variable] = []

    def __repr__(self) -> str:
        state = f"rank {self.rank} of {self.size}" if self._groups else "before init()"
        return f"<Communicator, {state}>"

    def _identity(self) -> tuple[Any, ...]:
        return (self._group(),)

    def init(self) -> None:
        """Join the job. From now on, an uncaught exception on one rank ends them all."""
        if self._groups:
            return
        everyone = launch.mpi().COMM_WORLD if launch.is_launched() else None
        ranks = list(range(everyone.size if everyone else 1))
        self._members["world"] = ranks
        # Gradients have a channel of their own, since they are sent between other collectives.
        self._groups["world"], self._gradient_group = (
            ProcessGroup(ranks, everyone.Dup() if everyone else None) for _ in range(2)
        )
        self._local_rank, self._local_size = 0, 1
        if everyone:
            machine = everyone.Split_type(launch.mpi().COMM_TYPE_SHARED)
            self._local_rank, self._local_size = machine.rank, machine.size
            machine.Free()
        self._context = self._on_own_device(self._context)

    def _on_own_device(self, context: Context) -> Context:
        link = link_class(context)
        if link is Link or self._local_size == 1:
            return context
        # A launcher may show each rank only its own device.
        return context.replace(device_id=self._local_rank % link.device_count())

    @property
    def name(self) -> str:
        return "MultiProcessDataParallelCommunicator"

    @property
    def size(self) -> int:
        return self._group().size

    @property
    def rank(self) -> int:
        return self._group().position

    @property
    def local_rank(self) -> int:
        """This rank's position among those on its machine."""
        self._group()
        return self._local_rank

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._group().barrier()

    def abort(self) -> None:
        """End every rank, with status 1."""
        launch.abort()

    def new_group(self, name_ranks: tuple[str, Sequence[int]]) -> str:
        """Name some of the ranks, and return that name. Every rank of the job must call this."""
        name, ranks = name_ranks[0], [int(rank) for rank in name_ranks[1]]
        everyone = self._group()
        if any(theirs != (name, ranks) for theirs in everyone.gather((name, ranks))):
            raise ValueError(f"new_group: every rank must pass the same, got {name_ranks!r} here")
        if name in self._groups:
            raise ValueError(f"new_group: {name!r} already names ranks {self._members[name]}")
        if not ranks or len(set(ranks) & set(everyone.ranks)) < len(ranks):
            raise ValueError(f"new_group: ranks must differ and be below {self.size}, got {ranks}")
        comm = everyone.comm.Create(everyone.comm.group.Incl(ranks)) if everyone.comm else None
        self._members[name] = ranks
        self._groups[name] = ProcessGroup(ranks, comm) if self.rank in ranks else None
        return name

    def list_groups(self) -> dict[str, list[int]]:
        return {name: list(ranks) for name, ranks in self._members.items()}

    def find_group(self, group: str) -> list[int]:
        """The group's ranks; none if there is no such group."""
        return list(self._members.get(group, ()))

    def all_reduce(
        self, data: Data, division: bool = False, inplace: bool = False, group: str = "world"
    ) -> None:
        """Replace each array by its sum over the ranks, or with `division` by its mean.

        A gradient that no rank has touched since `zero_grad` stays untouched.
        """
        self._sum("all_reduce", data, None, division, group)

    def reduce(
        self,
        data: Data,
        dst: int,
        division: bool = False,
        inplace: bool = False,
        group: str = "world",
    ) -> None:
        """As `all_reduce`, but only the arrays of rank `dst` change."""
        self._sum(f"reduce(dst={dst})", data, self._position(dst, group), division, group)

    def bcast(self, data: Data, src: int, inplace: bool = False, group: str = "world") -> None:
        """Give each array the values and the dtype that it has on rank `src`."""
        root = self._position(src, group)
        _broadcast(self._group(group), f"bcast(src={src})", _listed(data), root, self._device())

    def all_gather(
        self, ndarray: NdArray, ndarray_list: Sequence[NdArray], group: str = "world"
    ) -> None:
        """Fill `ndarray_list` with each rank's `ndarray`, in the group's order."""
        members, (link, memory) = self._group(group), self._route(group)
        _check_one_each("all_gather", members, ndarray, ndarray_list)
        match_arrays(members, "all_gather", [ndarray])
        dtype = common_type(members.gather(ndarray.dtype))
        source = _as_type(ndarray, dtype, memory)
        targets = [array._storage.write(memory, dtype, tick()) for array in ndarray_list]
        link.copy([Message(source, target, root) for root, target in enumerate(targets)])

    def reduce_scatter(
        self,
        ndarray_list: Sequence[NdArray],
        ndarray: NdArray,
        division: bool = False,
        group: str = "world",
    ) -> None:
        """Fill `ndarray` of the group's i-th rank with the sum of every `ndarray_list[i]`."""
        members, (link, memory) = self._group(group), self._route(group)
        _check_one_each("reduce_scatter", members, ndarray, ndarray_list)
        matched = match_arrays(members, "reduce_scatter", ndarray_list, mean=division)
        dtype = common_type([dtype for dtype, _ in matched])
        sources = [_as_type(array, dtype, memory) for array in ndarray_list]
        target = ndarray._storage.write(memory, dtype, tick())
        link.sum([Message(source, target, root) for root, source in enumerate(sources)], division)

    def all_reduce_callback(
        self,
        data: Data,
        pack_size: int,
        division: bool = False,
        group: str = "world",
        scale_grad: float = 1.0,
        keep_dtype: bool = False,
    ) -> Callable[[], None]:
        """For `backward(communicator_callbacks=...)`: `all_reduce`, once backward has ended.

        The arrays are first multiplied by `scale_grad`. Each travels alone and in its own type, so
        `pack_size` and `keep_dtype` do nothing.
        """
        arrays = _listed(data)

        def callback() -> None:
            if scale_grad != 1:
                _scale(arrays, scale_grad, self._device() or CONTEXT.get())
            self.all_reduce(arrays, division, group=group)

        return callback

    def add_context_and_parameters(
        self, ctx_param_dict: tuple[Context, Mapping[str, Variable]]
    ) -> None:
        """Add parameters to those whose gradients `allreduce` sums."""
        self._registered += ctx_param_dict[1].values()

    def clear_context_parameters(self) -> None:
        self._registered = []

    def allreduce(self, division: bool = False, inplace: bool = False) -> None:
        """`all_reduce` on the gradients of the parameters that were added."""
        self.all_reduce([parameter.grad for parameter in self._registered], division)

    def _group(self, name: str = "world") -> ProcessGroup:
        if not self._groups:
            raise RuntimeError("this communicator has not joined the job: call its init() first")
        if name not in self._groups:
            raise ValueError(f"unknown group {name!r}: choose from {list(self._groups)}")
        group = self._groups[name]
        if group is None:
            raise ValueError(f"rank {self.rank} is not in group {name!r}: {self._members[name]}")
        return group

    def _position(self, rank: int, group: str) -> int:
        ranks = self._group(group).ranks
        if rank not in ranks:
            raise ValueError(f"rank {rank} is not in group {group!r}: {ranks}")
        return ranks.index(rank)

    def _device(self) -> Context | None:
        """The context whose memory arrays travel from. None means the host's."""
        contexts = (CONTEXT.get(), self._context)
        return next((context for context in contexts if link_class(context) is not Link), None)

    def _route(self, group: str) -> tuple[Link, Memory]:
        device = self._device()
        return self._group(group).link(device), device.memory if device else HOST

    def _sum(self, call: str, data: Data, root: int | None, mean: bool, group: str) -> None:
        members, (link, memory), arrays = self._group(group), self._route(group), _listed(data)
        messages = []
        matched = match_arrays(members, call, arrays, mean=mean)
        for array, (dtype, touched) in zip(arrays, matched, strict=True):
            if touched:
                flat = _as_type(array, dtype, memory)
                if root in (None, members.position):
                    array._storage.write(memory, dtype, tick(), spare=flat)
                messages.append(Message(flat, flat, root))
        link.sum(messages, mean)

    def _stacked(self, x: Variable, group: str) -> Variable:
        """Inside an operation: every rank's `x` along a new first axis, differentiably."""
        members = self._group(group)
        own = (range(members.position, members.position + 1), *map(range, x.shape))
        spread = Assemble((members.size, *x.shape), [own])(reshape(x, (1, *x.shape)))
        stacked: Variable = AllReduce(members)(spread)
        return stacked

    def _start_alike(self, solver: Solver, roots: Sequence[Variable]) -> None:
        """Give the solver, and the other parameters behind `roots`, the values of rank 0."""
        trained = solver.get_parameters()
        read = {x._data._storage for node in ordered_nodes(roots) for x in node._sources}
        read -= {parameter._data._storage for parameter in trained.values()}
        others = get_parameters(grad_only=False).items()
        named = {name: x.data for name, x in others if x._data._storage in read}
        named |= {name: parameter.data for name, parameter in trained.items()}
        shapes = {name: array.shape for name, array in named.items()}
        states, arrays = solver.get_states(), []
        for name in check_parameters(self._group(), shapes, "parameters"):
            arrays.append(named[name])
            if name in states:
                arrays += [x.data for x in (*states[name].pstate.values(), states[name]._count)]
        if self.size > 1:
            _broadcast(self._group(), f"a step of {solver.name}", arrays, 0, None)

    def _averaged(self, gradients: Mapping[str, Variable]) -> dict[str, Variable]:
        """The means over all ranks, as nodes. `gradients` are in the order of backward."""
        shapes = {name: gradient.shape for name, gradient in gradients.items()}
        names = check_parameters(self._group(), shapes, "gradients")
        ordered = [gradients[name] for name in names]
        means = average(*ordered, group=self._gradient_group, bucket_bytes=self.bucket_bytes)
        return dict(zip(names, means, strict=True))


def _listed(data: Data) -> list[NdArray]:
    arrays: list[Any] = list(data) if isinstance(data, (list, tuple)) else [data]
    for array in arrays:
        if not isinstance(array, NdArray):
            raise TypeError(
                f"data must be NdArrays, such as x.data or x.grad, got {type(array).__name__}"
            )
    # One array under two names must not be summed twice.
    return list({array._storage: array for array in arrays}.values())


def _scale(arrays: Sequence[NdArray], factor: float, context: Context) -> None:
    for array in arrays:
        if not array.zeroing:
            # The context's own type might round a gradient to 16 bits.
            type_config = "double" if array.dtype == np.float64 else "float"
            with CONTEXT.scope(context.replace(type_config=type_config)):
                array *= factor


def _check_one_each(
    call: str, group: ProcessGroup, array: NdArray, others: Sequence[NdArray]
) -> None:
    _listed([array, *others])
    shapes = [other.shape for other in others]
    if shapes != [array.shape] * group.size:
        raise ValueError(
            f"{call}: ndarray_list needs {group.size} arrays of shape {array.shape}, got {shapes}"
        )


def _as_type(array: NdArray, dtype: DType, memory: Memory) -> Array:
    """The values of `array`, flat in `memory`. They are a copy if it has another type."""
    if array.dtype != dtype:
        array = NdArray.from_numpy_array(np.asarray(array.get_data("r"), dtype))
    return array._storage.read(memory)


def _broadcast(
    group: ProcessGroup, call: str, arrays: Sequence[NdArray], root: int, device: Context | None
) -> None:
    memory, messages = device.memory if device else HOST, []
    for array, (dtype, touched) in zip(
        arrays, match_arrays(group, call, arrays, root), strict=True
    ):
        if not touched:
            array.zero()
            continue
        storage = array._storage
        sends = root == group.position
        flat = storage.read(memory) if sends else storage.write(memory, dtype, tick())
        messages.append(Message(flat, flat, root))
    group.link(device).copy(messages)


@functools.cache
def _world() -> Communicator:
    communicator = Communicator()
    communicator.init()
    return communicator


def world() -> Communicator | None:
    """The job's communicator if `mpiexec` started this process, and otherwise None.

    Call it after `set_default_context` and before building the network: where that context is a
    GPU's, this moves it to the device of the local rank.
    """
    if not launch.is_launched():
        return None
    communicator = _world()
    communicator._context = communicator._on_own_device(CONTEXT.get())
    CONTEXT.set(communicator._context)
    return communicator
