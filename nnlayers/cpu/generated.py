"""Generated kernels on the CPU: each gets a schedule, and becomes one C function or two."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nnlayers.cpu.kernel import LINK_FLAGS, Native, base_constants, defines, task_count
from nnlayers.cpu.launches import Launch, Words
from nnlayers.cpu.library import Unit
from nnlayers.cpu.machine import instruction_set
from nnlayers.cpu.schedules.base import Schedule
from nnlayers.cpu.schedules.contraction import ContractionSchedule, access_cost, arithmetic_cost
from nnlayers.cpu.schedules.loop import LoopSchedule
from nnlayers.cpu.selections import with_cheaper_selections
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Order, Spec, dense_strides
from nnlayers.ir.emit import number_words
from nnlayers.ir.kernel import Axis, KernelIR
from nnlayers.ir.sizes import varies
from nnlayers.ir.split import split
from nnlayers.ir.symbols import as_int
from nnlayers.notation.run_nest import RunNest
from nnlayers.plan.family import generalised
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.layout import Layouts

#: A kernel of fewer operations takes microseconds however it is compiled.
_TINY_WORK = 1 << 12
#: A shorter row fills no vector, so its reduction is better done across rows.
_SHORTEST_ROW = 5
#: What moving one element to another layout costs, in vector operations.
_COPY_COST = 2


class _CFunction(NamedTuple):
    unit: Unit
    tasks: int
    work: int
    numbers: Words


#: The equal kernels of a plan are one object, and so are scheduled once.
_known_kernels: WeakKeyDictionary[KernelIR, tuple[list[_CFunction], int]] = WeakKeyDictionary()


def _schedule(kernel: KernelIR) -> Schedule:
    if kernel.axes[-1] is Axis.SCAN:  # Lanes lie across a scan, so it needs one more axis.
        return LoopSchedule(kernel.with_unit_axis())
    short_rows = kernel.axes[-1] is Axis.REDUCE and kernel.shape[-1] < _SHORTEST_ROW
    tiled = kernel.is_contraction or (short_rows and kernel.only_reduces and kernel.kept)
    return ContractionSchedule(kernel) if tiled else LoopSchedule(kernel)


def _compiled(schedule: Schedule, work: int) -> _CFunction:
    kernel = schedule.kernel
    # Optimising changes no bit of a loop, so the small shapes of a family share its code too.
    is_shared = isinstance(schedule, LoopSchedule) and varies(*kernel.shape)
    optimised = is_shared or work >= _TINY_WORK
    level = ("-O2", "-ftree-vectorize") if optimised else ("-O0",)
    flags = (*level, *schedule.flags, "-fwrapv", *instruction_set().flags, *LINK_FLAGS)
    preamble = f'{defines(base_constants(kernel.real))}#include "scalar.h"\n'
    extents = [kernel.shape[axis] for axis in kernel.launch_axes]
    source, sizes = schedule.source()
    return _CFunction(
        Unit(source, flags, preamble),
        as_int(task_count(schedule.passes(schedule.kept) * kernel.parts, kernel.work)),
        as_int(kernel.work),
        Words(number_words(kernel.numbers, kernel.real) + extents + sizes),
    )


def _scheduled(kernel: KernelIR) -> tuple[list[_CFunction], int]:
    """The functions that run `kernel`, and their bytes of scratch."""
    if kernel not in _known_kernels:
        general = with_cheaper_selections(generalised(kernel))
        schedules, nbytes = [whole := _schedule(general)], 0
        if (parts := whole.wanted_parts()) > 1:
            partial, merge, nbytes = split(general, parts)
            schedules = [type(whole)(partial), _schedule(merge)]
        _known_kernels[kernel] = (
            [_compiled(s, kernel.work) for s in schedules],
            as_int(nbytes),
        )
    return _known_kernels[kernel]


class KernelCallCpu(Native, KernelCall, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        self._functions, sizes = zip(*map(_scheduled, self.kernels), strict=True)
        # The kernels run one after another, so they share their scratch.
        self._scratch = (Spec((max(sizes),), np.uint8),) if any(sizes) else ()
        return self._scratch

    def units(self) -> list[Unit]:
        return [function.unit for functions in self._functions for function in functions]

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        scratch = outputs[len(outputs) - len(self._scratch) :]
        for functions, arrays in zip(self._functions, self.arrays(inputs, outputs), strict=True):
            for unit, tasks, work, numbers in functions:
                yield Launch(unit, {"run": tasks}, work, (numbers.array, *arrays, *scratch))


class RunNestCpu(RunNest, extension="cpu"):
    def layouts(self, inputs: Specs) -> Layouts:
        """Chooses the cheapest layouts. An array that is read often may be worth transposing."""
        shapes = [x.shape for x in inputs] + [self.nest.shape]
        plain = [Spec(shape, self.context.dtype) for shape in shapes]

        @functools.cache
        def laid_out(array: int, order: Order) -> KernelIR:
            moved = Spec(shapes[array], self.context.dtype, dense_strides(shapes[array], order))
            specs = [*plain[:array], moved, *plain[array + 1 :]]
            return self.kernel(specs + specs[-1:] * (len(self.nest.values) - 1))

        def cheapest(lane: int, array: int) -> tuple[float, Order]:
            axes, choices = tuple(range(len(shapes[array]))), []
            for last in axes[::-1] or (0,):
                order = (*axes[:last], *axes[last + 1 :], *axes[last : last + 1])
                kernel = laid_out(array, order)
                uses = (x for x in kernel.accesses if x.array == array)
                copying = _COPY_COST * math.prod(shapes[array]) * (order != axes)
                choices.append((copying + sum(access_cost(kernel, lane, x) for x in uses), order))
            return min(choices)

        kernel = laid_out(0, tuple(range(len(shapes[0]))))
        if not kernel.is_contraction or not kernel.shape:
            return super().layouts(inputs)
        options = [
            (arithmetic_cost(kernel, lane), [cheapest(lane, array) for array in range(len(shapes))])
            for lane in reversed(range(len(kernel.shape)))
        ]
        _, best = min(options, key=lambda option: option[0] + sum(cost for cost, _ in option[1]))
        *operands, output = (order for _, order in best)
        return Layouts(operands, [output] * len(self.nest.values))
