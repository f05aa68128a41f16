"""Generated kernels on the GPU. Maps and plain reductions share one launch."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.counters import new_counters
from nnlayers.cuda.kernel import Kernel, by_value, read_source
from nnlayers.cuda.schedules.base import Body
from nnlayers.cuda.schedules.contraction import ContractionSchedule
from nnlayers.cuda.schedules.dealing import block_threads
from nnlayers.cuda.schedules.loop import loop_body
from nnlayers.cuda.schedules.scan import scan_body
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.emit import number_words
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.sizes import lifted, varies
from nnlayers.ir.split import split
from nnlayers.ir.symbols import as_int, is_recording
from nnlayers.plan.family import generalised
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import takes_addresses

_SIGNATURE = (
    "__device__ __forceinline__ void body{}(const unsigned long long* arrays,\n"
    "    const unsigned long long* numbers, unsigned block, void* shared, long long* fault)"
)
#: CUDA passes a kernel 4 KB of parameters, one of which is the address for faults.
_MOST_WORDS = 4096 // 8 - 1


class _TooManyWords(Exception):
    """A launch has no room for its Sizes."""


class _Launch(NamedTuple):
    kernel: Kernel
    #: Its words that are no address: sizes, numbers, and any table of first blocks.
    words: tuple[int, ...]
    #: Where each word of its argument is among the call's addresses, followed by `words`.
    order: tuple[int, ...]


def _with_sizes_lifted(kernel: KernelIR, body: Body) -> tuple[str, list[int]]:
    """The body's text, and the words that follow its arrays. A Size keeps its literal's type."""
    first = len(kernel.accesses) + 2 * bool(body.scratch_bytes) + len(kernel.launch_axes)

    def argument(i: int, value: int) -> str:
        return f"(({'int' if abs(value) < 2**31 else 'long long'})arrays[{first + i}])"

    text, sizes = lifted(body.text, argument)
    extents = [as_int(kernel.shape[axis]) for axis in kernel.launch_axes]
    return text, extents + [size % 2**64 for size in sizes]


def _own_launches(kernel: KernelIR, processors: int) -> list[Body]:
    """The bodies of a scan or a contraction, to be launched in turn."""
    if kernel.is_scan:
        return [scan_body(kernel)]
    schedule = ContractionSchedule(kernel, processors)
    if (parts := schedule.wanted_parts()) == 1:
        return [schedule.body(kernel, kernel.numbers)]
    partial, merge, scratch = split(kernel, parts)
    if merge.guards:
        second = ContractionSchedule(merge, processors).body(merge, kernel.numbers)
    else:
        second = loop_body(merge, block_threads([merge]), processors, kernel.numbers, False)
    first = schedule.body(partial, kernel.numbers)
    return [body._replace(scratch_bytes=scratch) for body in (first, second)]


class KernelCallCuda(KernelCall, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        self._gpu = device.gpu_of(self.context)
        # A kernel for a family may add in another order than the one for a single shape.
        shares = not self.context.deterministic
        general = {k: generalised(k) if shares else k for k in dict.fromkeys(self.kernels)}
        kernels = [general[k] for k in self.kernels]
        try:
            return self._prepare(kernels)
        except _TooManyWords:
            return self._prepare(self.kernels)

    def _prepare(self, kernels: Sequence[KernelIR]) -> Specs:
        groups = self._groups(kernels)
        split = {i: body for group in groups for i, body in group.items() if body.scratch_bytes}
        self._launches = [self._launch_of(kernels, group, list(split)) for group in groups]
        #: `CudaExtension.sources` finds the kernels here.
        self.launched = [launch.kernel for launch in self._launches]

        counts = (as_int(body.counters) for body in split.values())
        #: Where the counters of each split kernel start.
        *self._first_counters, self._counter_count = itertools.accumulate(counts, initial=0)
        if not is_recording():
            # They must start at zero, so they cannot live in the arena.
            self._counters = self._gpu.allocate(self._counter_count, np.dtype(np.uint32))
            self._gpu.fill(self._counters, 0)
        return tuple(Spec((as_int(x.scratch_bytes),), np.uint8) for x in split.values())

    def for_stage(self) -> Self:
        if not self._first_counters:
            return self
        own = self._copy()
        own._counters = new_counters(self._gpu, self._counter_count)
        return own

    def _groups(self, kernels: Sequence[KernelIR]) -> list[dict[int, Body]]:
        """The bodies of each launch, by the positions of their kernels."""
        processors = self._gpu.processors
        plain = {i: k for i, k in enumerate(kernels) if not (k.is_scan or k.is_contraction)}
        threads = block_threads(list(plain.values()))
        together = {i: loop_body(k, threads, processors, k.numbers) for i, k in plain.items()}
        groups = [together] if together else []
        for i, kernel in enumerate(kernels):
            if i not in plain:
                groups += [{i: body} for body in _own_launches(kernel, processors)]
        return groups

    def _address_places(self, split: Sequence[int]) -> list[list[int]]:
        """Each kernel's addresses, by their positions among the inputs, outputs and counters."""
        loads = sum(len(kernel.loads) for kernel in self.kernels)
        end = loads + sum(len(kernel.stores) for kernel in self.kernels)
        places = list(map(list, self.arrays(tuple(range(loads)), tuple(range(loads, end)))))
        for scratch, i in enumerate(split, end):
            places[i] += (scratch, scratch + len(split))
        return places

    def _launch_of(
        self, all_kernels: Sequence[KernelIR], bodies: dict[int, Body], split: Sequence[int]
    ) -> _Launch:
        """Bodies of equal text share one function, and equal lists of numbers are passed once."""
        kernels = [all_kernels[i] for i in bodies]
        own_texts, sizes = zip(*map(_with_sizes_lifted, kernels, bodies.values()), strict=True)
        texts = {text: n for n, text in enumerate(dict.fromkeys(own_texts))}
        words = (
            len(k.accesses) + 2 * bool(body.scratch_bytes) + len(own)
            for k, body, own in zip(kernels, bodies.values(), sizes, strict=True)
        )
        *first_array, end = itertools.accumulate(words, initial=0)
        lists = [tuple(number_words(k.numbers, k.real)) for k in kernels]
        starts: dict[tuple[int, ...], int] = {}
        for numbers in dict.fromkeys(lists):
            starts[numbers], end = end, end + len(numbers)
        first_block = list(itertools.accumulate((b.blocks for b in bodies.values()), initial=0))
        passes_blocks = len(bodies) > 1 and varies(*first_block)
        first_block = list(map(as_int, first_block))
        last_words = [word for numbers in starts for word in numbers]
        if passes_blocks:
            last_words += first_block
            end += len(first_block)
        if end > _MOST_WORDS and all_kernels is not self.kernels:
            raise _TooManyWords
        threads = max(body.threads for body in bodies.values())
        shared = max(body.shared_bytes for body in bodies.values())
        resident = max(body.resident_blocks for body in bodies.values())

        def table(name: str, values: Sequence[int]) -> str:
            return f"__constant__ const unsigned {name}[] = {{{', '.join(map(str, values))}}};"

        source = [
            f"constexpr int BODIES = {len(bodies)}, THREADS = {threads}, WORDS = {end};",
            f"constexpr int SHARED_BYTES = {max(shared, 8)}, RESIDENT_BLOCKS = {resident};",
        ]
        for text, n in texts.items():
            source.append(f"{_SIGNATURE.format(n)} {{\n{textwrap.indent(text, '  ')}\n}}")
        if len(bodies) == 1:
            source.append(f"constexpr int FIRST_NUMBER = {starts[lists[0]]};")
            source.append(read_source("one_body.cu"))
        else:
            cases = " ".join(f"case {n}: return body{n}(__VA_ARGS__);" for n in texts.values())
            source += [
                f"#define FIRST_BLOCK (words.at + {end - len(first_block)})"
                if passes_blocks
                else table("FIRST_BLOCK", first_block),
                table("FIRST_ARRAY", first_array),
                table("FIRST_NUMBER", [starts[numbers] for numbers in lists]),
                table("BODY", [texts[text] for text in own_texts]),
                f"#define CASES(...) {cases}",
                read_source("many_bodies.cu"),
            ]
        size, real = (first_block[-1], threads), kernels[0].real
        kernel = Kernel(self.context, "\n".join(source), "generated", *size, real=real)
        addresses, order = self._address_places(split), []
        places = itertools.count(sum(map(len, addresses)))
        for i, own in zip(bodies, sizes, strict=True):
            order += [*addresses[i], *itertools.islice(places, len(own))]
        order += itertools.islice(places, len(last_words))
        return _Launch(kernel, (*itertools.chain(*sizes), *last_words), tuple(order))

    @takes_addresses
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        gpu, addresses = self._gpu, inputs + outputs
        if type(outputs[0]) is not int:
            addresses = tuple(map(gpu.address, addresses))
        if self._first_counters:
            start, step = gpu.address(self._counters), self._counters.itemsize
            addresses += tuple([start + first * step for first in self._first_counters])
        for launch, words, order in self._launches:
            argument = by_value(list(map((addresses + words).__getitem__, order)))
            launch(argument, np.uint64(gpu.fault_address))
