"""Computes the transpose of a product as the product of the transposes.

The gradient of `x @ w.T` then lies as `w` does, and the update reads both in one order.
"""

from __future__ import annotations

from nnlayers.plan.ops import Graph, Op
from nnlayers.plan.rewrite import (
    Rewrite,
    called_again,
    is_formula,
    is_matrix_product,
    is_matrix_transpose,
)


def transpose_products(graph: Graph, native: bool) -> Graph:
    products = list(filter(is_matrix_product, graph.ops))
    if not products:
        return graph
    rewrite = Rewrite(graph, native)
    for product in products:
        if (path := _path_to_transpose(rewrite, product)) is None:
            continue
        *conversions, transpose = path
        with rewrite.beside(product):
            y = called_again(product)(*map(rewrite.transposed, product.inputs[::-1]))
        for conversion in conversions:
            with rewrite.beside(conversion):
                y = called_again(conversion)(y)
        rewrite.replace(transpose.outputs[0], y)
    return rewrite.result()


def _path_to_transpose(rewrite: Rewrite, op: Op) -> list[Op] | None:
    """The formulas of one input that lead from `op` to a transpose, and that, if none branches."""
    path = []
    while reader := rewrite.only_reader(op.outputs[0]):
        path.append(op := reader)
        if is_matrix_transpose(op):
            return path
        if not is_formula(op) or len(op.inputs) > 1:
            break
    return None
