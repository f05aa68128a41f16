"""nnlayers: write a layer once, and get its CPU and GPU kernels and every order of gradient."""

import nnlayers.io.nnp
import nnlayers.wiring
from nnlayers import (
    communicators,
    data,
    ext_utils,
    function,
    functions,
    initializer,
    monitor,
    parameter,
    parametric_functions,
    random,
    solvers,
)
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import (
    Context,
    auto_forward,
    context_scope,
    get_auto_forward,
    get_current_context,
    no_grad,
    recompute,
    recompute_fn,
    set_auto_forward,
    set_default_context,
    set_global_recompute,
)
from nnlayers.graph.differentiate import grad
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Function, Role
from nnlayers.graph.fused import Fused
from nnlayers.graph.hooks import (
    set_function_post_hook,
    set_function_pre_hook,
    set_solver_post_hook,
    set_solver_pre_hook,
    unset_function_post_hook,
    unset_function_pre_hook,
    unset_solver_post_hook,
    unset_solver_pre_hook,
)
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable, forward_all
from nnlayers.io.checkpoint import load_checkpoint, save_checkpoint
from nnlayers.io.files import FileFormatError
from nnlayers.io.onnx import export_onnx
from nnlayers.io.parameters import load_parameters, save_parameters
from nnlayers.ir.limits import FormulaError
from nnlayers.module import Module, Sequential
from nnlayers.notation.builder import NestBuilder
from nnlayers.notation.loop_nest import loop_nest
from nnlayers.notation.yaml_functions import load_functions
from nnlayers.parameter import (
    clear_parameters,
    get_current_parameter_scope,
    get_parameters,
    parameter_scope,
)
from nnlayers.pytorch import to_torch
from nnlayers.random import seed
from nnlayers.runtime.compile import compile
from nnlayers.runtime.debug import debug_nans
from nnlayers.runtime.kernel_source import kernel_source
from nnlayers.runtime.summary import summary
from nnlayers.transforms.derivatives import hvp, jacobian, jvp
from nnlayers.transforms.gradient_check import GradientError, check_gradients
from nnlayers.transforms.samples import Sample
from nnlayers.transforms.vmap import vmap

__version__ = "0.1.0"

nnlayers.wiring.connect()
from_dlpack = NdArray.from_dlpack

__all__ = [
    "Composite",
    "Context",
    "FileFormatError",
    "FormulaError",
    "Function",
    "Fused",
    "GradientError",
    "Module",
    "NdArray",
    "NestBuilder",
    "Role",
    "Sample",
    "Sequential",
    "Spec",
    "Variable",
    "auto_forward",
    "check_gradients",
    "clear_parameters",
    "communicators",
    "compile",
    "context_scope",
    "data",
    "debug_nans",
    "elementwise",
    "export_onnx",
    "ext_utils",
    "forward_all",
    "from_dlpack",
    "function",
    "functions",
    "get_auto_forward",
    "get_current_context",
    "get_current_parameter_scope",
    "get_parameters",
    "grad",
    "hvp",
    "initializer",
    "jacobian",
    "jvp",
    "kernel_source",
    "load_checkpoint",
    "load_functions",
    "load_parameters",
    "loop_nest",
    "monitor",
    "no_grad",
    "parameter",
    "parameter_scope",
    "parametric_functions",
    "random",
    "recompute",
    "recompute_fn",
    "save_checkpoint",
    "save_parameters",
    "seed",
    "set_auto_forward",
    "set_default_context",
    "set_function_post_hook",
    "set_function_pre_hook",
    "set_global_recompute",
    "set_solver_post_hook",
    "set_solver_pre_hook",
    "solvers",
    "summary",
    "to_torch",
    "unset_function_post_hook",
    "unset_function_pre_hook",
    "unset_solver_post_hook",
    "unset_solver_pre_hook",
    "vmap",
]
