"""Layers that users write as classes, with subclasses for an extension and fused gradients."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph import extension
from nnlayers.graph.context import COMPUTE_TYPES
from nnlayers.graph.extension import load_extension
from tests.support.variables import computed, leaf, run

CALLS = []


class Toy(extension.Extension):
    name, chain = "toy", ("toy", "numpy")


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(extension._BUILT_IN, "toy", "toy")
    with monkeypatch.context() as patch:
        patch.setattr(extension.pkgutil, "resolve_name", lambda target: Toy)
        nn.set_default_context(get_extension_context("toy"))
    CALLS.clear()


class Grow(nn.Function):
    """`x * exp(x)`. Its gradient reads the input and the output."""

    def setup(self, inputs):
        if inputs[0].ndim == 0:
            raise ValueError("grow: x needs an axis")
        return inputs

    def forward(self, inputs, outputs):
        np.multiply(inputs[0], np.exp(inputs[0]), out=outputs[0])

    def backward(self, grads, inputs, outputs):
        return (grads[0] * (outputs[0] + F.exp(inputs[0])),)


class GrowGradient(nn.Function):
    def setup(self, inputs):
        return inputs[:1]

    def forward(self, inputs, outputs):
        CALLS.append("gradient")
        dy, x, y = inputs
        outputs[0][...] = dy * (y + np.exp(x))


class GrowToy(Grow, extension="toy", dtypes=[np.float32, np.float64]):
    def accepts(self, inputs):
        return inputs[0].ndim == 1

    def setup(self, inputs):
        return (*super().setup(inputs), inputs[0])

    def forward(self, inputs, outputs):
        CALLS.append("forward")
        y, scratch = outputs
        np.exp(inputs[0], out=scratch)
        np.multiply(inputs[0], scratch, out=y)

    def backward(self, grads, inputs, outputs):
        return nn.Fused(GrowGradient(), reference=super().backward)(grads, inputs, outputs)


def grow(x):
    return Grow()(x)


def test_a_class_has_every_order_of_gradient():
    assert nn.check_gradients(grow, [np.array([0.3, -1.0])], order=3).checked == 6


def test_subclasses_are_asked_by_priority_and_a_users_before_the_built_in_ones():
    class Base(nn.Function):
        pass

    def subclass(name, module, **keywords):
        return type(name, (Base,), {"__module__": module}, extension="toy", **keywords)

    subclass("Preferred", "layers", priority=1)
    subclass("Earlier", "layers")
    subclass("Later", "layers")
    subclass("Special", "nnlayers.toy", priority=2)
    subclass("General", "nnlayers.toy")
    asked = [type(f).__name__ for f in Base()._candidates(["toy"])]
    assert asked == ["Preferred", "Later", "Earlier", "Special", "General"]


def test_no_built_in_subclass_owes_its_turn_to_the_order_of_imports():
    for name in ("cpu", "cuda", "cudnn"):
        load_extension(name)
    classes = [nn.Function]
    for base in classes:
        classes += base.__subclasses__()
    built_in = {c for c in classes if c.__module__.startswith("nnlayers.") and "_rank" in vars(c)}
    turns = Counter(
        (c._definition, c.extension, c._rank, dtype)
        for c in built_in
        for dtype in (set(COMPUTE_TYPES.values()) if c.dtypes is None else c.dtypes)
    )
    assert turns
    assert [turn for turn, count in turns.items() if count > 1] == []


def test_setup_runs_when_the_graph_is_built():
    with pytest.raises(ValueError, match="needs an axis"):
        grow(leaf(1))


def test_an_extension_runs_its_subclass_and_the_fused_gradient(toy):
    x = leaf([1, 2])
    run(grow(x))
    assert CALLS == ["forward", "gradient"]
    assert_allclose(x.g, (1 + x.d) * np.exp(x.d), rtol=1e-6)


@pytest.mark.parametrize(("shape", "type_config"), [((1, 1), "float"), ((1,), "half")])
def test_a_subclass_may_decline(toy, shape, type_config):
    with nn.context_scope(get_extension_context("toy", type_config=type_config)):
        y = grow(leaf(np.ones(shape)))
    assert_allclose(computed(y), np.e, rtol=1e-3)
    assert ([] if type_config == "float" else ["forward"]) == CALLS  # Widened to float32.


def test_without_fallback_a_declined_call_raises(toy):
    with nn.context_scope(get_extension_context("toy", fallback=False)):
        grow(leaf([1])).forward()
        with pytest.raises(Exception, match="Grow"):
            grow(leaf([[1]])).forward()


class FusedGrow(Grow):
    def backward(self, grads, inputs, outputs):
        return nn.Fused(GrowGradient(), reference=super().backward)(grads, inputs, outputs)


@pytest.mark.parametrize("layer", [Grow, FusedGrow])
def test_a_fused_gradient_is_right_at_higher_orders(layer, toy):
    report = nn.check_gradients(lambda x: layer()(x) ** 2, [np.array([0.3, -0.6])], order=3)
    assert report.checked == 6
    assert "gradient" in CALLS


class Both(nn.Function):
    """The rows at `index`, and the sum of all rows."""

    roles = (nn.Role.VALUE, nn.Role.INDEX)

    def setup(self, inputs):
        x, index = inputs
        return nn.Spec(index.shape, x.dtype), nn.Spec((), x.dtype)

    def forward(self, inputs, outputs):
        outputs[0][...], outputs[1][...] = inputs[0][inputs[1]], inputs[0].sum()

    def backward(self, grads, inputs, outputs):
        assert grads[0].shape == inputs[1].shape
        return F.broadcast(grads[1], inputs[0].shape), None


def test_several_outputs_and_an_index():
    x = leaf([1, 2, 3])
    taken, total = Both()(x, leaf([2.0]))
    run(total)
    assert (taken.d, total.d) == (3, 6)
    assert_array_equal(x.g, [1, 1, 1])


def test_attributes_are_taken_when_the_layer_is_called():
    class Scale(Grow):
        def forward(self, inputs, outputs):
            outputs[0][...] = inputs[0] * self.factor

    scale, x, results = Scale(), leaf([1]), []
    for scale.factor in (2, 3, 2.5):
        results.append(scale(x))
    assert [computed(y) for y in results] == [2, 3, 2.5]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda self, grads, inputs, outputs: grads[0], "must return a tuple"),
        (lambda self, grads, inputs, outputs: (F.sum(grads[0]),), r"whose shape is \(2,\)"),
        (nn.Function.backward, "defines no backward"),
    ],
)
def test_a_bad_backward_is_named(backward, message):
    layer = type("Broken", (Grow,), {"backward": backward})
    with pytest.raises(Exception, match=f"Broken.*{message}"):
        run(layer()(leaf([1, 2])))


def test_a_failed_forward_leaves_no_stale_result():
    class Picky(Grow):
        def forward(self, inputs, outputs):
            if inputs[0] < 0:
                raise ValueError("negative")
            outputs[0][...] = inputs[0]

    x = leaf([1])
    y = Picky()(x) + 1
    y.forward()
    x.d = -1
    with pytest.raises(ValueError, match="negative"):
        y.forward()
    with pytest.raises(RuntimeError, match="raised an error"):
        _ = y.d
    x.d = 2
    assert computed(y) == 3


def test_a_forward_that_returns_its_result_is_refused():
    class Returns(Grow):
        def forward(self, inputs, outputs):
            return (inputs[0] * 2,)

    with pytest.raises(TypeError, match=r"Returns\.forward must return nothing"):
        Returns()(leaf([1])).forward()


@pytest.mark.parametrize("group", range(3))
def test_a_backward_that_reads_values_is_refused(group):
    class Reads(Grow):
        def backward(self, *groups):
            return (nn.Variable.from_numpy_array(groups[group][0].d),)

    y = Reads()(leaf([1]))
    y.forward()
    with pytest.raises(RuntimeError, match="shapes but no values"):
        y.backward()


def test_slots_are_refused_since_a_call_would_lose_them():
    with pytest.raises(TypeError, match="drop __slots__"):
        type("Scale", (nn.Function,), {"__slots__": ("factor",)})
