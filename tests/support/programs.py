"""Runs a program as written, rewritten, and rewritten under torch.compile, and compares them.

A program is a function, or an nn.Module class that takes no arguments, at the top of its file.
"""

import contextlib
import copy
import functools
import io
import logging
import multiprocessing
import os
import re
import sys
import types
import unittest
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

import transpile
from support.footprints import Before, members, tensors_in

_DEVICE = os.environ.get("TRANSPILE_TEST_DEVICE")
"""torch's default device under scripts/gpu."""
_WITH_CUDA_GRAPHS = "TRANSPILE_TEST_CUDA_GRAPHS" in os.environ
_BAD_VALUE = re.compile("out of bounds|out of range in|between 0 and 1|Class values|^ZeroDivision")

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
    footprints: list = field(default_factory=list)
    again: object = None  # takes a backend, and runs the same program on the same calls
    backend: str | None = None
    options: dict = field(default_factory=dict)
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


def frozen(value):
    return tree_map(lambda leaf: leaf.detach().clone() if torch.is_tensor(leaf) else leaf, value)


def _plain(value):
    """An object that has no value to compare stands for itself by its type."""
    if torch.is_tensor(value) and torch.nn.parameter.is_lazy(value):
        return "uninitialised"
    is_plain = isinstance(value, torch.Tensor | int | float | str | None)
    return value if is_plain else type(value).__name__


def state_of(subject):
    if not isinstance(subject, torch.nn.Module):
        return {}
    return tree_map(_plain, members(subject)) | {"saved": list(subject.state_dict())}


def leaves_of(subject, args):
    """The arguments and parameters that can get a gradient, by name."""
    named = tensors_in("argument", args)
    if isinstance(subject, torch.nn.Module):
        named |= {f"self.{name}": value for name, value in subject.named_parameters()}
    is_lazy = torch.nn.parameter.is_lazy
    return {name: t for name, t in named.items() if t.requires_grad and not is_lazy(t)}


def _gradients(result, leaves):
    weighted = enumerate(tree_leaves(result), start=1)
    outputs = [n * t.sum() for n, t in weighted if torch.is_tensor(t) and t.requires_grad]
    if not (outputs and leaves):
        return [None] * len(leaves)
    return list(torch.autograd.grad(sum(outputs), leaves, allow_unused=True))


def _generators():
    if _DEVICE != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[0]]


def _skip_if_a_kernel_asserts(program, calls):
    """On CUDA, a bad index is no exception that a program could rely on. It ends the process."""
    from transpile.runtime._private import device_asserts

    subject = program() if isinstance(program, type) else program
    for args in copy.deepcopy(calls):
        with device_asserts.raised_on_cpu(torch.empty(0)):
            error = watch(subject, subject, args, places=False)[1]["error"]
        if error and _BAD_VALUE.search(error[1]):
            raise unittest.SkipTest(f"eager mode may assert on the device: {error[1]}")


def watch(call, subject, args, places):
    """Makes one call. Returns its result, what it did, and its footprint."""
    result = error = None
    before = Before(subject, args)
    with _output(places) as text:
        try:
            result = call(*args)
        except Exception as raised:
            error = type(raised).__name__, str(raised)
    observed = {
        "error": error,
        "result": result,
        "output": re.sub(r", grad_fn=<\w+>", "", _TORCH_LOG.sub("", text.getvalue())),
        "arguments": args,
        "state": state_of(subject),
        "random state": None if error else torch.cat([g.get_state() for g in _generators()]),
        "gradients on": torch.is_grad_enabled(),
    }
    return result, frozen(observed), before.footprint(result)


def _differentiating(call, subject, args, places):
    result, observed, footprint = watch(call, subject, args, places)
    leaves = leaves_of(subject, args)
    gradients = _gradients(result, list(leaves.values()))
    reached = (name for name, g in zip(leaves, gradients, strict=True) if g is not None)
    footprint |= {f"{name} gets a gradient" for name in reached}
    return observed | {"gradients": frozen(gradients)}, footprint


def _cuda_graphs_if_asked():
    if not _WITH_CUDA_GRAPHS:
        return contextlib.nullcontext()
    return torch._inductor.config.patch({"triton.cudagraphs": True, "fallback_random": True})


def until_replayed(calls):
    """A CUDA graph is warmed up, then recorded, and only then replayed."""
    return [a for _ in range(3) for a in copy.deepcopy(calls)] if _WITH_CUDA_GRAPHS else calls


def run(
    program,
    calls,
    backend=None,
    places=True,
    compiler=torch.compile,
    caller=_differentiating,
    **options,
):
    for generator in _generators():
        generator.manual_seed(0)
    subject = call = program() if isinstance(program, type) else program
    again = functools.partial(run, program, calls, places=places)
    outcome, launched = Run(again=again, backend=backend, options=options), []

    def counting(graph, inputs):
        outcome.graphs.append(graph)
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return torch.compiler.disable(lambda *args: (launched.append(1), compiled(*args))[1])

    if backend and _WITH_CUDA_GRAPHS:
        backend = "inductor"
    if backend:
        torch._dynamo.reset()
        counters.clear()
        call = outcome.compiled = compiler(subject, backend=counting, **options)
    with (
        _listening("transpile.runtime", lambda r: outcome.refusals.append(r.getMessage())),
        _cuda_graphs_if_asked(),
    ):
        for args in copy.deepcopy(calls):
            if _WITH_CUDA_GRAPHS:
                torch.compiler.cudagraph_mark_step_begin()
            launched.clear()
            observed, footprint = caller(call, subject, args, places)
            outcome.calls.append(observed)
            outcome.footprints.append(footprint)
            outcome.most_graphs_in_a_call = max(outcome.most_graphs_in_a_call, len(launched))
            outcome.graphs_in_last_call = len(launched)
    outcome.breaks = counters["graph_break"].total() + counters["unimplemented"].total()
    return outcome


def _assert_same(expected, actual, where, **tolerance):
    is_alike = type(actual) is type(expected) or hasattr(expected, "_fields")
    assert is_alike, f"{where}: {actual!r} is not {expected!r}"
    if torch.is_tensor(expected):
        message = lambda text: f"{where}: {text}"  # noqa: E731
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=message, **tolerance)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {actual.keys() ^ expected.keys()}"
        for key, value in expected.items():
            _assert_same(value, actual[key], f"{where}, {key}", **tolerance)
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            _assert_same(*pair, f"{where} {index}", **tolerance)
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def _footprints_of_torch_alone(original, compiled):
    """In a fork, so that the test still finds Dynamo and the repairs in memory as they were."""

    def footprints():
        with contextlib.suppress(TypeError):  # It is a result of torch.compile.
            transpile.undo(compiled.compiled)
        options = {k: v for k, v in compiled.options.items() if k not in ("enable", "fullgraph")}
        return original.again(compiled.backend, **options).footprints

    def work():
        # The threads of OpenMP and of Inductor's compilers do not survive a fork.
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = torch._inductor.config.cpp.threads = 1
        theirs.send(footprints())

    if torch.backends.cuda.is_built():  # A fork has neither CUDA nor autograd's threads for it.
        with contextlib.suppress(RuntimeError):
            return footprints()
        return original.footprints
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=work)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork")
        process.start()
    theirs.close()
    try:
        assert ours.poll(120), "torch.compile of the original hangs"
        return ours.recv()
    except EOFError:  # Its backward raised, which excuses nothing.
        return original.footprints
    finally:
        process.kill()
        process.join()


def _assert_same_footprints(expected, actual, excuses):
    if actual.footprints == expected.footprints:
        return
    alone = _footprints_of_torch_alone(expected, actual) if excuses else expected.footprints
    runs = zip(expected.footprints, actual.footprints, alone, strict=True)
    for index, (eager, ours, torchs) in enumerate(runs):
        wrong = (eager ^ ours) - (eager ^ torchs)
        lost, added = sorted(wrong & eager), sorted(wrong & ours)
        assert not wrong, f"compiled call {index}: only eager {lost}, only compiled {added}"


def _with_zeros(eager, ours):
    """Eager mode's call, with zeros where it has no gradient and ours has one."""
    pairs = zip(eager["gradients"], ours["gradients"], strict=True)
    filled = [torch.zeros_like(b) if a is None and b is not None else a for a, b in pairs]
    return eager | {"gradients": filled}


def _without_zero_gradients(expected, actual):
    """The run, as if it had no gradient where eager mode has none. `_with_zeros` checks those."""
    pairs = zip(expected.footprints, actual.footprints, strict=True)
    kept = [{f for f in ours if f in eager or "gets a gradient" not in f} for eager, ours in pairs]
    return replace(actual, footprints=kept)


def assert_same_calls(
    expected,
    actual,
    when_compiled=dict,
    excuses=True,
    zeros_for_none=False,
    zeros_from_torch=False,
):
    """Values must be eager mode's. A footprint may differ only where torch.compile's own does.

    `when_compiled` gives what an opt-in rule makes of a call, less the aspects that it gives up.
    A gradient of `None` must be `None`. It may be zeros with `zeros_for_none`, for the rule whose
    cost that is, or with `zeros_from_torch` where torch.compile of the original has a gradient too.
    """
    if zeros_for_none:
        actual = _without_zero_gradients(expected, actual)
    _assert_same_footprints(expected, actual, excuses)
    for index, (eager, ours) in enumerate(zip(expected.calls, actual.calls, strict=True)):
        if zeros_for_none or zeros_from_torch:
            eager = _with_zeros(eager, ours)
        wanted = when_compiled(dict(eager))
        given_up = eager.keys() - wanted.keys()
        found = {key: value for key, value in ours.items() if key not in given_up}
        _assert_same(wanted, found, f"compiled call {index}")


def compare(
    original,
    new,
    calls,
    backend="aot_eager",
    places=True,
    when_compiled=dict,
    zeros_for_none=False,
    zeros_from_torch=False,
    **options,
):
    """Asserts that `new` behaves as `original`, and returns its compiled run."""
    if _DEVICE:
        _skip_if_a_kernel_asserts(original, calls)
    calls = until_replayed(calls)
    expected, eager = run(original, calls, places=places), run(new, calls, places=places)
    _assert_same(expected.calls, eager.calls, "eager call", rtol=0, atol=0)
    assert eager.footprints == expected.footprints
    compiled = run(new, calls, backend, places, **options)
    # A program that calls the runtime by hand would excuse its own faults.
    excuses = new is not original
    assert_same_calls(expected, compiled, when_compiled, excuses, zeros_for_none, zeros_from_torch)
    return compiled


def assert_one_graph(program, calls, **options):
    compiled = compare(program, rewritten(program), calls, **options)
    found = compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call
    assert found == ([], 0, 1), (*found, *counters["graph_break"], *counters["unimplemented"])
    assert run(program, calls, "eager").breaks, "the original has no break to repair"
    return compiled


def as_if_from_layers():
    """Inside, no input is read ahead of a graph, so that a refused site keeps its break."""
    from transpile.runtime._prologue import slicing
    from transpile.runtime._refusal import Refusal

    refusal = Refusal("it depends on a layer")
    return mock.patch.object(slicing.Slicer, "_input", side_effect=refusal)


def assert_kept(program, calls, reason, new=None, **options):
    """The runtime refuses a site for `reason`, and the program behaves as before.

    It must also do so where that site is decided ahead instead.
    """
    new = new or rewritten(program)
    with as_if_from_layers():
        compiled = compare(program, new, calls, **options)
    compare(program, new, calls, **options)
    assert any(reason in refusal for refusal in compiled.refusals), compiled.refusals
    return compiled
