"""An entry's definition as Python. Its text is written from the parsed tree, or as a literal."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping

from nnlayers.notation.parser import CONSTANTS, Parser
from nnlayers.notation.vocabulary import ALIASES
from nnlayers.notation.yaml_functions import Entry, gradient_names


def literal(value: object) -> str:
    if isinstance(value, str):
        escaped = value.encode("unicode_escape").decode("ascii").replace('"', r"\"")
        return f'"{escaped}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "(" + ", ".join(map(literal, value)) + (",)" if len(value) == 1 else ")")
    return repr(value)


def docstring(text: str) -> str:
    return f'""{literal(" ".join(text.split()))}""'


def keywords(entry: Entry) -> list[str]:
    """The parameters that stand for its arguments."""
    whole = {k for k, v in entry.arguments.items() if isinstance(v, int) and entry.is_nest}
    return [
        f"{k}: {'int' if k in whole else 'float'} = {literal(v)}"
        for k, v in entry.arguments.items()
    ]


def signature(entry: Entry, inputs: list[str], annotation: str) -> str:
    arguments = ["*", *keywords(entry)] if entry.arguments else []
    return ", ".join([*(f"{x}: {annotation}" for x in inputs), *arguments])


def formula_name(name: str) -> str:
    return f"_{name}_formula"


def formulas(entry: Entry, earlier: Mapping[str, Entry]) -> list[str]:
    """The functions that define `entry` if it is a formula, after those that it calls."""
    needed = {entry.name: entry}
    for candidate in reversed(list(earlier.values())):
        if any(candidate.name in caller.calls for caller in needed.values()):
            needed[candidate.name] = candidate
    defined: list[str] = []
    texts = []
    for each in reversed(needed.values()):
        if each.is_nest:
            continue
        name = formula_name(each.name)
        head = f"@elementwise\ndef {name}({signature(each, each.inputs, 'Any')}) -> Any:"
        texts.append(_function(head, each.text, each, defined))
        if "gradient" in each.options:
            inputs = gradient_names(len(each.results)) + each.inputs
            head = f"@{name}.gradient\ndef _{each.name}_gradient({signature(each, inputs, 'Any')})"
            texts.append(_function(f"{head} -> Any:", each.options["gradient"], each, defined))
        defined.append(each.name)
    return texts


def _function(head: str, text: str, entry: Entry, defined: list[str]) -> str:
    rewriter = _Rewriter({*entry.inputs, *entry.arguments}, defined)
    *steps, last = Parser(text, {}, {}).body
    lines = [ast.unparse(rewriter.visit(step)) for step in steps]
    result = rewriter.visit(vars(last)["value"])
    parts = result.elts if isinstance(result, ast.Tuple) else [result]
    return "\n    ".join([head, *lines, f"return {', '.join(map(ast.unparse, parts))}"])


class _Rewriter(ast.NodeTransformer):
    """Spells out where each function and constant comes from."""

    def __init__(self, local: set[str], defined: list[str]) -> None:
        self._local, self._defined = local, defined

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self.visit(node.value)
        self._local.add(ast.unparse(node.targets[0]))
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in CONSTANTS and node.id not in self._local:
            return ast.Attribute(ast.Name("math"), node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func).removeprefix("F.")
        node.func = ast.Attribute(ast.Name("F"), ALIASES.get(name, name))
        if name in self._defined:
            node.func = ast.Name(formula_name(name))
        return self.generic_visit(node)


def nest_call(entry: Entry, earlier: Mapping[str, Entry]) -> list[str]:
    """The lines of `nest = loop_nest(...)`."""
    statements = [line.strip() for line in entry.text.strip().splitlines()]
    texts = [literal(f"{line}\n") for line in statements[:-1]] + [literal(statements[-1]) + ","]
    options = entry.options | ({"arguments": entry.arguments} if entry.arguments else {})
    lines = [*texts, *(f"{key}={literal(value)}," for key, value in options.items())]
    if called := [name for name in earlier if name in entry.calls]:
        pairs = (f"{literal(name)}: {formula_name(name)}" for name in called)
        lines.append(f"functions={{{', '.join(pairs)}}},")
    lines.append(f"name={literal(entry.name)},")
    return ["nest = loop_nest(", *(f"    {line}" for line in lines), ")"]
