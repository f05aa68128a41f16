import pytest

from nnlayers.functions.indexing.dynamic_shapes import FindIndices
from tests import reference
from tests.cases import CASES
from tests.support.inventory import reach, rows_of


@pytest.fixture(scope="module")
def entries():
    return reference.entries()


def test_the_page_is_current(entries):
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.page(entries), "run: python -m tests.reference"


def test_only_functions_whose_shapes_depend_on_data_leave_the_gpu(entries):
    leaving = reference.leaving_the_gpu(entries)
    assert "nonzero" in leaving
    for name in leaving:
        classes = reach(rows_of(name, CASES)).classes
        others = {c for c in classes if not issubclass(c, FindIndices)}
        assert reference.support(others, "cuda") == "all", name
