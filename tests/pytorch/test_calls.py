import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.plan.decline import Declined, call_of
from nnlayers.plan.pipeline import run_passes
from nnlayers.pytorch.tracing import trace
from tests.pytorch.layers import (
    assert_agree,
    correlate,
    dense,
    each_case,
    leaf,
    snake,
    torch,
    torch_snake,
    with_gradients,
)
from tests.support.plans import function_names

assert_close = torch.testing.assert_close


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients_are_pytorchs(case, dtype):
    assert_agree(nn.to_torch(case.layer), case.reference, *case.inputs(dtype))


@each_case
def test_gradcheck_and_gradgradcheck(case):
    layer = nn.to_torch(case.layer)
    assert torch.autograd.gradcheck(layer, case.inputs())
    assert torch.autograd.gradgradcheck(layer, case.inputs())


def test_a_fourth_derivative():
    x = leaf(5, dtype=torch.float64)
    y = nn.to_torch(F.sin)(x)
    for _ in range(4):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(y, x.sin())


def test_each_shape_is_traced_once_and_old_traces_go():
    traced = []
    layer = nn.to_torch(lambda x: traced.append(weakref.ref(x)) or x * 2)
    for size in (3, 5, 0, 3, 5):
        assert_agree(layer, lambda x: x * 2, leaf(size, 2))
    assert len(traced) == 3
    for size in range(300):
        layer(torch.empty(size, device="meta"))
    gc.collect()
    assert sum(x() is not None for x in traced) <= 128


def test_contiguous_tensors_are_used_in_place():
    seen = []

    class Double(nn.Function):
        def setup(self, inputs):
            return inputs

        def forward(self, inputs, outputs):
            seen.extend(array.ctypes.data for array in inputs + outputs)
            outputs[0][...] = 2 * inputs[0]

    layer, x = nn.to_torch(Double()), torch.arange(9.0)[1:]
    y = layer(x)
    assert seen == [x.data_ptr(), y.data_ptr()]
    assert_close(y, 2 * x)
    assert_close(layer(x + 1), 2 * x + 2)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:1].expand(3, -1), torch._neg_view],
    ids=["transposed", "strided", "expanded", "negated"],
)
def test_views(view):
    assert_agree(nn.to_torch(snake), torch_snake, view(leaf(4, 6)), leaf())


def test_a_gradient_that_is_zero_and_has_no_memory():
    x = leaf(3)
    nn.to_torch(F.sin)(x).sgn().sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_results_that_are_inputs_or_each_other_get_memory_of_their_own():
    def layer(x):
        y = x + 1
        return x, F.reshape(x, (6,)), y, y, nn.Variable.from_numpy_array(np.float32([7]))

    x = leaf(2, 3)
    results = nn.to_torch(layer)(x)
    assert_close(results, (x, x.flatten(), x + 1, x + 1, torch.tensor([7.0])))
    assert len({y.data_ptr() for y in (x, *results)}) == 6
    assert_close(torch.autograd.grad(sum(y.sum() for y in results), x)[0], torch.full((2, 3), 4.0))


def test_integer_and_bool_tensors():
    def layer(table, rows, keep):
        picked = F.where(keep, F.embed(rows, table), 0)
        return picked, F.max(picked, axis=1, only_index=True)

    table, rows, keep = leaf(5, 3), torch.tensor([4, 0, 4], dtype=torch.int32), torch.eye(3) == 0
    picked, best = nn.to_torch(layer)(table, rows, keep)
    expected = table[rows] * keep
    assert_close((picked, best), (expected, expected.argmax(1)))
    assert_close(*(torch.autograd.grad(y.square().sum(), table) for y in (picked, expected)))
    with pytest.raises(ValueError, match="index 5 is out of range"):
        nn.to_torch(layer)(table, rows + 1, keep)


def test_unused_inputs_and_results():
    layer = nn.to_torch(lambda x, y, unused: (x * y, F.exp(x)))
    x, y, unused = leaf(3), leaf(3), leaf(2)
    gradients = torch.autograd.grad(layer(x, y, unused)[1].sum(), [x, y, unused])
    assert_close(gradients, (x.exp(), torch.zeros(3), torch.zeros(2)))


def test_numbers_and_other_arguments():
    layer, x, alpha = nn.to_torch(snake), leaf(4), leaf(4)
    for gain in (0.5, 2, np.float32(3), -1e-3):
        assert_agree(layer, torch_snake, x, alpha, gain=gain)
    assert_close(layer(alpha=alpha, x=x), torch_snake(x, alpha))

    received = []
    record = nn.to_torch(lambda xs, *rest: received.append(rest) or xs[0] + xs[1])
    calls = [
        (1,),
        (1.0,),
        (True,),
        (-0.0,),
        (0.0,),
        (-np.inf,),
        ("'); (\n", None, (2, ("tensor",))),
    ]
    for rest in calls:
        assert_close(record([x, alpha], *rest), x + alpha)
    assert repr(received) == repr(calls)


def test_backward_is_that_of_the_trace_that_ran():
    factors = iter([np.float32([2, 3]), np.float32([5, 7])])
    x = leaf(2)
    nn.to_torch(lambda x: x * next(factors))(x).sum().backward()
    assert x.grad.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("double", "expected_runs"),
    [(lambda y: y * 2, 1), (lambda y: y.mul_(2), 2), (lambda y: y.view(2, 2).mul_(2).view(4), 2)],
)
def test_backward_repeats_a_costly_function_only_if_its_result_was_changed(double, expected_runs):
    runs = []

    class Exp(nn.Function):
        def setup(self, inputs):
            return inputs

        def forward(self, inputs, outputs):
            runs.append(self)
            np.exp(inputs[0], out=outputs[0])

        def backward(self, grads, inputs, outputs):
            return (grads[0] * outputs[0],)

    assert_agree(lambda x: double(nn.to_torch(Exp())(x)), lambda x: 2 * x.exp(), leaf(4))
    assert len(runs) == expected_runs


def test_a_saved_result_is_not_copied_and_is_freed_by_backward():
    saved, x = [], leaf(4, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = nn.to_torch(F.softmax)(x)
    assert y.data_ptr() in [t.data_ptr() for t in saved]
    loss, memory = y[0, 0] * 2, weakref.ref(y.untyped_storage())
    del y, saved[:]
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_inference_mode_records_nothing_even_under_enable_grad():
    layer, w = nn.to_torch(lambda x, w: F.softmax(x * w)), leaf(4)
    with torch.inference_mode(), torch.enable_grad():
        x = torch.randn(3, 4)
        y = layer(x, w)
        assert_close(y, (x * w).softmax(-1))
    assert not y.requires_grad


def test_values_larger_than_the_arguments_are_not_saved():
    layer = nn.to_torch(lambda x: F.sum(F.tanh(F.affine(x, F.transpose(x, (1, 0)))), axis=1))
    sizes, x = [], leaf(50, 2)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        y = layer(x)
    assert max(sizes) == 100
    assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, (x @ x.T).tanh())))


def test_backward_keeps_attention_fused_and_does_not_repeat_it():
    def layer(x, w):
        return F.affine(F.scaled_dot_product_attention(x, x, x, causal=True), w, base_axis=3)

    def reference(x, w):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) @ w

    specs = [nn.Spec(shape, "float32") for shape in ((2, 1, 64, 8), (8, 8))]
    graph = trace(layer, "layer", nn.ext_utils.get_extension_context("cpu"), specs).saving([0, 1])
    gradient = graph.gradient([0], [0, 1])
    stages, *_ = run_passes(gradient.instantiate([0] * len(gradient.inputs))[1], native=True)
    assert [x.size for x in graph.saved] == [2 * 64 * 8]
    assert [name for name in function_names(stages) if "Attention" in name] == ["AttentionGradient"]

    inputs = leaf(2, 1, 64, 8), leaf(8, 8)
    assert_agree(nn.to_torch(layer), reference, *inputs, tolerance=1e-4)


class SineAndCosine(nn.Function):
    """It counts its runs."""

    runs = 0

    def setup(self, inputs):
        return inputs * 2

    def forward(self, inputs, outputs):
        SineAndCosine.runs += 1
        outputs[0][...], outputs[1][...] = np.sin(inputs[0]), np.cos(inputs[0])


class Sine(nn.Function):
    """Like attention on a GPU, its gradient reads a result that only a plan knows of."""

    def setup(self, inputs):
        return inputs

    def expand(self, inputs):
        return SineAndCosine()(inputs[0] + 1)[:1]

    def backward(self, grads, inputs, outputs):
        return (grads[0] * SineAndCosine()(inputs[0] + 1)[1],)


def test_backward_repeats_no_kernel_for_the_sake_of_its_other_results():
    layer, x, before = nn.to_torch(lambda x: Sine()(Sine()(x))), leaf(5), SineAndCosine.runs
    assert_agree(layer, lambda x: ((x + 1).sin() + 1).sin(), x)
    assert SineAndCosine.runs == before + 2


def test_backward_computes_them_if_forward_declined_that_kernel():
    class Fast(Sine):
        def expand(self, inputs):
            return (F.sin(inputs[0] + 1),)

    class Declining(SineAndCosine):
        pass

    class DecliningCpu(Declining, extension="cpu"):
        def forward(self, inputs, outputs):
            pytest.fail("it declined")

        def setup(self, inputs):
            raise Declined("no plan", [call_of(FastCpu, inputs)])

    class FastCpu(Fast, extension="cpu"):
        def expand(self, inputs):
            return Declining()(inputs[0] + 1)[:1]

        def backward(self, grads, inputs, outputs):
            return (grads[0] * Declining()(inputs[0] + 1)[1],)

    assert_agree(nn.to_torch(Fast()), lambda x: (x + 1).sin(), leaf(5))


def test_a_nests_indices_are_not_saved():
    layer, saved = nn.to_torch(nn.loop_nest("y[i, j] = where(j <= i, x[i, j] ** 2, 0)")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(leaf(4, 4))
    assert [t.shape for t in saved] == [(4, 4)]


def test_torch_func_is_refused_but_a_tensor_that_left_it_is_taken():
    layer, x, left = nn.to_torch(F.sin), leaf(3), []
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda x: left.append(2 * x) or layer(x).sum())(x)
    assert_close(layer(left[0]), (2 * x).sin())


def test_a_function_with_no_gradient_fails_only_in_backward():
    class Halve(nn.Function):
        def setup(self, inputs):
            return inputs

        def forward(self, inputs, outputs):
            outputs[0][...] = inputs[0] / 2

    x = leaf(3)
    y = nn.to_torch(Halve())(x)
    assert_close(y, x / 2)
    with pytest.raises(NotImplementedError, match="Halve defines no backward"):
        y.sum().backward()


def test_a_forward_that_fills_nothing_is_an_error():
    class Returning(nn.Function):
        def setup(self, inputs):
            return inputs

        def forward(self, inputs, outputs):
            return 2 * inputs[0]

    with pytest.raises(TypeError, match="must return nothing"):
        nn.to_torch(Returning())(leaf(3))


def test_need_grad_and_nn_grad_inside_a_layer():
    def layer(x):
        return nn.grad(F.sum(x**3), x)[0] * (x + 0).apply(need_grad=False)

    assert_agree(nn.to_torch(layer), lambda x: 3 * x**2 * x.detach(), leaf(4))


def test_changing_an_input_before_backward_is_noticed():
    x = leaf(3) * 1
    y = nn.to_torch(F.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    x = leaf(3)
    y = nn.to_torch(F.sin)(x)
    x.data = torch.ones(3, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="traced for other tensors"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    layer, x, w = nn.to_torch(dense), leaf(3, 4), leaf(4, 2)
    with torch.autocast("cpu", dtype):
        y = layer(x, w)
        assert layer(x.double(), w.double()).dtype == torch.float64
    assert y.dtype == dtype
    ours, theirs = (torch.autograd.grad(z.sum(), [x, w]) for z in (y, (x @ w).tanh()))
    assert_close(ours, theirs, atol=0.05, rtol=0.05)
    assert layer(x, w).dtype == torch.float32


def test_types_are_promoted_as_in_pytorch():
    layer, x = nn.to_torch(snake), leaf(4, dtype=torch.bfloat16)
    for alpha in (leaf(4), leaf(), leaf(4, dtype=torch.float64)):
        assert_agree(layer, torch_snake, x, alpha, tolerance=0.1)


def test_the_settings_of_nnlayers_do_not_reach_the_layer():
    half = nn.ext_utils.get_extension_context("numpy", type_config="half")
    with nn.context_scope(half), nn.auto_forward(), nn.no_grad():
        assert_agree(nn.to_torch(snake), torch_snake, leaf(4), leaf(4))


def test_threads_share_a_layer():
    layer, w = nn.to_torch(correlate), leaf(3)
    xs = [leaf(64, 500) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: with_gradients(layer, x, w), xs))
    assert_close(results, [with_gradients(layer, x, w) for x in xs], rtol=0, atol=0)


def test_copies_and_pickles():
    layer, x, w = nn.to_torch(dense), leaf(3, 4), leaf(4, 2)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(other(x, w), layer(x, w))


def two_dropouts(x, y):
    return F.dropout(x, 0.5), F.dropout(y, 0.5)


def test_a_gradient_is_that_of_the_draw_that_forward_made():
    layer, x, y = nn.to_torch(two_dropouts), leaf(200), leaf(200)
    first, second = layer(x, y), layer(x, y)
    masks = [z != 0 for z in first + second]
    assert len({tuple(mask.tolist()) for mask in masks}) == 4
    assert all(60 < mask.sum() < 140 for mask in masks)
    for z, source, mask in zip(first + second, (x, y, x, y), masks, strict=True):
        (gradient,) = torch.autograd.grad(z.square().sum(), source, create_graph=True)
        assert_close(gradient, 8 * source * mask)
        assert_close(torch.autograd.grad(gradient.sum(), source, retain_graph=True)[0], 8.0 * mask)


def test_nn_grad_inside_a_layer_sees_the_same_draw():
    def layer(x):
        y = F.dropout(x, 0.5)
        return y, nn.grad(y, x)[0]

    y, slope = nn.to_torch(layer)(leaf(200))
    assert_close(slope, 2.0 * (y != 0))


def test_draws_follow_pytorchs_generator():
    layer, x = nn.to_torch(lambda x: F.dropout(x) * F.randn(shape=x.shape)), leaf(200)
    torch.manual_seed(1)
    expected = with_gradients(layer, x)
    torch.manual_seed(1)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_close(with_gradients(lambda x: checkpoint(layer, x, use_reentrant=False), x), expected)


OUTSIDE = nn.Variable.from_numpy_array(np.ones(3, np.float32))


class Shift(nn.Composite):
    def expand(self, inputs):
        return (inputs[0] + OUTSIDE,)


def batch_norm(x):
    statistics = (nn.Variable.from_numpy_array(np.ones((1, 3), np.float32)) for _ in range(4))
    return F.batch_normalization(x, *statistics)


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (lambda x: PF.affine(x, 2), ValueError, "parameter <Variable\\('W'"),
        (lambda x: PF.affine(x, 2, fix_parameters=True), ValueError, "parameter <Variable\\('W'"),
        (lambda x: x + OUTSIDE, ValueError, "not among its arguments"),
        (Shift(), ValueError, "not among its arguments"),
        (batch_norm, ValueError, "batch_norm calls BatchNormalization, which writes state"),
        (lambda x: F.dropout(x, seed=3), ValueError, "gives Dropout a seed"),
        (F.nonzero, RuntimeError, "shapes and no values"),
        (lambda x: {"y": x}, TypeError, "must return a Variable"),
    ],
)
def test_layers_that_are_refused(layer, error, message):
    with pytest.raises(error, match=message):
        nn.to_torch(layer)(leaf(2, 3))
    assert not nn.get_parameters(grad_only=False)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(3), torch.ones(3, device="meta")), ValueError, "tensor 1 is on meta"),
        ((torch.ones(3), torch.ones(3) * 1j), TypeError, "tensor 1 is torch.complex64"),
        ((torch.ones(3), torch.ones(3).to_sparse()), TypeError, "tensor 1 is torch.sparse_coo"),
        ((torch.ones(3), np.ones(3)), TypeError, "got ndarray"),
        ((torch.ones(3), torch.ones(4)), ValueError, "snake"),
        ((1.0, 2.0), TypeError, "at least one tensor"),
    ],
)
def test_arguments_that_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        nn.to_torch(snake)(*arguments)
