"""cuDNN and cuBLASLt as mocks, under the real wrappers, on a GPU that runs no library."""

import importlib.util
import sys
from unittest import mock

import numpy as np

from nnlayers.cuda.cudnn import call
from nnlayers.runtime.recent import Recent

NOTES = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC")
NOTES += ("WINOGRAD", "FFT")


class NotSupported(Exception):
    pass


class CublasError(Exception):
    def __init__(self, status):
        self.status = status


class Graph(mock.MagicMock):
    """cuDNN's `pygraph`. Each of `engines` is the set of one plan's numerical notes."""

    def _get_child_mock(self, **options):
        return mock.MagicMock(**options)

    def offer(self, engines):
        def build(index):
            (barred,) = self.deselect_numeric_notes.call_args.args
            if engines[index] & set(barred):
                raise NotSupported("barred")

        self.get_execution_plan_count.return_value = len(engines)
        self.build_plan_at_index.side_effect = build
        self.get_workspace_size_plan_at_index.side_effect = lambda index: 100 + index
        self.tensor.side_effect = lambda dim, **_: mock.Mock(get_dim=lambda: dim)
        self.sdpa.return_value = [mock.Mock() for _ in range(2)]
        self.sdpa_backward.return_value = [mock.Mock() for _ in range(3)]
        return self


class Libraries:
    """By default cuDNN has one plan for everything, and cuBLASLt has none."""

    def __init__(self, monkeypatch):
        self.engines = [set()]
        #: Called with each graph once it is described. It may raise.
        self.validate = lambda graph: None
        self.cudnn = mock.MagicMock(cudnnGraphNotSupportedError=NotSupported)
        self.cudnn.__spec__ = mock.Mock()
        self.cudnn.numerical_note = mock.Mock(**{note: note for note in NOTES})
        self.cudnn.pygraph.side_effect = self._graph
        self.cudnn.backend_version.return_value = 91900

        bindings = mock.MagicMock()
        self.cublas, self.statuses = bindings.cublasLt, bindings.cublas.Status
        self.cublas.cuBLASLtError = CublasError
        self.cublas.ReductionScheme = mock.Mock(INPLACE=1, COMPUTE_TYPE=2, OUTPUT_TYPE=4)
        self.cublas.Epilogue.BIAS = 4
        for kind in ("matmul_desc", "matrix_layout", "matmul_preference"):
            getattr(self.cublas, f"get_{kind}_attribute_dtype").return_value = np.int64

        # Both live under the `cudnn` mock, so that one list has their calls in order.
        modules = {"cudnn": self.cudnn, "cuda.pathfinder": self.cudnn.pathfinder}
        for name, module in (modules | {"nvmath.bindings": bindings}).items():
            monkeypatch.setitem(sys.modules, name, module)
        for name in ("cudnn", "cublas"):
            _import_again(f"nnlayers.cuda.libraries.{name}", monkeypatch)
        monkeypatch.setattr(call, "_operations", Recent(64))

    def _graph(self, **options):
        graph = Graph().offer(self.engines)
        graph.validate.side_effect = lambda: self.validate(graph)
        return graph


def _import_again(name, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, importlib.util.find_spec(name).origin)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, name, module)
