"""A function, an operation or a Function class that has no row in tests/cases fails here."""

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.graph.registry import OPERATIONS
from tests.cases import CASES
from tests.support.inventory import public, reach, rows_of


def in_library(thing):
    return thing.__module__.startswith(("nnlayers.functions.", "nnlayers.notation."))


def definitions(base=nn.Function):
    """The classes that define a Function, without those that are only bases of others."""
    derived = [c for c in base.__subclasses__() if c._definition is c and in_library(c)]
    outside = [c for c in base.__subclasses__() if not in_library(c)]
    found = {leaf for c in derived + outside for leaf in definitions(c)}
    return found if derived or not in_library(base) else {base}


def without_a_row(cases):
    names, classes = reach(cases)
    functions = {name: f for name, f in public().items() if not rows_of(name, cases)}
    called = [f for name, f in public().items() if name not in functions]
    operations = {
        name
        for name, f in OPERATIONS.items()
        if in_library(f) and name not in names and f not in called
    }
    return (
        {f"F.{name}" for name in functions}
        | operations
        | {c.__name__ for c in definitions() - classes}
    )


def test_everything_has_a_row():
    assert without_a_row(CASES) == set()


def test_a_missing_row_is_noticed():
    missing = without_a_row(rows_of("tanh", CASES))
    assert {"F.batch_det", "BatchDet", "Determinant", "Adjugate"} <= missing
    assert not {"F.tanh", "Tanh"} & missing


@pytest.mark.parametrize("module", [F, nn.parametric_functions, nn.solvers, nn.initializer])
def test_everything_has_a_docstring(module):
    ours = {n: f for n, f in public(module).items() if f.__module__.startswith("nnlayers")}
    assert [name for name, f in ours.items() if not f.__doc__] == []
