"""Large matrix products padded with zeros, so that each line of a matrix holds whole vectors.

Tensor cores are several times slower on other lines, such as those of a vocabulary of 50,257. The
kernel that makes an operand writes it straight into the padded array.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.cuda.tensor_cores.problems import FEWEST_FLOPS, HasRival, has_tensor_cores
from nnlayers.graph import views
from nnlayers.graph.generated import Generated
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import estimate, is_symbolic
from nnlayers.plan.ops import Graph, Op, Value
from nnlayers.plan.rewrite import Rewrite, called_again, is_matrix_product

#: A product must use each element of an operand this often to repay a copy of it.
_FEWEST_USES = 128
#: The share by which a size may grow for the sake of more than whole vectors.
_MOST_EXTRA = 1 / 32


def pad_products(graph: Graph) -> Graph:
    products = [op for op in graph.ops if _is_large(op)]
    if not any(_rounded(n, x) != n for op in products for x in op.inputs for n in x.shape):
        return graph
    padder = _Padder(graph)
    for product in products:
        padder.pad(product)
    return padder.rewrite.result()


def _is_large(op: Op) -> bool:
    if not (is_matrix_product(op) and isinstance(op.function, HasRival)):
        return False
    flops = 2 * math.prod(map(estimate, (*op.inputs[0].shape, op.outputs[0].shape[1])))
    return flops >= FEWEST_FLOPS and has_tensor_cores(op.function.context)


def _rounded(size: int, x: Value) -> int:
    """A size that varies in a family stays, or else its shapes could not share a plan."""
    vector = VECTOR_BYTES // x.dtype.itemsize
    if is_symbolic(size) or size % vector == 0:
        return size
    # Whole sectors, or whole cache lines, are faster still.
    cheap = (n * vector for n in (8, 2) if -size % (n * vector) <= size * _MOST_EXTRA)
    return size + -size % next(cheap, vector)


class _Padder:
    def __init__(self, graph: Graph) -> None:
        self.rewrite = Rewrite(graph, native=True)
        self._positions = {op: i for i, op in enumerate(graph.ops)}
        self._padded: dict[tuple[Value, Shape], Variable] = {}

    def pad(self, product: Op) -> None:
        (a, b), (y,) = product.inputs, product.outputs
        (m, k), n = a.shape, y.shape[1]
        by_columns = [self.rewrite.untransposed(x)[1] for x in (a, b)]
        rows = _rounded(m, y) if by_columns[0] else m
        depth = k if by_columns == [True, False] else _rounded(k, y)
        left, right = (rows, depth), (depth, _rounded(n, y))
        uses = [estimate(n)] * (left != a.shape) + [estimate(m)] * (right != b.shape)
        if uses and min(uses) >= _FEWEST_USES:
            operands = self._operand(a, left, product), self._operand(b, right, product)
            with self.rewrite.beside(product):
                whole = called_again(product)(*operands)
                self.rewrite.replace(y, views.window(whole, slice(m), slice(n)))

    def _operand(self, x: Value, shape: Shape, product: Op) -> Variable:
        if shape == x.shape:
            return self.rewrite.variable(x)
        matrix, swapped = self.rewrite.untransposed(x)
        if (key := (matrix, shape[::-1] if swapped else shape)) not in self._padded:
            self._padded[key] = self._padded_copy(*key, product)
        with self.rewrite.beside(product):
            return views.transpose(self._padded[key], (1, 0) if swapped else (0, 1))

    def _padded_copy(self, matrix: Value, shape: Shape, product: Op) -> Variable:
        rewrite, forms = self.rewrite, list(self._with_its_sources(matrix))
        # It comes before the other readers, so that it is the one to join the matrix's kernel.
        first = next(op for op in rewrite.readers[forms[-1]] if op in self._positions)
        with rewrite.beside(first if first.phase is product.phase else product, like=product):
            source = views.reshape(rewrite.variable(forms[-1]), matrix.shape)
            region = tuple(span(0, n) for n in matrix.shape)
            padded: Variable = views.Assemble(shape, [region], order=(0, 1))(source)
        for x in forms if forms[-1] in rewrite.producers else ():
            for reader in dict.fromkeys(rewrite.readers[x]):
                if self._runs_apart(reader, product):
                    with rewrite.beside(reader):
                        inside = views.window(padded, *map(slice, matrix.shape))
                        rewrite.read_instead(reader, x, views.reshape(inside, x.shape))
        return padded

    def _runs_apart(self, reader: Op, product: Op) -> bool:
        """Such a loop reads the padded copy too, so that the matrix is stored only once."""
        function = reader.function
        if reader not in self._positions or not isinstance(function, Generated):
            return False
        sums_columns = isinstance(function, Reduce) and 0 in function.axes
        is_later = self._positions[reader] > self._positions[product]
        return is_later or (sums_columns and reader.phase is product.phase)

    def _with_its_sources(self, matrix: Value) -> Iterator[Value]:
        """The matrix, and the values whose leading axes were joined to make it."""
        x = matrix
        while x.shape[-1:] == matrix.shape[-1:]:
            yield x
            op = self.rewrite.producers.get(x)
            if op is None or not isinstance(op.function, views.Reshape):
                return
            x = op.inputs[0]
