"""Runs a program as written, rewritten, and rewritten under torch.compile, and compares them.

A program is a function, or an nn.Module class that takes no arguments, at the top of its file.
"""

import contextlib
import copy
import functools
import io
import logging
import re
import sys
import types
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

import transpile

# Newer releases write their own logs to the redirected stream. They are not the program's output.
_TORCH_LOG = re.compile(r"^[WE]\d{4} [\d:.]+ \d+ \S*torch/\S+\.py:\d+\].*\n", re.MULTILINE)

POSITIVE, NEGATIVE = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, 0.0, -3.0])
BOTH_SIGNS = [(POSITIVE,), (NEGATIVE,), (POSITIVE * 2,)]


def tracked(*values):
    return torch.tensor(values, requires_grad=True)


BOTH_SIGNS_TRACKED = [(tracked(1.0, 2.0, 3.0),), (tracked(-1.0, 0.0, -3.0),)]


def load(name, code):
    module = sys.modules[name] = types.ModuleType(name)
    exec(code, vars(module))
    return module


@functools.cache
def _rewritten_module(name):
    path = sys.modules[name].__file__
    tree = transpile.rewrite(Path(path).read_text(), line_length=None)._tree()
    return load(f"{name}_rewritten", compile(tree, path, "exec"))


def rewritten(program):
    """The same program, as the import hook would load it."""
    return getattr(_rewritten_module(program.__module__), program.__name__)


@dataclass
class Run:
    calls: list = field(default_factory=list)
    graphs: list = field(default_factory=list)
    most_graphs_in_a_call: int = 0
    graphs_in_last_call: int = 0
    compiled: object = None
    breaks: int = 0
    refusals: list = field(default_factory=list)


class _Collector(logging.Handler):
    def __init__(self, write):
        super().__init__()
        self.emit = write


@contextlib.contextmanager
def _listening(name, write):
    logger, handler = logging.getLogger(name), _Collector(write)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def _output(places):
    """Prints, warnings that start with `model:`, and the logs of `model`, as one text."""
    text = io.StringIO()

    def log(record):
        place = f"{record.funcName}:{record.lineno}" if places else ""
        print(record.name, record.levelname, place, record.getMessage(), file=text)

    def warn(message, category, filename, line, *_):
        if str(message).startswith("model:"):
            place = f"{Path(filename).name}:{line}" if places else ""
            print(category.__name__, place, message, file=text)

    with (
        contextlib.redirect_stdout(text),
        contextlib.redirect_stderr(text),
        _listening("model", log),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always")
        warnings.showwarning = warn
        yield text


def _frozen(value):
    return tree_map(lambda leaf: leaf.detach().clone() if torch.is_tensor(leaf) else leaf, value)


def _state(subject):
    if not isinstance(subject, torch.nn.Module):
        return {}
    state = dict(subject.named_buffers(remove_duplicate=False), saved=list(subject.state_dict()))
    stock = vars(torch.nn.Module())
    return state | {
        name: value
        for name, value in vars(subject).items()
        if name not in stock and isinstance(value, torch.Tensor | int | float | list | dict | None)
    }


def _gradients(result, args, subject):
    parameters = list(subject.parameters()) if isinstance(subject, torch.nn.Module) else []
    leaves = [t for t in tree_leaves(args) + parameters if torch.is_tensor(t) and t.requires_grad]
    weighted = enumerate(tree_leaves(result), start=1)
    outputs = [n * t.sum() for n, t in weighted if torch.is_tensor(t) and t.requires_grad]
    found = [None] * len(leaves)
    if outputs and leaves:
        found = torch.autograd.grad(sum(outputs), leaves, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]


def _observe(call, subject, args, places):
    result = error = None
    with _output(places) as text:
        try:
            result = call(*args)
        except Exception as raised:
            error = type(raised).__name__, str(raised)
    return _frozen(
        {
            "error": error,
            "result": result,
            "output": re.sub(r", grad_fn=<\w+>", "", _TORCH_LOG.sub("", text.getvalue())),
            "arguments": args,
            "state": _state(subject),
            "gradients": _gradients(result, args, subject),
            "random state": None if error else torch.get_rng_state(),
            "gradients on": torch.is_grad_enabled(),
        }
    )


def run(program, calls, backend=None, places=True, compiler=torch.compile, **options):
    torch.manual_seed(0)
    subject = call = program() if isinstance(program, type) else program
    outcome, launched = Run(), []

    def counting(graph, inputs):
        outcome.graphs.append(graph)
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return torch.compiler.disable(lambda *args: (launched.append(1), compiled(*args))[1])

    if backend:
        torch._dynamo.reset()
        counters.clear()
        call = outcome.compiled = compiler(subject, backend=counting, **options)
    with _listening(
        "transpile.runtime", lambda record: outcome.refusals.append(record.getMessage())
    ):
        for args in copy.deepcopy(calls):
            launched.clear()
            outcome.calls.append(_observe(call, subject, args, places))
            outcome.most_graphs_in_a_call = max(outcome.most_graphs_in_a_call, len(launched))
            outcome.graphs_in_last_call = len(launched)
    outcome.breaks = counters["graph_break"].total() + counters["unimplemented"].total()
    return outcome


def _assert_same(expected, actual, where, **tolerance):
    assert type(actual) is type(expected) or hasattr(expected, "_fields"), where
    if torch.is_tensor(expected):
        message = lambda text: f"{where}: {text}"  # noqa: E731
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=message, **tolerance)
    elif isinstance(expected, dict):
        for key, value in expected.items():  # a cache may exist early, so more keys are allowed
            _assert_same(value, actual[key], f"{where}, {key}", **tolerance)
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            _assert_same(*pair, f"{where} {index}", **tolerance)
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def assert_same_calls(expected, actual):
    _assert_same(expected.calls, actual.calls, "compiled call")


def compare(original, new, calls, backend="aot_eager", places=True, **options):
    """Asserts that `new` behaves as `original`, and returns its compiled run."""
    expected = run(original, calls, places=places).calls
    _assert_same(expected, run(new, calls, places=places).calls, "eager call", rtol=0, atol=0)
    compiled = run(new, calls, backend, places, **options)
    _assert_same(expected, compiled.calls, "compiled call")
    return compiled


def assert_one_graph(program, calls, **options):
    compiled = compare(program, rewritten(program), calls, **options)
    found = compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call
    assert found == ([], 0, 1), (*found, *counters["graph_break"], *counters["unimplemented"])
    assert run(program, calls, "eager").breaks, "the original has no break to repair"
    return compiled


def assert_kept(program, calls, reason, **options):
    """The runtime refuses a site for `reason`, and the program behaves as before."""
    compiled = compare(program, rewritten(program), calls, **options)
    assert any(reason in refusal for refusal in compiled.refusals), compiled.refusals
    return compiled
