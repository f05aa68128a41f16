"""Functions that build tables from sizes share one plan, and are right at every size."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import library
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.stencil import Stencil
from nnlayers.graph.tables import table
from nnlayers.ir.symbols import Recording, fails_at_a_sample, steady
from nnlayers.runtime import plans
from tests.plan.test_replays import alone, passes  # noqa: F401
from tests.support.case import assert_close
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.variables import leaf


def _resynthesised(x, **options):
    signals = F.reshape(x, (2, -1))
    return F.istft(*F.stft(signals, 8, 3, 8), 8, 3, 8, **options)


def _attended(x):
    """A mask from `trilu` brings the length into attention's formula."""
    length = x.shape[2]
    mask = F.trilu(F.constant(1, (1, 1, length, length)), upper=False)
    q = F.tile(x[..., :1], (16,))
    return F.softmax(q @ F.transpose(q, (0, 1, 3, 2)) + (1 - mask) * -1e9) @ q


def _aligned(x):
    labels = np.ones((x.shape[2], x.shape[3] // 4), int)
    lengths = (np.full(x.shape[2], n) for n in (x.shape[3], labels.shape[1]))
    return F.ctc_loss(F.transpose(x[0], (1, 2, 0)), labels, *lengths)


#: Each takes images of shape (1, 2, height, width).
LAYERS = {
    "reflecting pad": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "repeating pad": lambda x: F.pad(x, (0, 2, 3, 1), "repeat"),
    "wide pad": lambda x: F.pad(x, (2 * x.shape[3], 1), "reflect"),
    "shift": lambda x: F.shift(x, (2, -3)) + F.shift(x, (-1, 2), "reflect"),
    "shift in zeros": lambda x: F.shift(x, (2, -3), "constant"),
    "doubled": lambda x: F.interpolate(x, (2, 2), half_pixel=True),
    "doubled corners": lambda x: F.interpolate(x, (2, 2), align_corners=True),
    "repeated": lambda x: F.interpolate(x, (2, 3), mode="nearest"),
    "resized": lambda x: F.interpolate(x, output_size=(5, 2 * x.shape[3] - 1)),
    "cubic": lambda x: F.onnx_resize(x, scales=(1, 1, 0.75, 2), mode="cubic"),
    "average": lambda x: F.average_pooling(x, (3, 3), (2, 2), pad=(1, 1), including_pad=False),
    "whole windows": lambda x: F.average_pooling(x, x.shape[2:]) + F.max_pooling(x, x.shape[2:]),
    "stft": _resynthesised,
    "stft's gradient": lambda x: _resynthesised(x, as_stft_backward=True),
    "ramps": lambda x: x * F.arange(0, x.shape[3]) + F.sum(F.shape(x)),
    "grid": lambda x: F.warp_by_grid(x, F.affine_grid(x[:, 0, :2, :3], x.shape[2:])),
    "correlation": lambda x: F.patch_correlation(x, F.sin(x), shift=1),
    "diagonal": lambda x: F.matrix_diag_part(x @ F.transpose(x, (0, 1, 3, 2))),
    "attention": _attended,
    "ctc": _aligned,
}
USUAL = [(21, 37), (26, 42), (19, 46), (24, 39), (22, 44), (27, 41), (23, 38), (25, 47)]
UNUSUAL = [(1, 12), (2, 3), (5, 1), (3, 0), (10, 8), (4, 2), (20, 40)]


def layers(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in LAYERS]


def step_at(name, size):
    x = leaf(np.random.default_rng(size).uniform(-1, 1, (1, 2, *size)))
    y = LAYERS[name](x)
    return nn.compile([F.sum(F.sin(y)), y], backward=True), x, y


def results_at(name, size):
    """The value and the gradient, or the error."""
    try:
        step, x, y = step_at(name, size)
        step()
    except ValueError as error:
        return [str(error)]
    return [y.d, x.g]


def test_a_table_is_filled_in_for_each_shape():
    recording = Recording()
    with recording.active():
        n = recording.variable(3, [4])
        stencil = Stencil(table((n, 1), np.float32, np.arange, 5, 5 + n).data._storage)
        formulas = recording.formulas(stencil.symbols)
    filled = stencil.fill(formulas(2))
    assert nn.NdArray._on(filled, (2,)).data.tolist() == [5, 6]


def test_what_all_samples_agree_on():
    recording = Recording()
    with recording.active():
        n, m = recording.variable(4, [6]), recording.variable(8, [12])
        assert type(steady(m // n)) is int is not type(steady(m - n))
        assert fails_at_a_sample(lambda n: n % 4 == 0, n)
        assert not fails_at_a_sample(lambda n: n % 2 == 0, n)
        formulas = recording.formulas([])
    assert (formulas(5, 10), formulas(5, 15)) == ((), None)


@pytest.mark.parametrize("name", layers("reflecting pad", "doubled", "average", "stft", "ramps"))
def test_new_sizes_need_no_plan_and_get_what_their_own_would_give(name, passes, alone):  # noqa: F811
    counts, replayed = [], []
    for size in USUAL + UNUSUAL:
        replayed.append(results_at(name, size))
        counts.append(len(passes))
    assert counts[4] == counts[len(USUAL) - 1]
    for size, have in zip(USUAL[-1:] + UNUSUAL, replayed[len(USUAL) - 1 :], strict=True):
        np.testing.assert_equal(have, alone(results_at, name, size))


@pytest.mark.parametrize("name", layers("resized"))
def test_shared_kernels_give_the_reference_s_values(name, backend):
    for size in USUAL[:3] + UNUSUAL * (name != "resized"):
        with nn.context_scope(backend.replace(type_config="double")):
            have = results_at(name, size)
        with nn.context_scope(get_extension_context("numpy", type_config="double")):
            want = results_at(name, size)
        for a, b in zip(have, want, strict=True):
            if isinstance(b, str):
                assert a == b
            else:
                assert_close(a, b, 1e-9)


@pytest.mark.parametrize("extension", [pytest.param("cpu", marks=pytest.mark.slow), "cuda:tf32"])
@pytest.mark.parametrize("name", ["resized", "whole windows", "grid", "attention", "ctc"])
def test_new_sizes_need_no_compiler(name, extension, passes, monkeypatch):  # noqa: F811
    with standing_in(CollectingGpu()) as gpu, nn.context_scope(nn.Context([extension])):
        monkeypatch.setattr(library, "load", gpu.sources.update)
        counts = []
        for size in USUAL:
            step_at(name, size)[0].dump()
            counts.append((len(gpu.sources), len(passes)))
    assert counts[-3] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_shared_plan_on_the_cpu_has_the_bits_of_its_own(name, alone, monkeypatch):  # noqa: F811
    nn.set_default_context(get_extension_context("cpu"))
    sizes = [*USUAL[:3], (5, 12), (6, 21)]
    for size, have in zip(sizes, [results_at(name, size) for size in sizes], strict=True):
        monkeypatch.setattr(plans, "_families", plans.Recent(8))
        np.testing.assert_equal(have, alone(results_at, name, size))


def test_an_image_that_is_doubled_is_stored_whole_only_once_between_its_axes():
    nn.set_default_context(get_extension_context("cpu"))
    y = F.interpolate(nn.Variable((2, 3, 8, 8)), (2, 2), half_pixel=True)
    written = [ref.size for stage in nn.compile(y)._plan().stages for ref in stage.outputs]
    assert written.count(2 * 3 * 8 * 16) == 1


def test_a_gpu_pools_odd_and_even_sizes_with_one_plan(passes):  # noqa: F811
    with standing_in(CollectingGpu()), nn.context_scope(get_extension_context("cuda")):
        for size in (21, 38), (24, 43), (26, 40), (20, 44):
            nn.compile(F.average_pooling(nn.Variable((2, 3, *size)), (2, 2))).dump()
    assert len(passes) == 2
