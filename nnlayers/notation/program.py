"""Checks statements against one another, and prints them as the loops that they stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnlayers.ir.expression import Expr, FormulaError, check_size, is_constant
from nnlayers.ir.printing import show, show_in_steps
from nnlayers.ir.reducers import REDUCERS
from nnlayers.notation.bounds import extreme, infer, whole_axes
from nnlayers.notation.recurrences import check_recurrence, time_indices
from nnlayers.notation.statement import Bound, Bounds, Program, Statement, nodes, tidy

MAX_STATEMENTS = 64


def assemble(
    statements: Sequence[Statement],
    stated: Mapping[Expr, Bound],
    padding: float | Mapping[str, float] | None,
    settings: Mapping[str, float],
    outputs: Sequence[str] | None,
    shapes: Mapping[str, tuple[Expr, ...]],
) -> Program:
    """`outputs` are by default the arrays that no later statement reads."""
    if not 0 < len(statements) <= MAX_STATEMENTS:
        raise FormulaError(f"a nest needs 1 to {MAX_STATEMENTS} statements, got {len(statements)}")
    check_size([statement.value for statement in statements])
    ranks, inputs, unread = _arrays(statements)
    paddings = padding if isinstance(padding, Mapping) else dict.fromkeys(ranks, padding)
    padded = {name: value for name, value in paddings.items() if value is not None}
    indices = [i.payload for statement in statements for i in statement.indices]
    _check_names("bounds", [i.payload for i in stated], indices)
    _check_names("padding", list(padded), list(ranks))
    _check_names("outputs", outputs or (), [name for name in ranks if name not in inputs])
    _check_names("shapes", list(shapes), [name for name in ranks if name not in inputs])
    for name in (*indices, *settings):
        if name in ranks:
            raise FormulaError(f"{name} is an array and also an index or argument: rename one")

    reads = [e for statement in statements for e in statement.reads]
    elsewhere = whole_axes([e for e in reads if e.payload in inputs])
    bounded, existing = [], set(inputs)
    for position, statement in enumerate(statements):
        if adds := statement.accumulates and statement.array in existing:
            elements = [*statement.bounding_reads, statement.target]
        else:
            elements = [e for e in statement.reads if e.payload != statement.array]
            statement = _with_shape(statement, shapes.get(statement.array))
            statement = _as_start(statement, statements[position + 1 :])
        if statement.own_reads:
            check_recurrence(statement, adds, padded)
        bounds = infer(statement, elements, stated, padded, elsewhere)
        ends = [end for bound in bounds.values() for end in bound]
        ends += [n for n in statement.shape or () if n is not None]
        for e in nodes("size", [statement.target, statement.value, *ends]):
            name, axis = e.payload
            if name not in existing or not -ranks[name] <= axis < ranks[name]:
                raise FormulaError(f"{show(e)} is no axis of an input or of an earlier result")
        bounded.append((statement, bounds))
        existing.add(statement.array)
    input_ranks = {name: ranks[name] for name in inputs}
    return Program(bounded, input_ranks, outputs or unread, padded, settings, frozenset(stated))


def _with_shape(statement: Statement, shape: tuple[Expr, ...] | None) -> Statement:
    """The statement that starts an array, given what `shapes` says of that array."""
    name, target = statement.array, statement.target
    if shape is None and statement.scatters:
        sizes = "".join(f'"size {axis}", ' for axis in range(len(target.args)))
        raise FormulaError(
            f"the shape of {name} does not follow from {show(target)}, which has a loaded "
            f'subscript: state it, as in shapes={{"{name}": ({sizes.rstrip()})}}'
        )
    if shape is not None and len(shape) != len(target.args):
        raise FormulaError(
            f"shapes gives {name} {len(shape)} sizes, but {show(target)} has "
            f"{len(target.args)} subscripts"
        )
    return replace(statement, shape=shape)


def _as_start(statement: Statement, later: Sequence[Statement]) -> Statement:
    """What `=` leaves out of a stated shape holds nothing yet, whichever reduction follows."""
    following = next((other for other in later if other.array == statement.array), None)
    if following is None or not following.accumulates or statement.shape is None:
        return statement
    one_term = not statement.reduces and all(
        len(nodes("index", [at])) < 2 for at in statement.target.args
    )
    plain = one_term and not statement.accumulates and not statement.own_reads
    return replace(statement, reduction=following.reduction) if plain else statement


def with_inputs(program: Program, order: Sequence[str]) -> Program:
    """`program`, taking its inputs in `order`."""
    if sorted(order) != sorted(program.inputs):
        reads = ", ".join(program.inputs) or "nothing"
        raise FormulaError(f"the inputs are {', '.join(order)}, but the nest reads {reads}")
    return replace(program, inputs={name: program.inputs[name] for name in order})


def _arrays(statements: Sequence[Statement]) -> tuple[dict[str, int], list[str], list[str]]:
    """Every array's number of axes, the inputs, and the results that are not read again."""
    first: dict[str, Expr] = {}
    inputs: list[str] = []
    unread: dict[str, bool] = {}
    for statement in statements:
        builds_on = statement.own_reads or statement.scatters
        if builds_on and statement.array in unread and not statement.accumulates:
            raise FormulaError(
                f"{show(statement.target)} = starts {statement.array} afresh, and would drop what "
                "an earlier statement put there: write +=, max= or min= to build on it"
            )
        for e in statement.reads:
            if e.payload not in first and e.payload != statement.array:
                inputs.append(e.payload)
            first.setdefault(e.payload, e)
            unread.pop(e.payload, None)
        if statement.array in inputs:
            raise FormulaError(
                f"{show(statement.target)} is written, but {statement.array} is an input, since an "
                "earlier statement reads it: give the result another name. Statements cannot feed "
                "each other, so write a recurrence as one"
            )
        first.setdefault(statement.array, statement.target)
        unread[statement.array] = True
        for e in (*statement.reads, statement.target):
            if len(e.args) != len(first[e.payload].args):
                raise FormulaError(
                    f"{show(first[e.payload])} and {show(e)} differ in their number of "
                    "subscripts: give each axis one"
                )
    return {name: len(e.args) for name, e in first.items()}, inputs, list(unread)


def _check_names(option: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(dict.fromkeys(known)) or "nothing"
            raise FormulaError(f"{option} names {name!r}, but can name only {choices}")


def _loops(statement: Statement, bounds: Bounds, settings: Mapping[str, float]) -> dict[Expr, str]:
    """The values of each index, from the outermost loop in. A recurrence's time comes first."""
    loops = {}
    for i, (start, stop) in bounds.items():
        limits = show(stop) if is_constant(start, 0) else f"{show(start)}, {show(stop)}"
        loops[i] = f"range({limits})"
    if not statement.own_reads:
        return loops
    steps = {}
    for i, backwards in time_indices(statement, bounds, settings):
        steps[i] = f"reversed({loops[i]})" if backwards else loops[i]
    return {**steps, **loops, **steps}


def as_loops(program: Program, name: str) -> str:
    """`program` as a Python function of nested loops."""
    settings = [f"{key}={value!r}" for key, value in program.settings.items()]
    parameters = [*program.inputs, *(["*", *settings] if settings else [])]
    read = {e.payload for statement, _ in program.statements for e in statement.reads if e.args}
    lines = [
        f"# Outside {x}, a read gives {float(v)}." for x, v in program.padding.items() if x in read
    ]
    written: set[str] = set()
    for statement, bounds in program.statements:
        if not (statement.accumulates and statement.array in written):
            reaches = (tidy(extreme(at, bounds, 1) + 1) for at in statement.target.args)
            sizes = [show(n) for n in statement.shape or reaches if n is not None]
            shape = f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
            identity = float(REDUCERS[statement.reduction].identity[0])
            lines.append(f"{statement.array} = full({shape}, {identity})")
        written.add(statement.array)
        for depth, (i, values) in enumerate(_loops(statement, bounds, program.settings).items()):
            lines.append(f"{'    ' * depth}for {i.payload} in {values}:")
        steps, value = show_in_steps(statement.value)
        target = show(statement.target)
        if statement.reduction == "sum":
            steps.append(f"{target} += {value}")
        else:
            merge = statement.reduction.replace("logsumexp", "logaddexp")
            steps.append(f"{target} = {merge}({target}, {value})")
        lines += ["    " * len(bounds) + step for step in steps]
    lines.append(f"return {', '.join(program.outputs)}")
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])
