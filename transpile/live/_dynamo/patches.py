"""The table of the monkey-patches of torch that only compile, explain and export make.

They also use `ENTER_FRAME`, `LEAVE_FRAME` and `CALL_GRAPH` of the runtime's table.
"""

from __future__ import annotations

import torch
from torch._dynamo import convert_frame, guards, pgo, trace_rules, variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import _trace
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from transpile.runtime._private import exports, selftest
from transpile.runtime._private.patches import Patch

CONVERT = Patch(convert_frame.CatchErrorsWrapper, "__class__", "retries a frame after a repair")
GRAPH_BREAK = Patch(Translator, "log_graph_break", "sees a graph break before it takes effect")
SCALAR_WARNING = Patch(
    variables.TensorVariable, "_warn_capture_scalar_outputs", "its break is about to be repaired"
)
TRACE_RULES = Patch(trace_rules, "get_torch_obj_rule_map", "inlines repaired functions of torch")
DYNAMIC_SIZES = Patch(pgo, "_CODE_STATE", "keeps what `explain` compiles from making sizes dynamic")
BUILD_GUARDS = Patch(guards.CheckFunctionManager, "__init__", "`explain` counts compilations")
RECOMPILE_REASONS = Patch(
    convert_frame, "get_and_maybe_log_recompilation_reasons", "`explain` sees a guard fail"
)
RECOMPILE_LIMIT = Patch(convert_frame, "exceeds_recompile_limit", "`explain` sees Dynamo give up")
NEW_SYMBOLS = [
    Patch(ShapeEnv, f"create_unbacked_sym{kind}", "sees which line reads a value from data")
    for kind in ("bool", "float", "int")
]
ASSUMPTION = Patch(ShapeEnv, "guard_or_defer_runtime_assert", "sees unchecked claims about sizes")
EVALUATION = Patch(ShapeEnv, "_evaluate_expr", "answers a test of a size that depends on data")
DATA = Patch(FakeTensor, "data", "export loses track of `.data`")
PRINT = Patch(_trace, "print", "export dumps its graph at a branch that is about to be repaired")
FLOAT_COMPARISONS = [
    Patch(torch.SymFloat, name, "export takes a float to equal itself, although it may be NaN")
    for name in ("__eq__", "__ge__", "__le__", "__ne__")
]
TEXT = [
    Patch(kind, name, "export formats a value that depends on data as its symbol's name")
    for kind in (*exports.SYMBOLS, FakeTensor)
    for name in ("__format__", "__repr__")
]
NUMBER_ATTRIBUTES = [
    Patch(kind, "__getattribute__", "to export, a number from data is no `int` or `float`")
    for kind in exports.SYMBOLS
]
RECORD_OPERATOR = Patch(proxy_tensor, "proxy_call", "gives a read the value of export's example")
TOLIST = Patch(FakeTensor, "tolist", "does so for a whole tensor at once")
REDIRECT = Patch(_NonStrictTorchFunctionHandler, "_override", "replaces calls that export fails on")
IS_COMPILING = Patch(
    torch.compiler, "is_dynamo_compiling", "a rewritten expert loop asks only that"
)
CONVERT_MODULE = Patch(torch.nn.Module, "_apply", "export fails on a `to` that changes nothing")
CHECK_RNN_ARGUMENTS = [
    Patch(kind, "check_forward_args", "it reads a packed sequence's batch size as a constant")
    for kind in (torch.nn.LSTM, torch.nn.RNNBase)
]

selftest.require_patches(globals())
