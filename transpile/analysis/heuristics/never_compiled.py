"""Heuristics for functions that are seldom or never compiled. Each gives its sign, or None.

Loading, saving, reporting and the loops that drive a model get no edit. Code that only looks like
setup still has its branches and checks repaired.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from transpile.analysis import foreign
from transpile.analysis.python.eager_only import eager_only_nodes
from transpile.analysis.python.local_calls import callers_of
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    Loop,
    called_name,
    parameters_of,
    path_of,
    statements_in,
    walk,
)

ENTRY_POINTS = {"forward", "step"}
_PART_OF_A_STEP = re.compile(r"(^|_)(forward|loss|step)(_|$)")

_EAGER_FUNCTION = re.compile(
    r"(^|_)(benchmark|collate|download|export|(un)?load(?!_balanc)|onnx|plot|pretrained|print"
    r"|save|state_dict|summary|tokenize|visuali[sz]e)(_|$)"
    r"|^_*(from_(config|dict|file)|(init|initialize|reset|tie)_(parameters|weights)"
    r"|(extra_)?repr|generate|(generate_)?beam(_search)?|post_init|str|to_(dict|json|list|numpy|pil))_*$"
    r"|^(cpu|cuda|to)$|^_*set_|(normal|uniform)_$"
    r"|resized?_(\w+_)?(bias|embeddings|head)"
)
_EAGER_CLASS = re.compile(
    r"(Analy[sz]er|Callback|Collator\w*|Config$|Dataset|Debug\w*|Extractor|Handler|Loader|Logger"
    r"|Manager|P(ost|re)[Pp]rocessor"
    r"|Pipeline\w*|(Image|Video)Processor\w*|ProcessorMixin|Reader|Saver|Summary|TestCase|Tokenizer\w*"
    r"|Trainer|Visuali[sz]er|Writer)(Base|Mixin)?$"
)
_EAGER_PARAMETER = re.compile(
    r"(\w+_)?(data_?loader|dataset|directory|file_?(name|path)|loader|state_dict|tokenizer|url)"
    r"|checkpoint|path|r(and(om)?)?_state"
)
_EAGER_CALL = re.compile(
    r"open|(json|os\.path|pathlib|pickle|requests|shutil|subprocess|tqdm|urllib)\..*"
    r"|time\.(perf_counter|sleep|time)|collections\.Counter|numpy\.ndindex"
)
_SAMPLING = re.compile(r"(numpy\.)?random\.(choices?|randint|randrange|RandomState|sample|shuffle)")
_EAGER_METHODS = {
    *("batch_decode", "eval", "from_pretrained", "load_state_dict", "named_modules", "state_dict"),
    *("tokenizer", "tqdm", "trange"),
}

_OPERATOR = re.compile(r"(torch\.ops\.)?aten\.")
_PLACEMENTS = {"torch.device", "torch.dtype"}
_WEIGHTS = re.compile(r".*\.(weight|bias)\.data")

_SETUP_FUNCTION = re.compile(
    r"^_*(assert|convert|draw|init|parse|post_?process|pre_?process|read|reset|show|test|tolist"
    r"|write)(_|$|[A-Z])|^__(?!call|init)\w+__$"
)
_SETUP_METHODS = {"astype", "backward", "numpy", "open", "zero_grad"}
_DECODING_OR_SCORING = re.compile(
    r"(^|_)(accuracy|evaluate|generation|metrics?)(_|$)"
    r"|^Generation|(CandidateGenerator|Criteria|Evaluator|Logits(Processor|Warper)|Metric)$"
)
_DRIVERS = {"torch.compile", "torch.load", "torch.manual_seed", "torch.save"}
_LONGEST_CHAIN = 3


def is_excluded(scope: Scope) -> bool:
    """Whether the code itself keeps Dynamo out, so that there is nothing to tell the user."""
    around = _enclosing(scope)
    return _is_hidden(scope) or any(builds_or_tests(s.function, s.owner, s.module) for s in around)


def builds_or_tests(function: Function, owner: ast.ClassDef | None, module: ModuleFacts) -> bool:
    """Whether it is a module's constructor, or a test, whose asserts are for its runner."""
    if function.name == "__init__" and owner:
        has_forward = any(getattr(member, "name", "") == "forward" for member in owner.body)
        return has_forward or module.class_facts(owner).is_nn_module
    return _is_named_as_test(function) and any(
        isinstance(node, ast.Assert) or called_name(node).startswith("assert")
        for node in walk(function.body)
    )


def by_name(scope: Scope) -> str | None:
    """Why it seems never to be compiled, from its name and those of its class and parameters."""
    if test := next((s.function for s in _enclosing(scope) if _is_named_as_test(s.function)), None):
        return f"it is part of `{test.name}`"
    sign = _name_against(scope)
    return sign if sign and not runs_in_forward(scope) else None


def by_name_or_code(scope: Scope) -> str | None:
    """Why it seems to load, save, report or drive a model, or only to help code that does."""
    return by_name(scope) or _does_other_work(scope, 0)


def as_driver(scope: Scope) -> str | None:
    """Why it seems to call compiled code, rather than to be compiled."""
    if scope.function.name == "main":
        return "it is named `main`"
    calls = map(scope.called, scope.calls)
    return next((f"it calls `{name}`" for name in calls if name in _DRIVERS), None)


def as_setup(scope: Scope) -> str | None:
    """A weaker sign. Branches and checks are repaired in spite of it."""
    name, classes, calls = scope.function.name, _class_names(scope), scope.once(_calls)
    if (sign := as_driver(scope)) or name in ENTRY_POINTS:
        return sign
    if _SETUP_FUNCTION.search(name) and name != "__init__":
        return f"it is named `{name}`"
    for each in classes:
        if each.endswith("Transform") or (each.endswith("Processor") and name != "__call__"):
            return f"it belongs to a `{each}`"
    if methods := _SETUP_METHODS.intersection(map(called_name, calls)):
        return f"it calls `{min(methods)}`"
    is_moving = any(map(_moves_to_cpu, calls)) and not runs_in_forward(scope)
    return "it moves tensors to the CPU" if is_moving else None


def as_decoding_or_scoring(scope: Scope) -> str | None:
    """Such code decides on what a model gave, so nothing that it reads is known ahead."""
    names = filter(_DECODING_OR_SCORING.search, [scope.function.name, *_class_names(scope)])
    name = next(names, None)
    return f"it is part of `{name}`" if name and not runs_in_forward(scope) else None


def is_disabled(scope: Scope) -> bool:
    return not scope.decorators.isdisjoint({"torch._dynamo.disable", "torch.compiler.disable"})


def _is_hidden(scope: Scope) -> bool:
    return is_disabled(scope) or _handles_an_operator(scope) or _is_kept_from_compiler(scope)


def _does_other_work(scope: Scope, depth: int) -> str | None:
    if scope.function.name in ENTRY_POINTS:
        return None
    sign = _name_against(scope) or _prepares_object(scope) or scope.once(_outside_work)
    sign = sign or _only_helps(scope, depth)
    return sign if sign and not runs_in_forward(scope) else None


def _enclosing(scope: Scope) -> Iterator[Scope]:
    yield scope
    yield from _enclosing(scope.outer) if scope.outer else ()


def _is_named_as_test(function: Function) -> bool:
    return function.name.startswith("test_") and function.name != "test_step"


def _handles_an_operator(scope: Scope) -> bool:
    """What a tensor subclass registers for an ATen operator runs below Dynamo."""
    calls = (node for node in scope.function.decorator_list if isinstance(node, ast.Call))
    given = (path_of(argument) or "" for call in calls for argument in call.args)
    return scope.function.name == "__torch_dispatch__" or any(map(_OPERATOR.match, given))


def _name_against(scope: Scope) -> str | None:
    name = scope.function.name
    if _PART_OF_A_STEP.search(name) or "torch.compile" in scope.decorators:
        return None
    if _EAGER_FUNCTION.search(name):
        return f"it is named `{name}`"
    if parameter := next(filter(_EAGER_PARAMETER.fullmatch, scope.parameters), None):
        return f"it takes `{parameter}`"
    if owner := next(filter(_EAGER_CLASS.search, _class_names(scope)), None):
        return f"it belongs to a `{owner}`"
    return _name_against(scope.outer) if scope.outer and not scope.owner else None


def _class_names(scope: Scope) -> list[str]:
    facts = scope.class_facts
    classes = [] if facts.is_nn_module else facts.nodes
    bases = (ast.unparse(base).partition("[")[0] for node in classes for base in node.bases)
    return [*(node.name for node in classes[:1]), *bases]


def _prepares_object(scope: Scope) -> str | None:
    """A method that runs once, ahead of the calls that someone might compile."""
    function = scope.function
    if not scope.owner or "torch.compile" in scope.decorators:
        return None
    if function.name == "__init__":
        is_callable = any(map(scope.class_facts.defines, ("__call__", "step")))
        return "it is a constructor" if is_callable else None
    declared = [arg.annotation for arg in parameters_of(function)[1:]]
    is_placed = all(each and scope.resolve(each) in _PLACEMENTS for each in declared)
    gives = any(isinstance(node, ast.Return) and node.value for node in scope.nodes)
    return "it only takes a device or a dtype" if declared and is_placed and not gives else None


def _calls(scope: Scope) -> list[ast.Call]:
    """With those of nested functions, or a rewrite would hide some from the next run."""
    return [node for node in walk(scope.function.body) if isinstance(node, ast.Call)]


def _outside_work(scope: Scope) -> str | None:
    for call in scope.once(_calls):
        name, full_name = called_name(call), scope.resolve(call.func)
        if _EAGER_CALL.fullmatch(full_name) or full_name.partition(".")[0] in foreign.FOR_PEOPLE:
            return f"it calls `{full_name}`"
        if _SAMPLING.fullmatch(full_name) and not is_reached_from_forward(scope):
            return f"it calls `{full_name}`"
        is_generating = name == "generate" and any(not word.arg for word in call.keywords)
        if is_generating or (name in _EAGER_METHODS and full_name != "eval"):
            return f"it calls `{name}`"
    stores = (node for node in statements_in(scope.function.body) if isinstance(node, ast.Assign))
    if any(_WEIGHTS.fullmatch(path_of(store.targets[0]) or "") for store in stores):
        return "it replaces weights"
    loops = walk(node for node in scope.nodes if isinstance(node, Loop))
    return "it calls `backward` in a loop" if "backward" in map(called_name, loops) else None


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


def _only_helps(scope: Scope, depth: int) -> str | None:
    """A private function is taken to have no callers beyond its module.

    So is a public one in a module that is there for a class such as a data set.
    """
    name = scope.function.name
    is_private = _is_private(name)
    if scope.outer or depth == _LONGEST_CHAIN or (scope.owner and not is_private):
        return None
    if not is_private and (
        _PART_OF_A_STEP.search(name) or not any(map(_EAGER_CLASS.search, scope.module.globals))
    ):
        return None
    callers = {caller for caller, _ in callers_of(scope)}
    is_idle = bool(callers) and all(
        caller and (_is_hidden(caller) or _does_other_work(caller, depth + 1)) for caller in callers
    )
    return "none of its callers in this file seems compiled" if is_idle else None


def _moves_to_cpu(call: ast.Call) -> bool:
    return called_name(call) == "to" and [getattr(a, "value", None) for a in call.args] == ["cpu"]


def runs_in_forward(scope: Scope) -> bool:
    """Whether the function is compiled by a decorator, or is `forward` or a method that it uses."""
    if "torch.compile" in scope.decorators:
        return True
    if scope.outer and not scope.owner:
        return runs_in_forward(scope.outer)
    return f"self.{scope.function.name}" in scope.once(_reached_from_forward)


def is_reached_from_forward(scope: Scope, depth: int = 0) -> bool:
    """Like `runs_in_forward`, and also by way of the module's plain functions."""
    callers = (caller for caller, _ in callers_of(scope) if caller and depth < _LONGEST_CHAIN)
    return runs_in_forward(scope) or any(is_reached_from_forward(c, depth + 1) for c in callers)


def _reached_from_forward(scope: Scope) -> set[str]:
    methods = [method for method, _ in scope.class_facts.methods()]
    reached, new = set[str](), {"self.forward"}
    while new:
        reached |= new
        nodes = walk(method for method in methods if f"self.{method.name}" in new)
        new = {path_of(node) or "" for node in nodes if isinstance(node, ast.Attribute)} - reached
    return reached
