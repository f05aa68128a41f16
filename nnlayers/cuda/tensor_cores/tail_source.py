"""Writes a tail as the struct `Tail`, which `product_tiles.cuh` runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cuda.kernel import C_NAMES
from nnlayers.cuda.schedules.base import CUDA, declare_types, define_state
from nnlayers.cuda.schedules.threads import is_packed
from nnlayers.cuda.tensor_cores.tails import Tail
from nnlayers.ir.emit import C_TYPES, Assignment, Emitter
from nnlayers.ir.kernel import Access, Position, Sweep


def row_loads(tail: Tail) -> list[int]:
    """The loads, other than the product, that move from row to row within a tile."""
    axes = [axis for axis in tail.kernel.swept if axis < tail.row_axes] or range(tail.row_axes)
    return [k for k, x in _used_loads(tail).items() if any(x.strides[axis] for axis in axes)]


def _used_loads(tail: Tail) -> dict[int, Access]:
    used = {e.payload for e in tail.kernel.arguments}
    return {k: x for k, x in enumerate(tail.kernel.loads) if k >= tail.windows and k in used}


def tail_source(tail: Tail) -> str:
    """Its words are the addresses of its loads and stores, and then its numbers."""
    return _TailWriter(tail).write()


class _TailWriter:
    def __init__(self, tail: Tail) -> None:
        self.kernel, self.lanes, self._windows = tail.kernel, tail.lanes, tail.windows
        self.out = Emitter(tail.kernel, CUDA, by_columns=True)
        axes = range(len(tail.kernel.shape))
        self._axes = {"row": axes[: tail.row_axes], "column": axes[tail.row_axes :]}
        self._by_row = row_loads(tail)
        self._by_column = [k for k in _used_loads(tail) if k not in self._by_row]

    def write(self) -> str:
        out, kernel = self.out, self.kernel
        self._define_states()
        with out.block("struct Tail : States", end=";"):
            declare_types(out, kernel.size)
            out.line("const unsigned long long* arrays;")
            out.line(*(f"{self._pack(k)} a{k};" for k in self._by_column))
            with out.block("struct Row", end=";"):
                out.line(*(f"{self._pack(k)} a{k};" for k in self._by_row))
            out.line("__device__ Tail(const unsigned long long* words) : arrays(words) {}")
            with out.block("__device__ void reset()"):
                for e in kernel.reductions:
                    out.reset(e, self.lanes)
            with self._method("void enter", ["row", "column"]):
                out.line(*(f"a{k} = {self._load(k)};" for k in self._by_column))
            with self._method("Row load", ["row", "column"]):
                out.line(f"return {{{', '.join(map(self._load, self._by_row))}}};")
            with self._method("void prefetch_row", ["row", "column"]):
                whole = (k for k in self._by_row if kernel.loads[k].strides[-1] == 1)
                out.line(*(f"prefetch({self._address(k)});" for k in whole))
            loaded = f"const {self._pack(0)} (&sums)[WINDOWS]", "const Row& loaded"
            with self._method("void finish", ["row", "column"], *loaded):
                self._compute(kernel.sweeps[0] if kernel.sweeps else kernel.last)
            if kernel.sweeps:
                with self._method("void store_states", ["part", "row", "column"]):
                    self._compute(kernel.last)
        return "\n".join([*out.lines, ""])

    def _define_states(self) -> None:
        out = self.out
        types = {out.state(e): define_state(out, e, self.lanes) for e in self.kernel.reductions}
        with out.block("struct States", end=";"):
            out.line(*(f"{kind} {name};" for name, kind in types.items()))
            with out.block("__device__ void merge(const States& other)"):
                out.line(*(f"{name}.merge(other.{name});" for name in types))

    @contextmanager
    def _method(self, name: str, places: Sequence[str], *more: str) -> Iterator[None]:
        out, parameters = self.out, ", ".join([*(f"Count {place}" for place in places), *more])
        with out.block(f"__device__ __forceinline__ {name}({parameters})"):
            out.line(f"const auto* numbers = arrays + {len(self.kernel.accesses)};")
            if self.kernel.sweeps and "part" not in places:
                out.line("const Count part = 0;")
            out.known = {}
            out.declare_numbers()
            out.declare_arrays()
            for place in places:
                out.unravel(place, self._axes.get(place, ()))
            yield

    def _lanes_of(self, access: Access) -> int:
        return self.lanes if access.strides[-1] else 1

    def _pack(self, k: int) -> str:
        load = self.kernel.loads[k]
        return f"Pack<{C_NAMES[load.dtype]}, {self._lanes_of(load)}>"

    def _address(self, k: int) -> str:
        return f"x{k} + ({self.out.index(self.kernel.loads[k].strides)})"

    def _load(self, k: int) -> str:
        access = self.kernel.loads[k]
        address, lanes = self._address(k), self._lanes_of(access)
        if is_packed(access, self.lanes):
            return f"load_pack<{lanes}>({address})"
        return f"gather_pack<{lanes}>({address}, Index({access.strides[-1]}))"

    def _compute(self, sweep: Sweep) -> None:
        out, kernel = self.out, self.kernel
        leaves = out.states("lane")
        for e in kernel.arguments:
            x = kernel.operand(e)
            if isinstance(x, Position):
                shift = f" + lane * Index({x.strides[-1]})" if x.strides[-1] else ""
                leaves[e] = out.position(x) + shift
            else:
                pack = "loaded." * (e.payload in self._by_row) + f"a{e.payload}"
                pack = f"sums[{e.payload}]" if e.payload < self._windows else pack
                lane = "lane" if x.strides[-1] else 0
                leaves[e] = out.read(f"lane_of({pack}, {lane})", x, e.kind)
        results = {k: kernel.results[k] for k in sweep.stores}
        out.line(*(f"{C_TYPES[e.kind]} result{k}[{self.lanes}];" for k, e in results.items()))
        work = out.step(sweep, "lane", lambda k: Assignment(f"result{k}[lane] = {{}};", results[k]))
        out.across(self.lanes, work, leaves, out.moving(len(kernel.shape) - 1))
        for k in sweep.stores:
            store = kernel.stores[k]
            address = f"y{k} + ({out.index(store.strides)})"
            if is_packed(store, self.lanes):
                out.line(f"store_pack({address}, result{k});")
            else:
                out.line(f"scatter_pack({address}, result{k}, Index({store.strides[-1]}));")
