"""Which of a program's results keep float32 under a 16-bit context."""

from __future__ import annotations

from nnlayers.notation.statement import Program, Statement, nodes


def wide_results(program: Program) -> list[bool]:
    """For each statement, whether its result does."""
    statements = [statement for statement, _ in program.statements]
    needed, wide, found = _needed_exactly(statements), set[str](), []
    for statement in statements:
        # As with built-ins, an inner reduction keeps float32, and so does arithmetic on those.
        follows = bool(statement.arrays) and statement.arrays <= wide
        inner = statement.array not in program.outputs and (_is_reduction(statement) or follows)
        # The gradient of a sum of exponentials reads its result.
        if inner or statement.array in needed or statement.reduction == "logsumexp":
            wide.add(statement.array)
        found.append(statement.array in wide)
    return found


def _is_reduction(statement: Statement) -> bool:
    """A plain product of two arrays is not one, since it should run in 16 bits."""
    value = statement.value
    is_product = value.op == "mul" and all(arg.op == "element" for arg in value.args)
    return statement.reduces and not (is_product and len(statement.arrays) == 2)


def _needed_exactly(statements: list[Statement]) -> set[str]:
    """What ends up as a position, and a recurrence with the formulas that feed it.

    Sixteen bits count only to 256, and cannot tell a decay of 0.999 from 1.
    """
    positions, carried, names = set[str](), set[str](), set[str]()
    for statement in reversed(statements):
        subscripts = [at for e in (statement.target, *statement.reads) for at in e.args]
        positions |= {e.payload for e in nodes("element", subscripts)}
        if statement.array in positions:
            positions |= statement.arrays
        if statement.own_reads or (statement.array in carried and not statement.reduces):
            carried |= statement.arrays
            names.add(statement.array)
    return names | positions
