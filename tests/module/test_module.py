import collections
import copy
import dataclasses
import gc
import pickle
import types
import weakref

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from tests.support.variables import leaf

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Dense(nn.Module):
    def __init__(self, width=3):
        self.width = width

    def call(self, x):
        return PF.affine(x, self.width, with_bias=False)


class Net(nn.Module):
    def __init__(self, width=3):
        self.first, self.second = Dense(), Dense(width)
        self.again = self.first

    def call(self, x):
        return PF.prelu(self.second(self.again(self.first(x))))


def run(module):
    y = module(nn.Variable.from_numpy_array(X))
    y.forward()
    return y.d


def test_parameters_are_private_and_named_by_attribute():
    net = Net()
    np.testing.assert_array_equal(run(net), run(net))
    assert list(net.get_parameters()) == ["@first/affine/W", "@second/affine/W", "prelu/slope"]
    assert list(net.get_parameters(recursive=False)) == ["prelu/slope"]
    assert not nn.get_parameters()
    assert not np.allclose(run(net), run(Net()))


def test_the_tree():
    net = Net()
    net.training = False
    assert (net.second.training, net.second.parent, net.is_root(), len(net)) == (
        False,
        net,
        True,
        3,
    )
    assert (net.second.get_path_name(), net.second.get_scope_name()) == ("@net/@second", "@second")
    net.again = None
    del net.first
    assert list(net.submodules) == ["second"]


def test_a_copy_is_a_tree_of_its_own():
    twin = copy.deepcopy(net := Net())
    assert twin.second.parent is twin and twin.second is not net.second


def test_a_dropped_module_is_freed_without_the_collector():
    gc.disable()
    try:
        net = Net()
        run(net)
        weight = weakref.ref(net.get_parameters()["@first/affine/W"])
        del net
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("built", [False, True])
def test_saved_parameters_load_before_or_after_a_call(tmp_path, built):
    source, target = Net(), Net()
    expected = run(source)
    source.save_parameters(tmp_path / "net.h5")
    if built:
        run(target)
    held = target.get_parameters()
    target.load_parameters(tmp_path / "net.h5")
    np.testing.assert_array_equal(run(target), expected)
    assert all(target.get_parameters()[key] is value for key, value in held.items())


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    source, target = Net(), Net(width=5)
    run(source)
    source.save_parameters(tmp_path / "net.h5")
    expected = run(target)
    with pytest.raises(ValueError, match="@second/affine/W"):
        target.load_parameters(tmp_path / "net.h5")
    np.testing.assert_array_equal(run(target), expected)
    with pytest.raises(ValueError, match="no child 'first'"):
        Dense().load_parameters(tmp_path / "net.h5")
    (lenient := Dense()).load_parameters(tmp_path / "net.h5", raise_if_missing=False)
    assert list(lenient.get_parameters()) == ["prelu/slope"]


def test_sequential_takes_modules_functions_and_names():
    net = nn.Sequential(Dense(4), F.tanh, ("mid", Dense(2)), out=lambda x: PF.affine(x, 1))
    y, weights = run(net), net.get_parameters()
    assert list(weights) == ["@dense_0/affine/W", "@mid/affine/W", "out/affine/W", "out/affine/b"]
    a, b, c, _ = (w.d for w in weights.values())
    np.testing.assert_allclose(y, np.tanh(X @ a) @ b @ c, rtol=1e-5)
    assert len(net) == 4 and net[2] is net.mid
    with pytest.raises(TypeError, match="layer 0 must be callable"):
        nn.Sequential([Dense()])


def test_every_method_starts_at_the_top_of_its_modules_scope():
    class Coder(nn.Module):
        def __init__(self):
            self.gain = nn.parameter.get_parameter_or_create("gain", (1,))

        def encode(self, x):
            return PF.affine(x, 2, with_bias=False, name="encoder")

        def call(self, x):
            with nn.parameter_scope("block"):
                return PF.affine(self.encode(x), 2, with_bias=False)

    coder, x = Coder(), nn.Variable((2, 3))
    coder.encode(x)
    assert list(coder.get_parameters()) == ["gain", "encoder/affine/W"]
    coder.call(x)
    assert list(coder.get_parameters()) == ["gain", "encoder/affine/W", "block/affine/W"]
    assert not nn.get_parameters()


class Stack(nn.Module):
    def __init__(self):
        self.layers = [Dense(), (Dense(),)]
        self.heads = {"a/b": Dense(), 2: None}
        self.gains, self.shift = (leaf([2]),), leaf([1])

    def call(self, x):
        self.last_input = x
        for layer in (self.layers[0], *self.layers[1], *self.layers[2:], self.heads["a/b"]):
            x = layer(x)
        return x * self.gains[0] + self.shift


STACK_NAMES = ["@layers.0/affine/W", "@layers.1.0/affine/W", "@heads.a%2Fb/affine/W"]
STACK_NAMES += ["@gains.0", "@shift"]


def test_modules_and_parameters_in_containers_belong_to_it():
    stack = Stack()
    assert stack.layers[0].get_path_name() == "@stack/@layers.0"
    stack(leaf(X))
    assert list(stack.get_parameters(grad_only=True)) == STACK_NAMES
    stack.layers.append(late := Dense())
    run(stack)
    assert stack.get_parameters()["@layers.2/affine/W"] is late.get_parameters()["affine/W"]
    assert stack.eval() is stack and not late.training
    assert stack.train().layers[1][0].training
    stack.layers.pop()
    assert (list(stack.get_parameters()), len(stack)) == (STACK_NAMES, 3)


@pytest.mark.parametrize(
    "hold",
    [
        types.SimpleNamespace,
        dataclasses.make_dataclass("Parts", ["head"], slots=True),
        collections.UserDict,
        lambda **named: collections.ChainMap({}, named),
        lambda **named: types.MappingProxyType(named),
    ],
)
def test_records_and_other_mappings_are_containers_too(hold):
    head, outer = Dense(), nn.Module()
    run(head)
    outer.parts = collections.UserList([hold(head=head)])
    assert list(outer.get_parameters()) == ["@parts.0.head/affine/W"]


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
def test_what_lies_in_containers_is_saved_even_if_frozen(tmp_path, suffix):
    source, target = Stack(), Stack()
    source.gains[0].apply(d=5, need_grad=False)
    expected = run(source)
    source.save_parameters(tmp_path / f"stack{suffix}", suffix)
    target.load_parameters(tmp_path / f"stack{suffix}", suffix)
    np.testing.assert_array_equal(run(target), expected)
    target.set_parameter("@shift", leaf([3]))
    np.testing.assert_allclose(run(target), expected + 2, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_containers(clone):
    stack = Stack()
    stack(leaf(X))
    stack.get_parameters()
    twin = clone(stack)
    assert twin.layers[0].parent is twin and list(twin.get_parameters()) == STACK_NAMES
    assert twin.get_parameters()["@shift"] is twin.shift is not stack.shift


def test_a_container_renames_nothing_and_adds_no_input_or_result():
    net = Net()
    run(net)
    names, result = list(net.get_parameters()), leaf([1]) * 2
    outer = nn.Sequential(net=net)
    outer.cache = [net.second, *net.get_parameters().values(), nn.Variable((2,)), outer]
    outer.cache += [result, result.get_unlinked_variable(), outer.cache, {net.first}]
    assert list(outer.get_parameters()) == [f"@net/{name}" for name in names]
    assert net.second.parent is net


@pytest.mark.parametrize(
    ("held", "message"),
    [({Dense()}, "in a set"), ({1: Dense(), "1": Dense()}, "the one name 'held.1'")],
)
def test_a_module_with_no_name_of_its_own_is_refused(held, message):
    net = Net()
    net.held = held
    with pytest.raises((TypeError, ValueError), match=message):
        net.get_parameters()
