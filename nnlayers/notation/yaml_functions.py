"""`nn.load_functions`: layers described in a YAML file."""

from __future__ import annotations

import functools
import inspect
import os
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnlayers.graph.context import COMPUTE_TYPES, CONTEXT
from nnlayers.graph.formula import Formula
from nnlayers.graph.spec import DType
from nnlayers.ir.expression import (
    Expr,
    FormulaError,
    Kind,
    argument,
    arguments_of,
    convert,
    substitute,
    typed,
    wrap,
)
from nnlayers.notation.loop_nest import as_name, as_number, loop_nest
from nnlayers.notation.parser import Functions, parse_formula, suggestion
from nnlayers.notation.program import with_inputs
from nnlayers.notation.vocabulary import vocabulary

if TYPE_CHECKING:
    from nnlayers.notation.yaml_tree import Item

_COMMON_KEYS = ("name", "doc", "inputs", "arguments", "dtypes")
_OWN_KEYS = {"formula": ("gradient",), "nest": ("reduce", "bounds", "padding", "shapes", "outputs")}
_KEYS = (*_COMMON_KEYS, *_OWN_KEYS, *(key for keys in _OWN_KEYS.values() for key in keys))
_DTYPES = COMPUTE_TYPES | {dtype.name: dtype for dtype in COMPUTE_TYPES.values()}


@dataclass(frozen=True)
class Entry:
    name: str
    doc: str
    inputs: list[str]
    arguments: dict[str, float]
    #: Empty for all.
    dtypes: tuple[DType, ...]
    #: The formula or the nest.
    text: str
    #: A formula's `gradient`, or a nest's keywords for `loop_nest`.
    options: dict[str, Any]
    function: Any

    @property
    def is_nest(self) -> bool:
        return not isinstance(self.function, Formula)

    @property
    def results(self) -> tuple[Expr, ...]:
        """A formula's trees, whose arguments are its inputs and then its numbers."""
        trees = self.function._body.results
        reals = {e: argument(e.payload) for e in arguments_of(trees)}
        return tuple(convert(e, Kind.FLOAT) for e in typed(trees, reals))

    @property
    def launch_numbers(self) -> list[str]:
        """The arguments that a kernel takes at launch. A nest's integers are compiled in."""
        return [k for k, v in self.arguments.items() if isinstance(v, float) or not self.is_nest]

    @property
    def calls(self) -> set[str]:
        """The names of the functions that it calls."""
        return set(re.findall(r"(\w+)\s*\(", f"{self.text}\n{self.options.get('gradient', '')}"))


class Loaded(types.SimpleNamespace):
    """A file's functions, as attributes and by name. Iterating gives the names."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def load_functions(path: str | os.PathLike[str]) -> Loaded:
    """The functions that a YAML file lists, as attributes of the result.

    Each entry has a `name` and a `formula` or a `nest`, which may call earlier formulas. It may
    have a `doc`, `inputs`, `arguments` with their defaults, and the `dtypes` that it works in. A
    formula may state its `gradient`. A nest may have `reduce`, `bounds`, `padding`, `shapes` and
    `outputs`.
    """
    loaded = Loaded()
    for entry in read_entries(Path(path)):
        function = _Restricted(entry.function, entry.dtypes) if entry.dtypes else entry.function
        vars(loaded)[entry.name] = function
    return loaded


class _Restricted:
    """A function for some compute types only, and for float64, in which gradients are checked."""

    __name__: str

    def __init__(self, function: Callable[..., Any], dtypes: tuple[DType, ...]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._dtypes = function, dtypes

    def __str__(self) -> str:
        return str(self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dtype = CONTEXT.get().dtype
        if dtype not in (*self._dtypes, COMPUTE_TYPES["double"]):
            listed = ", ".join(allowed.name for allowed in self._dtypes)
            raise FormulaError(
                f"{self.__name__}: its dtypes are {listed}, but the context computes in {dtype}: "
                "add that to the entry, or call it under another context"
            )
        return self._function(*args, **kwargs)


def read_entries(path: Path) -> list[Entry]:
    from nnlayers.notation.yaml_tree import Item

    entries: dict[str, Entry] = {}
    functions = vocabulary()
    for item in Item.read(path).items():
        entry = _read_entry(item, functions)
        if entry.name in entries:
            raise item.error(f"{entry.name} is defined twice: rename one")
        entries[entry.name] = entry
        if not entry.is_nest:
            functions[entry.name] = entry.function
    return list(entries.values())


@contextmanager
def _at(item: Item, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except FormulaError as error:
        raise item.error(f"{prefix}{error}") from None


def _name(text: str, item: Item) -> str:
    with _at(item):
        return as_name(text)


def _read_entry(item: Item, functions: Functions) -> Entry:
    given = item.mapping("each entry", _KEYS)
    # A blank counts as absent, unless a default would silently compute something else.
    fields = {key: value for key, value in given.items() if key == "reduce" or not value.is_blank}
    kinds = [kind for kind in _OWN_KEYS if kind in fields]
    if "name" not in fields or len(kinds) != 1:
        raise item.error("an entry needs a `name`, and either a `formula` or a `nest`")
    name, (kind,) = _name(fields["name"].text("name"), fields["name"]), kinds
    for key, value in fields.items():
        if key not in (*_COMMON_KEYS, kind, *_OWN_KEYS[kind]):
            raise value.error(f"a {kind} takes no `{key}`: remove it")
    inputs = (
        [_name(*word) for word in fields["inputs"].words("inputs")] if "inputs" in fields else []
    )
    arguments = _arguments(fields["arguments"]) if "arguments" in fields else {}
    if len({*inputs, *arguments}) < len(inputs) + len(arguments):
        raise fields["inputs"].error("each input and argument needs a name of its own")
    dtypes = (
        [_dtype(*word) for word in fields["dtypes"].words("dtypes")] if "dtypes" in fields else []
    )

    text = fields[kind].text(kind)
    function: Any
    if kind == "nest":
        options = _nest_options(fields)
        with _at(fields[kind]):
            function = loop_nest(
                text, arguments=arguments, functions=functions, name=name, **options
            )
        with _at(fields.get("inputs", item), f"{name}: "):
            inputs = inputs or list(function._program.inputs)
            function = type(function)(with_inputs(function._program, inputs), name)
    elif inputs:
        options = {"gradient": fields["gradient"].text("gradient")} if "gradient" in fields else {}
        function = _formula(name, inputs, arguments, fields, functions)
    else:
        raise item.error(f"{name} needs its `inputs`, such as `inputs: [x]`")
    function.__doc__ = doc = fields["doc"].text("doc").strip() if "doc" in fields else ""
    return Entry(
        name, doc, inputs, arguments, tuple(dict.fromkeys(dtypes)), text, options, function
    )


def _arguments(item: Item) -> dict[str, float]:
    arguments = {}
    for group in item.items():
        for key, value in group.mapping("arguments, with their defaults,").items():
            default = value.number(f"the default of {key}")
            with _at(value):
                arguments[as_name(key)] = as_number(key, default)
    return arguments


def _dtype(text: str, item: Item) -> DType:
    if text.lower() not in _DTYPES:
        raise item.error(f"unknown dtype {text}: {suggestion(text, _DTYPES)}")
    return _DTYPES[text.lower()]


def _bound(name: str, item: Item) -> str | tuple[str, ...]:
    ends = tuple(end.text(f"the bound of {name}") for end in item.items())
    return ends[0] if len(ends) == 1 else ends


def _nest_options(fields: dict[str, Item]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "reduce" in fields:
        options["reduce"] = fields["reduce"].text("reduce").lower()
    if "bounds" in fields:
        options["bounds"] = {
            key: _bound(key, ends) for key, ends in fields["bounds"].mapping("bounds").items()
        }
    if "shapes" in fields:
        options["shapes"] = {
            key: [size.text(f"the shape of {key}") for size in sizes.items()]
            for key, sizes in fields["shapes"].mapping("shapes").items()
        }
    if padding := fields.get("padding"):
        options["padding"] = (
            {key: value.number("padding") for key, value in padding.mapping("padding").items()}
            if padding.is_mapping
            else padding.number("padding")
        )
    if "outputs" in fields:
        options["outputs"] = [word for word, _ in fields["outputs"].words("outputs")]
    return options


def gradient_names(outputs: int) -> list[str]:
    """What a stated gradient calls the outputs' gradients."""
    return ["dy"] if outputs == 1 else [f"dy{i}" for i in range(outputs)]


class _Parsed:
    """Text as a function of scalars."""

    def __init__(
        self, text: str, functions: Functions, inputs: list[str], arguments: dict[str, float]
    ) -> None:
        make = inspect.Parameter
        self.__signature__ = inspect.Signature(
            [make(name, make.POSITIONAL_OR_KEYWORD) for name in inputs]
            + [make(name, make.KEYWORD_ONLY, default=v) for name, v in arguments.items()]
        )
        self._leaves = {name: argument(i, Kind.ANY) for i, name in enumerate([*inputs, *arguments])}
        self.results = parse_formula(text, functions, self._leaves)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Expr | tuple[Expr, ...]:
        given = self.__signature__.bind(*args, **kwargs).arguments
        results = substitute(self.results, {self._leaves[k]: wrap(v) for k, v in given.items()})
        return results if len(results) > 1 else results[0]


def _formula(
    name: str,
    inputs: list[str],
    arguments: dict[str, float],
    fields: dict[str, Item],
    functions: Functions,
) -> Formula:
    text = fields["formula"].text("formula")
    with _at(fields["formula"], f"{name}: "):
        body = _Parsed(text, functions, inputs, arguments)
    vars(body)["__name__"] = name
    formula = Formula(body)
    if stated := fields.get("gradient"):
        text, incoming = stated.text("gradient"), gradient_names(len(body.results))
        with _at(stated, f"the gradient of {name}: "):
            if not {*inputs, *arguments}.isdisjoint(incoming):
                raise FormulaError(f"it needs the name {', '.join(incoming)}: rename that input")
            rule = _Parsed(text, functions, incoming + inputs, arguments)
            if len(rule.results) != len(inputs):
                raise FormulaError(f"it must give one value for each of {', '.join(inputs)}")
        formula.gradient(rule)
    return formula
