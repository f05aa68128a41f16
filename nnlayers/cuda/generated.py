"""Generated kernels on the GPU. Maps and plain reductions share one launch."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel, by_value, read_source
from nnlayers.cuda.schedules.base import Body
from nnlayers.cuda.schedules.contraction import ContractionSchedule
from nnlayers.cuda.schedules.loop import loop_body
from nnlayers.cuda.schedules.scan import scan_body
from nnlayers.cuda.schedules.threads import SPLIT_THREADS, block_threads
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.emit import number_words
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.split import split
from nnlayers.plan.kernel_call import KernelCall

_SIGNATURE = (
    "__device__ __forceinline__ void body{}(const unsigned long long* arrays,\n"
    "    const unsigned long long* numbers, unsigned block, void* shared, long long* fault)"
)


class _Launch(NamedTuple):
    kernel: Kernel
    #: The positions of the kernels that it runs, each with its body.
    bodies: dict[int, Body]
    numbers: list[int]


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
        kernels, processors = dict(enumerate(self.kernels)), self._gpu.processors
        plain = {i: k for i, k in kernels.items() if not (k.is_scan or k.is_contraction)}
        threads = block_threads(list(plain.values()))
        together = {i: loop_body(k, threads, processors, k.numbers) for i, k in plain.items()}
        groups = [together] if together else []
        for i in sorted(kernels.keys() - plain.keys()):
            groups += [{i: body} for body in _own_launches(kernels[i], processors)]
        self._launches = list(map(self._launch_of, groups))
        #: `CudaExtension.sources` finds the kernels here.
        self.launched = [launch.kernel for launch in self._launches]

        self._split = {
            i: body for group in groups for i, body in group.items() if body.scratch_bytes
        }
        # The counters must start at zero, so they cannot live in the arena.
        count = sum(body.counters for body in self._split.values())
        self._counters = self._gpu.allocate(count, np.dtype(np.uint32))
        self._gpu.fill(self._counters, 0)
        return tuple(Spec((body.scratch_bytes,), np.uint8) for body in self._split.values())

    def _launch_of(self, bodies: dict[int, Body]) -> _Launch:
        """Bodies of equal text share one function, and equal lists of numbers are passed once."""
        kernels = [self.kernels[i] for i in bodies]
        texts = {text: n for n, text in enumerate(dict.fromkeys(b.text for b in bodies.values()))}
        words = (
            len(k.accesses) + 2 * bool(body.scratch_bytes) + len(k.launch_axes)
            for k, body in zip(kernels, bodies.values(), strict=True)
        )
        *first_array, end = itertools.accumulate(words, initial=0)
        lists = [tuple(number_words(k.numbers, k.real)) for k in kernels]
        starts: dict[tuple[int, ...], int] = {}
        for numbers in dict.fromkeys(lists):
            starts[numbers], end = end, end + len(numbers)
        first_block = list(itertools.accumulate((b.blocks for b in bodies.values()), initial=0))
        threads = max(body.threads for body in bodies.values())
        shared = max(body.shared_bytes for body in bodies.values())
        resident = SPLIT_THREADS // threads if any(b.counters for b in bodies.values()) else 0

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
                table("FIRST_BLOCK", first_block),
                table("FIRST_ARRAY", first_array),
                table("FIRST_NUMBER", [starts[numbers] for numbers in lists]),
                table("BODY", [texts[body.text] for body in bodies.values()]),
                f"#define CASES(...) {cases}",
                read_source("many_bodies.cu"),
            ]
        size, real = (first_block[-1], threads), kernels[0].real
        kernel = Kernel(self.context, "\n".join(source), "generated", *size, real=real)
        return _Launch(kernel, bodies, [word for numbers in starts for word in numbers])

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        address = self._gpu.address
        words = [list(map(address, arrays)) for arrays in self.arrays(inputs, outputs)]
        counters = address(self._counters)
        scratch = outputs[len(outputs) - len(self._split) :]
        for (i, body), array in zip(self._split.items(), scratch, strict=True):
            words[i] += (address(array), counters)
            counters += body.counters * self._counters.itemsize
        for own, kernel in zip(words, self.kernels, strict=True):
            own += (kernel.shape[axis] for axis in kernel.launch_axes)
        for launch, bodies, numbers in self._launches:
            arguments = [word for i in bodies for word in words[i]] + numbers
            launch(by_value(arguments), np.uint64(self._gpu.fault_address))
