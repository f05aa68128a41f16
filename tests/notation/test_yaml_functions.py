from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
from tests.support.case import assert_close

SPEC = Path(__file__).with_name("layers.yaml")
CLEAN = SPEC.read_text(encoding="utf-8")
X, A = np.array([0.5, -1.0, 2.0, 0.25]), np.array([2.0, 1.0, 0.5, 3.0])


def arrays(*values):
    return [nn.NdArray.from_numpy_array(x) for x in values]


@pytest.fixture
def load(tmp_path):
    def from_content(content):
        path = tmp_path / "ops.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return nn.load_functions(path)

    return from_content


def test_entries_become_functions():
    ops = nn.load_functions(SPEC)
    assert list(ops) == ["snake", "polar", "smooth_log", "adder", "soft_pool", "spread"]
    assert ops["snake"].__doc__ == "A periodic activation."
    assert_close(ops.snake(*arrays(X, A), eps=1).data, X + np.sin(A * X) ** 2 / (A + 1))
    radius, turn = ops.polar(*arrays(X, A))
    assert_close(radius.data, np.hypot(X, A))
    assert_close(turn.data, np.arctan2(A, X) / np.pi)
    distances = ops.adder(*arrays(A[None, None, :3], X[None, None]))
    assert_close(distances.data[0, 0], [-np.abs(X[r : r + 3] - A[:3]).sum() for r in (0, 1)])
    assert_close(ops.soft_pool(*arrays(X[None]), scale=1).data, np.log1p(np.exp([[0.5, 2.0]])))


def test_a_stated_gradient(load):
    x = nn.Variable.from_numpy_array(X, need_grad=True)
    y = load("name: f\ninputs: x\nformula: x // 1\ngradient: 3 * dy * x").f(x)
    nn.compile(nn.functions.sum(y), backward=True)()
    assert_close(x.g, 3 * X)


def test_dtypes_are_enforced():
    half = nn.get_current_context().replace(type_config="half")
    with nn.context_scope(half), pytest.raises(TypeError, match="float32, bfloat16, but"):
        nn.load_functions(SPEC).polar(*arrays(X, A))


def meaning(ops):
    pool = ops.soft_pool(*arrays(X[None])).data.tolist()
    return [(name, ops[name].__doc__) for name in ops], str(ops.spread), pool


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.encode("utf-16"), id="UTF-16"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n\n", "  # Or: not.\n# [More]\n"), id="comments"),
        pytest.param(f"---\n{CLEAN}...\n", id="document marks"),
    ],
)
def test_a_file_as_people_save_it(saved, load):
    assert meaning(load(saved)) == meaning(load(CLEAN))


ENTRY = "- name: f\n  inputs: [x]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + "  formla: x", "ops.yaml, line 3: unknown key formla: did you mean formula?"),
        (ENTRY + "  formula: expp(x)", "line 3: f: unknown function expp: did you mean exp?"),
        (ENTRY + "  formula: x + y", "line 3: f: unknown name y"),
        (ENTRY + "  formula: x if x > 0 else 0", "where(condition, a, b)"),
        (ENTRY + "  formula: x\n  formula: x", "line 4: formula is given twice"),
        (ENTRY + "  formula: x\n  reduce: max", "line 4: a formula takes no `reduce`"),
        (ENTRY + "  formula: x\n  dtypes: [flaot32]", "did you mean float32?"),
        (
            ENTRY + "  formula: x\n  arguments: {k: big}",
            "line 4: the default of k must be a number",
        ),
        (ENTRY + "  formula: x\n  gradient: dy, dy", "one value for each of x"),
        (ENTRY + "  nest: y[i] = z[i]", "the inputs are x, but the nest reads z"),
        (ENTRY + "  nest: y[i] = x[i + k]", "line 3: f: the index k"),
        (ENTRY + "  nest: y = x[i]\n  reduce:", "reduce must be 'sum', 'max', 'min' or"),
        (ENTRY + "\tformula: x", "not tabs"),
        (ENTRY + "  formula: x.__class__", "expected numbers, names"),
        (ENTRY + "  formula: eval('1')", "unknown function eval"),
        (ENTRY + "  formula: [x", "is not YAML"),
        (ENTRY, "either a `formula` or a `nest`"),
        (2 * (ENTRY + "  formula: x\n"), "line 4: f is defined twice"),
        ("# Nothing yet.", "is empty"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
        pytest.param("[" * 600, "nests too deep", id="deep"),
    ],
)
def test_an_error_shows_the_line_and_the_fix(text, message, load):
    with pytest.raises(nn.FormulaError) as caught:
        load(text)
    assert message in str(caught.value)


def test_formulas_that_double_are_refused_at_the_limit(load):
    entries = ["- {name: f0, inputs: x, formula: sin(x)}"]
    entries += [f"- {{name: f{k + 1}, inputs: x, formula: f{k}(f{k}(x))}}" for k in range(60)]
    with pytest.raises(nn.FormulaError, match="split it"):
        load("\n".join(entries))
