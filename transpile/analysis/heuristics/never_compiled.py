"""Tells code that is surely compiled from code that seldom or never is.

Loading, saving, reporting and the loops that drive a model get no edit. Code that only looks like
set-up still has its branches and checks repaired. A run that broke in a function overrules both.
"""

from __future__ import annotations

import ast
import re

from transpile.analysis import foreign
from transpile.analysis.python.eager_only import eager_only_nodes
from transpile.analysis.python.local_calls import callers_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    Loop,
    called_name,
    parameters_of,
    path_of,
    walk,
)

ENTRY_POINTS = {"forward", "step"}
_PART_OF_A_STEP = re.compile(r"(^|_)(forward|loss|step)(_|$)")

_HOST_FUNCTION = re.compile(
    r"(^|_)(benchmark|collate|download|export|(un)?load(?!_balanc)|onnx|plot|pretrained|print"
    r"|save|state_dict|summary|tokenize|visuali[sz]e)(_|$)"
    r"|^_*(from_(config|dict|file)|(init|initialize|reset|tie)_(parameters|weights)"
    r"|(extra_)?repr|generate|(generate_)?beam(_search)?|post_init|str|to_(dict|json|list|numpy|pil))_*$"
    r"|^(cpu|cuda|to)$|^_*set_|(normal|uniform)_$"
    r"|resized?_(\w+_)?(bias|embeddings|head)"
)
_HOST_CLASS = re.compile(
    r"(Analy[sz]er|Callback|Collator\w*|Config$|Dataset|Debug\w*|Extractor|Handler|Loader|Logger"
    r"|Manager|P(ost|re)[Pp]rocessor"
    r"|Pipeline\w*|(Image|Video)Processor\w*|ProcessorMixin|Reader|Saver|Summary|TestCase|Tokenizer\w*"
    r"|Trainer|Visuali[sz]er|Writer)(Base|Mixin)?$"
)
_HOST_PARAMETER = re.compile(
    r"(\w+_)?(data_?loader|dataset|directory|file_?(name|path)|loader|state_dict|tokenizer|url)"
    r"|checkpoint|path|r(and(om)?)?_state"
)
_HOST_CALL = re.compile(
    r"open|(json|os\.path|pathlib|pickle|requests|shutil|subprocess|tqdm|urllib)\..*"
    r"|time\.(perf_counter|sleep|time)|collections\.Counter|numpy\.ndindex"
    r"|(numpy\.)?random\.(choices?|randint|randrange|RandomState|sample|shuffle)"
)
_HOST_METHODS = {
    *("batch_decode", "eval", "from_pretrained", "load_state_dict", "named_modules", "state_dict"),
    *("tokenizer", "tqdm", "trange"),
}

_OPERATOR = re.compile(r"(torch\.ops\.)?aten\.")
_PLACEMENTS = {"torch.device", "torch.dtype"}
_WEIGHTS = re.compile(r".*\.(weight|bias)\.data")

_SET_UP_FUNCTION = re.compile(
    r"^_*(assert|convert|draw|init|parse|post_?process|pre_?process|read|reset|show|test|tolist"
    r"|write)(_|$|[A-Z])|^__(?!call|init)\w+__$"
)
_SET_UP_CLASS = re.compile(r"Transform$")
_SET_UP_METHODS = {"astype", "backward", "numpy", "open", "zero_grad"}
_LONGEST_CHAIN = 3


def serves_host(scope: Scope, depth: int = 0) -> bool:
    """Whether it loads, saves, reports or drives a model, or only helps code that does."""
    if (is_disabled(scope) or _handles_an_operator(scope)) and not scope.was_traced:
        return True
    if scope.function.name in ENTRY_POINTS or scope.was_traced:
        return False
    if _is_kept_from_compiler(scope):
        return True
    is_host = is_named_for_host(scope) or _prepares_object(scope) or scope.once(_does_host_work)
    return (is_host or _only_helps_host(scope, depth)) and not runs_in_forward(scope)


def is_step_by_name(name: str) -> bool:
    return bool(_PART_OF_A_STEP.search(name))


def is_test(name: str) -> bool:
    return name.startswith("test_") and name != "test_step"


def is_disabled(scope: Scope) -> bool:
    return not scope.decorators.isdisjoint({"torch._dynamo.disable", "torch.compiler.disable"})


def _handles_an_operator(scope: Scope) -> bool:
    """What a tensor subclass registers for an ATen operator runs below Dynamo."""
    calls = (node for node in scope.function.decorator_list if isinstance(node, ast.Call))
    given = (path_of(argument) or "" for call in calls for argument in call.args)
    return scope.function.name == "__torch_dispatch__" or any(map(_OPERATOR.match, given))


def is_named_for_host(scope: Scope) -> bool:
    """The same, going only by the names of the function, its class and its parameters."""
    name = scope.function.name
    if is_step_by_name(name) or scope.was_traced or "torch.compile" in scope.decorators:
        return False
    return bool(
        _HOST_FUNCTION.search(name)
        or any(map(_HOST_PARAMETER.fullmatch, scope.parameters))
        or any(map(_HOST_CLASS.search, _class_names(scope)))
        or (scope.outer and not scope.owner and is_named_for_host(scope.outer))
    )


def _class_names(scope: Scope) -> list[str]:
    facts = scope.class_facts
    classes = [] if facts.is_nn_module else facts.nodes
    bases = (ast.unparse(base).partition("[")[0] for node in classes for base in node.bases)
    return [*(node.name for node in classes[:1]), *bases]


def _prepares_object(scope: Scope) -> bool:
    """A method that runs once, ahead of the calls that someone might compile."""
    function = scope.function
    if not scope.owner or "torch.compile" in scope.decorators:
        return False
    if function.name == "__init__":
        return any(map(scope.class_facts.defines, ("__call__", "step")))
    declared = [arg.annotation for arg in parameters_of(function)[1:]]
    is_placed = all(each and scope.resolve(each) in _PLACEMENTS for each in declared)
    gives = any(isinstance(node, ast.Return) and node.value for node in scope.nodes)
    return bool(declared) and is_placed and not gives


def _calls(scope: Scope) -> list[ast.Call]:
    """With those of nested functions, or a rewrite would hide some from the next run."""
    return [node for node in walk(scope.function.body) if isinstance(node, ast.Call)]


def _does_host_work(scope: Scope) -> bool:
    for call in scope.once(_calls):
        full_name = scope.resolve(call.func)
        if _HOST_CALL.fullmatch(full_name) or full_name.partition(".")[0] in foreign.FOR_PEOPLE:
            return True
        if called_name(call) in _HOST_METHODS and full_name != "eval":
            return True
        if called_name(call) == "generate" and any(not word.arg for word in call.keywords):
            return True
    stores = (node for node in walk(scope.function.body) if isinstance(node, ast.Assign))
    if any(_WEIGHTS.fullmatch(path_of(store.targets[0]) or "") for store in stores):
        return True
    loops = walk(node for node in scope.nodes if isinstance(node, Loop))
    return any(isinstance(node, ast.Call) and called_name(node) == "backward" for node in loops)


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def _is_kept_from_compiler(scope: Scope) -> bool:
    """A private function whose every call stands under a test such as `not is_compiling()`."""
    # A decorator may bring callers that the module does not show. Even `staticmethod` does.
    if scope.outer or scope.function.decorator_list or not _is_private(scope.function.name):
        return False
    calls = list(callers_of(scope))
    return bool(calls) and all(
        caller and call in caller.once(eager_only_nodes) for caller, call in calls
    )


def _only_helps_host(scope: Scope, depth: int) -> bool:
    """A private function is taken to have no callers beyond its module.

    So is a public one in a module that is there for a host's class, such as a data set.
    """
    name = scope.function.name
    is_private = _is_private(name)
    if scope.outer or depth == _LONGEST_CHAIN or (scope.owner and not is_private):
        return False
    if not is_private and (
        is_step_by_name(name) or not any(map(_HOST_CLASS.search, scope.module.globals))
    ):
        return False
    callers = {caller for caller, _ in callers_of(scope)}
    return bool(callers) and all(caller and serves_host(caller, depth + 1) for caller in callers)


def is_set_up(scope: Scope) -> bool:
    """Whether a weaker sign than those of `serves_host` says that it is seldom compiled."""
    name = scope.function.name
    if name in ENTRY_POINTS or scope.was_traced:
        return False
    return bool(
        (_SET_UP_FUNCTION.search(name) and name != "__init__")
        or any(map(_SET_UP_CLASS.search, _class_names(scope)))
        or (name != "__call__" and any(n.endswith("Processor") for n in _class_names(scope)))
        or not _SET_UP_METHODS.isdisjoint(map(called_name, scope.once(_calls)))
        or (any(map(_moves_to_host, scope.once(_calls))) and not runs_in_forward(scope))
    )


def _moves_to_host(call: ast.Call) -> bool:
    return called_name(call) == "to" and [getattr(a, "value", None) for a in call.args] == ["cpu"]


def runs_in_forward(scope: Scope) -> bool:
    """Whether the function is compiled by a decorator, or is `forward` or a method that it uses."""
    if "torch.compile" in scope.decorators or scope.was_traced:
        return True
    if scope.outer and not scope.owner:
        return runs_in_forward(scope.outer)
    return f"self.{scope.function.name}" in scope.once(_reached_from_forward)


def _reached_from_forward(scope: Scope) -> set[str]:
    members = (member for node in scope.class_facts.nodes for member in node.body)
    methods = [member for member in members if isinstance(member, Function)]
    reached, new = set[str](), {"self.forward"}
    while new:
        reached |= new
        nodes = walk(method for method in methods if f"self.{method.name}" in new)
        new = {path_of(node) or "" for node in nodes if isinstance(node, ast.Attribute)} - reached
    return reached
