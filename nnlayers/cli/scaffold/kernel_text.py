"""A first CUDA kernel for an entry: plain and right for any shapes, as a start for tuning.

The user's names get suffixes, which keeps them apart from C++'s own words.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from nnlayers.ir.emit import Writer, literal
from nnlayers.ir.expression import (
    Expr,
    Kind,
    argument,
    constant,
    node,
    substitute,
    typed,
    walk,
)
from nnlayers.ir.operators import OPERATORS
from nnlayers.ir.printing import show, show_in_steps
from nnlayers.ir.reducers import REDUCERS, Reducer
from nnlayers.notation.bounds import extreme
from nnlayers.notation.statement import Bound, Program, Statement, index, nodes, tidy
from nnlayers.notation.yaml_functions import Entry

_HEADING = """\
// One thread computes one element of each output. All arrays are in C order.
// T is their type, and `real` the type of arithmetic. The CUDA subclass defines {}."""
_ELEMENT = "const long long element = (long long)blockIdx.x * blockDim.x + threadIdx.x;"


def kernel(entry: Entry) -> str:
    if entry.is_nest:
        program = entry.function._program
        outputs, lines = list(program.outputs), _NestKernel(program).lines()
        constants = "T, and\n// the inputs' sizes"
    else:
        count = len(entry.results)
        outputs = ["result"] if count == 1 else [f"result{k}" for k in range(count)]
        lines, constants = _formula_lines(entry, outputs), "T and SIZE"
    parameters = [f"const T* __restrict__ {x}_data" for x in entry.inputs]
    parameters += [f"T* __restrict__ {y}_out" for y in outputs]
    parameters += [f"real {name}_" for name in entry.launch_numbers]
    head = f'extern "C" __global__ void {entry.name}_forward(\n    ' + ",\n    ".join(parameters)
    return "\n".join([_HEADING.format(constants), *map(str.rstrip, braced(head + ")", lines)), ""])


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braced(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(lines), "}"]


def statements(roots: Sequence[Expr], names: dict[Expr, str]) -> list[str]:
    out = Writer()
    out.compute(roots, {}, names)
    return out.lines


def _plain(values: Sequence[Expr]) -> tuple[Expr, ...]:
    numbers = {e: constant(e.payload) for e in nodes("number", values)}
    return substitute(values, numbers, keep_gradients=False)


def _formula_lines(entry: Entry, outputs: list[str]) -> list[str]:
    names = {argument(i): f"{x}_" for i, x in enumerate([*entry.inputs, *entry.arguments])}
    results = _plain(entry.results)
    return [
        _ELEMENT,
        "if (element >= SIZE) return;",
        *(f"const real {x}_ = real({x}_data[element]);" for x in entry.inputs),
        *statements(results, names),
        *(f"{y}_out[element] = T({names[e]});" for y, e in zip(outputs, results, strict=True)),
    ]


def _flat(label: str, ndim: int) -> str:
    text = "at0" if ndim else "0"
    for axis in range(1, ndim):
        text = f"{f'({text})' if axis > 1 else text} * {label}_size_{axis} + at{axis}"
    return text


class _NestKernel:
    """Each array is a function from subscripts to a value, so no intermediate is stored."""

    def __init__(self, program: Program) -> None:
        self._program = program
        #: Each array's present name in the source, which changes when it is written again.
        self._labels = {name: name for name in program.inputs}
        self._ranks = dict(program.inputs)
        read = {e.payload for statement, _ in program.statements for e in statement.reads}
        self._padded = read & program.padding.keys()

    def lines(self) -> list[str]:
        lines = []
        for name, ndim in self._program.inputs.items():
            lines += self._array(name, name, [f"return real({name}_data[{_flat(name, ndim)}]);"])
        for position, (statement, bounds) in enumerate(self._program.statements):
            lines += [
                "",
                f"// {show(statement.target)}",
                *self._result(position, statement, bounds),
            ]
        lines += ["", _ELEMENT]
        for name in self._program.outputs:
            label = self._labels[name]
            sizes = [f"{label}_size_{axis}" for axis in range(self._ranks[name])]
            at = [" / ".join(["element", *sizes[:k:-1]]) + f" % {n}" for k, n in enumerate(sizes)]
            call = f"{name}_out[element] = T({label}_at(" + ("));" if not at else "")
            arguments = [f"    {text}," for text in at[:-1]] + [f"    {t}));" for t in at[-1:]]
            lines += braced(f"if (element < {' * '.join(sizes) or 1})", [call, *arguments])
        return lines

    def _array(self, name: str, label: str, body: list[str]) -> list[str]:
        axes = range(self._ranks[name])
        if axes and name in self._padded:
            outside = " || ".join(f"at{k} < 0 || at{k} >= {label}_size_{k}" for k in axes)
            padding = literal(self._program.padding[name], Kind.FLOAT)
            body = [f"if ({outside}) return {padding};", *body]
        head = f"const auto {label}_at = [&]({', '.join(f'long long at{k}' for k in axes)}) {{"
        return [head, *indented(body), "};"]

    def _result(
        self, position: int, statement: Statement, bounds: Mapping[Expr, Bound]
    ) -> list[str]:
        name, subscripts = statement.array, statement.target.args
        earlier = self._labels.get(name)
        label = f"{name}_{position}" if earlier else name
        reduction = REDUCERS[statement.reduction]
        if earlier and statement.accumulates:
            sizes = [f"{earlier}_size_{k}" for k in range(len(subscripts))]
            start = f"{earlier}_at({', '.join(f'at{k}' for k in range(len(subscripts)))})"
        else:
            sizes = [self._integer(tidy(extreme(at, bounds, 1) + 1)) for at in subscripts]
            start = literal(reduction.identity[0], Kind.FLOAT)

        # An index that is a whole subscript is known. The rest are searched.
        known = {at: k for k, at in enumerate(subscripts) if at.op == "index"}
        body = self._terms(statement, reduction)
        tests = [
            f"{self._integer(at)} == at{k}" for k, at in enumerate(subscripts) if known.get(at) != k
        ]
        for i in known:
            if i in self._program.stated or earlier:
                low, high = map(self._integer, bounds[i])
                tests.append(f"{low} <= {i.payload}_ && {i.payload}_ < {high}")
        if tests:
            body = braced(f"if ({' && '.join(tests)})", body)
        for i in reversed([i for i in bounds if i not in known]):
            v, (low, high) = f"{i.payload}_", map(self._integer, bounds[i])
            body = braced(f"for (long long {v} = {low}; {v} < {high}; ++{v})", body)
        body = [
            *(f"const long long {i.payload}_ = at{k};" for i, k in known.items()),
            f"real total = {start};",
            *body,
            "return total;",
        ]
        self._labels[name], self._ranks[name] = label, len(subscripts)
        declared = [f"const long long {label}_size_{k} = {n};" for k, n in enumerate(sizes)]
        return declared + self._array(name, label, body)

    def _terms(self, statement: Statement, reducer: Reducer) -> list[str]:
        total = node("total", (), Kind.FLOAT)
        reals = {e: node(e.op, e.args, Kind.FLOAT, e.payload) for e in statement.reads}
        (value,) = _plain(typed([statement.value], reals))
        names, lines = self._symbols([value]) | {total: "total"}, []
        for k, e in enumerate(nodes("element", [value])):
            names[e] = f"read{k}"
            at = ", ".join(map(self._integer, e.args))
            lines.append(f"const real read{k} = {self._labels[e.payload]}_at({at});")
        (merged,) = reducer.merge((total,), (value,))
        return [*lines, *statements([merged], names), f"total = {names[merged]};"]

    def _symbols(self, roots: Iterable[Expr]) -> dict[Expr, str]:
        names = {}
        for e in walk(roots):
            if e.op == "size":
                array, axis = e.payload
                names[e] = f"{self._labels[array]}_size_{axis % self._ranks[array]}"
            elif e.op in ("index", "setting"):
                names[e] = f"{e.payload}_"
        return names

    def _integer(self, value: Expr) -> str:
        texts = self._symbols([value])
        for e in walk([value]):
            if e not in texts and e.op not in ("add", "sub", "mul", "neg", "constant"):
                operands = [f"({_arithmetic(arg, texts)})" for arg in e.args]
                texts[e] = f"({OPERATORS[e.op].c.format(*operands)})"
        return _arithmetic(value, texts)


def _arithmetic(value: Expr, texts: Mapping[Expr, str]) -> str:
    """Sums and products of the nodes in `texts`, with no more brackets than they need."""
    (named,) = substitute([value], {e: index(text) for e, text in texts.items()})
    return show_in_steps(named, longest_repeat=math.inf)[1]
