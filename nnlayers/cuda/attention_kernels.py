"""The launches of which attention on a GPU is made: how they are tiled, and what they are given."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnlayers.attention.formula import VALUE, Normalizer, Weighting
from nnlayers.attention.layout import heads_together
from nnlayers.attention.primitive import scores_shape
from nnlayers.attention.visibility import Visibility
from nnlayers.cuda import device
from nnlayers.cuda.attention_formulas import Formulas
from nnlayers.cuda.attention_tiling import ROWS, SLICE, THREADS, Tiling
from nnlayers.cuda.kernel import VECTOR_BYTES, Kernel, by_value, ceil_div, read_source
from nnlayers.graph.function import Arrays, Function, Role, Specs
from nnlayers.graph.keys import Key
from nnlayers.graph.spec import Order, Spec, dense_strides
from nnlayers.graph.views import broadcast_strides
from nnlayers.ir.emit import number_words
from nnlayers.ir.symbols import is_recording
from nnlayers.plan.layout import Layouts, WritesAnywhere
from nnlayers.plan.stage import ReplaysSetup, takes_addresses
from nnlayers.runtime.recent import Recent

#: The places of the arrays in a kernel's `Problem`. The operands come last.
Slot = enum.IntEnum(
    "Slot",
    "Q K V Y DY FIRST SECOND PEAK TOTAL GIVEN_MEAN SHIFT LOG_TOTAL MEAN LOWEST DRAWS OPERAND",
    start=0,
)
#: The inputs whose lines are vectors of features.
_LINES = (Slot.Q, Slot.K, Slot.V, Slot.Y, Slot.DY)
#: A network's layers share their formulas, so each is written once.
_formulas: Recent[Formulas] = Recent(64)


class Goal(enum.IntEnum):
    """What a sweep makes. `attention_gradient.cu` describes all but the first."""

    RESULT = 0
    VECTORS = 1
    ROW_SUMS = 2
    PLACES = 3


class Task(NamedTuple):
    goal: Goal
    #: Whether blocks own keys and sweep over the queries.
    by_keys: bool = False
    #: The operand whose terms are summed. Row sums without one make each row's mean slope.
    trained: int | None = None


class Parts(NamedTuple):
    """Into how many parts the work on some rows is cut, each for a block of its own."""

    number: int = 1
    #: Whether they share out the heads that add to one result, and not the columns.
    of_heads: bool = False


class Sweep(Function):
    """One launch, on q, k, v, the operands and then the arrays for the slots `given`.

    An output to which several `parts` add has an axis for those in front.
    """

    roles = (Role.STORED,)

    def __init__(
        self,
        weighting: Weighting,
        task: Task,
        tiling: Tiling,
        parts: Parts,
        given: Sequence[Slot],
        made: dict[Slot, Spec],
    ) -> None:
        self.weighting, self.task, self.tiling, self.parts = weighting, task, tiling, parts
        self.given, self.made = tuple(given), tuple(made)
        self.results = tuple((y.shape, y.dtype) for y in made.values())

    @property
    def name(self) -> str:
        return "Attention" if self.task.goal is Goal.RESULT else "AttentionGradient"

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(shape, dtype) for shape, dtype in self.results)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        depth, width = inputs[0].shape[-1], inputs[2].shape[-1]
        mixed = depth + width * self.task.by_keys if self.task.goal is Goal.VECTORS else 0
        return 2 * math.prod(scores_shape(inputs)) * (depth + width + mixed)


class SweepCuda(ReplaysSetup, WritesAnywhere, Sweep, extension="cuda"):
    def can_write(self, output: Spec) -> bool:
        """Writes the gradients of a packed QKV where they belong."""
        return self._makes_lines and output.shape[-1] > 1 and _has_lines(output)

    def layouts(self, inputs: Specs) -> Layouts:
        """Reads slices of a packed QKV where they lie, and operands under any strides."""
        heads = heads_together(inputs[0])

        def wanted(slot: int, x: Spec) -> Order | None:
            if slot in _LINES:
                return None if _has_lines(x) else heads
            return None if slot >= Slot.OPERAND else tuple(range(x.ndim))

        def order(slot: Slot, ndim: int) -> Order:
            is_final = self._makes_lines and slot <= Slot.SECOND and self.parts.number == 1
            return heads if is_final else tuple(range(ndim))

        return Layouts(
            list(map(wanted, self._input_slots, inputs)),
            [order(slot, len(y[0])) for slot, y in zip(self.made, self.results, strict=True)],
        )

    def setup(self, inputs: Specs) -> Specs:
        outputs, weighting, task = super().setup(inputs), self.weighting, self.task
        laid = [
            self.redirected.get(i) or Spec(y.shape, y.dtype, dense_strides(y.shape, order))
            for i, (y, order) in enumerate(zip(outputs, self.layouts(inputs).outputs, strict=True))
        ]
        arrays = dict(zip((*self._input_slots, *self.made), (*inputs, *laid), strict=True))
        call = weighting, inputs[: 3 + len(weighting.operands)], task.trained
        write = functools.partial(Formulas, *call)
        # A recording must see the guards on which the formulas depend.
        formulas = write() if is_recording() else _formulas.get(Key(call), write)
        *heads, queries, keys = scores_shape(inputs)
        self._write_problem((self.parts.number, *heads, queries, keys), arrays, formulas)

        # Heads that add to the same elements belong to one block.
        own = laid[0].shape[-2 - len(heads) : -2]
        shared = sum(2 << axis for axis, n in enumerate(own) if n < heads[axis])
        rows, columns = (keys, queries) if task.by_keys else (queries, keys)
        blocks = self.parts.number * math.prod(own) * ceil_div(rows, ROWS)
        swept = columns if self.parts.of_heads else ceil_div(columns, self.parts.number)
        features = [y.shape[-1] for y in outputs[: 1 + task.by_keys] if self._makes_lines]
        least_peak = least_peak_of(weighting, formulas.visibility)
        self.kernel = Kernel(
            self.context,
            self._source(formulas),
            "attend",
            (blocks, ceil_div(max(features, default=1), SLICE)),
            THREADS,
            shared_bytes=int(self.tiling.shared_bytes(swept)),
            T=inputs[0].dtype,
            Out=outputs[0].dtype,
            BFLOAT16=self.context.type_config == "bfloat16",
            EXACT=self.context.type_config != "tf32",
            DEPTH=inputs[0].shape[-1],
            WIDTH=inputs[2].shape[-1],
            AXES=1 + len(heads),
            SHARED=shared,
            ARRAYS=len(self._problem_arrays),
            NUMBERS=len(formulas.numbers) + 1,
            ALIGNED=sum(1 << i for i, x in arrays.items() if i <= Slot.SECOND and _is_aligned(x)),
            GOAL=task.goal.value,
            BY_KEYS=task.by_keys,
            PARTS=self.parts.number > 1,
            PARTS_OF_HEADS=self.parts.of_heads,
            MAKES_MEAN=task.goal is Goal.ROW_SUMS and task.trained is None,
            SOFTMAX=weighting.normalizer is not Normalizer.NONE,
            MASKED=weighting.normalizer is Normalizer.MASKED_SOFTMAX,
            WEIGHS=weighting.weight is not VALUE,
            LINEAR=weighting.is_linear,
            KEEPS_DRAWS=Slot.DRAWS in arrays,
            MAY_BE_LOW=least_peak is not None,
            LEAST_PEAK=least_peak or 0.0,
            **formulas.constants,
            **self.tiling.constants,
        )
        return outputs

    @takes_addresses
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        gpu, words = device.gpu_of(self.context), list(self._words)
        for slot, array in zip((*self._input_slots, *self.made), inputs + outputs, strict=True):
            words[self._problem_arrays[slot]] = gpu.address(array)
        if self.task.goal is Goal.PLACES:
            gpu.memset(gpu.address(outputs[0]), 0, Spec(*self.results[0]).nbytes)
        self.kernel(by_value(words))

    @property
    def _makes_lines(self) -> bool:
        return self.task.goal in (Goal.RESULT, Goal.VECTORS)

    @property
    def _input_slots(self) -> list[int]:
        operands = range(Slot.OPERAND, Slot.OPERAND + len(self.weighting.operands))
        return [Slot.Q, Slot.K, Slot.V, *operands, *self.given]

    def _write_problem(
        self, sizes: Sequence[int], arrays: dict[int, Spec], formulas: Formulas
    ) -> None:
        """The words of `Problem`, and where each array's address goes among them."""
        words, self._problem_arrays = list(sizes), []
        for slot in range(Slot.OPERAND + len(self.weighting.operands)):
            x = arrays.get(slot, Spec((), bool))
            self._problem_arrays.append(len(words))
            words += [0, *broadcast_strides(x.shape, x.strides, len(sizes))]
        words += [*number_words(formulas.numbers, self.context.wide_dtype), 0]
        self._words = [word % 2**64 for word in words]

    def _source(self, formulas: Formulas) -> str:
        products = (
            ("hopper.cuh", "attention_wgmma.cuh")
            if self.tiling.uses_wgmma
            else ("attention_mma.cuh",)
        )
        main = "attention_forward.cu" if self.task.goal is Goal.RESULT else "attention_gradient.cu"
        enums = [f"enum {{ {', '.join(kind.__members__)} }};\n" for kind in (Slot, Goal)]
        before = map(read_source, ("warp_mma.cuh", "random_mask.cuh", "attention.cuh"))
        after = map(read_source, ("attention_tiles.cuh", *products, "attention_sweep.cuh", main))
        return "".join((*enums, *before, formulas.source, *after))


def least_peak_of(weighting: Weighting, visibility: Visibility | None) -> float | None:
    """In a row whose scores all lie below this, hidden keys count too. None if they never do."""
    if visibility is None or weighting.normalizer is Normalizer.NONE:
        return None
    if weighting.normalizer is Normalizer.MASKED_SOFTMAX and visibility.least_peak == -math.inf:
        return None
    return max(visibility.least_peak, float(np.finfo(np.float32).min))


def _has_lines(x: Spec) -> bool:
    return (x.strides[-1] == 1 or x.shape[-1] == 1) and abs(x.strides[-2]) < 2**29


def _is_aligned(x: Spec) -> bool:
    steps = (*broadcast_strides(x.shape, x.strides, x.ndim)[:-1], x.shape[-1])
    return all(n % VECTOR_BYTES == 0 for n in (x.alignment, *(n * x.dtype.itemsize for n in steps)))
