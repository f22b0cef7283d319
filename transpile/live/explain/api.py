"""`transpile.explain`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from transpile.hook.loader import checked_opt_ins
from transpile.live._dynamo import measuring
from transpile.live.entry_frames import function_of
from transpile.live.explain.call_sequence import CallSequence
from transpile.live.explain.calls import Call
from transpile.live.explain.compiler import Options
from transpile.live.explain.measurement import explain_calls, name_of
from transpile.live.explain.places import Project
from transpile.live.explain.report import Report
from transpile.progress import Progress

_Inputs = tuple[Sequence[Any], Mapping[str, Any]]


class _Explain:
    """`explain(model, *args, **kwargs)` reports the graph breaks and recompilations of a call.

    It runs the call in eager mode, under `torch.compile` and under `transpile.compile`, compares
    the three, and then leaves everything as it was. Print the result, or save it as JSON or HTML.

    All keywords go to the model. For options, use `explain.with_options(...)(model, *args)`.
    """

    def __init__(self, options: Options, more_inputs: Sequence[_Inputs]) -> None:
        self._options, self._more_inputs = options, more_inputs

    def __call__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        if not callable(model):
            raise TypeError(f"a module or a function is needed, not {type(model).__name__}")
        model = measuring.uncompiled(model)
        calls = [Call(model, args, kwargs)]
        calls += [Call(model, *inputs, earlier=calls[0]) for inputs in self._more_inputs]
        project = Project(_file_of(model))
        with Progress(sys.stderr, only_on_terminal=True) as progress:
            step = progress.of(name_of(model))
            sequence = CallSequence(calls, is_recorded=False)
            explanation = explain_calls(model, calls, sequence, self._options, project, step)
        return Report([explanation], project.root)

    def with_options(
        self,
        *,
        latency: bool = False,
        more_inputs: Iterable[Any] = (),
        enable: Collection[str] = (),
        **compile_options: Any,
    ) -> Callable[..., Report]:
        """`explain`, with options.

        `latency` times the model before and after. `more_inputs` holds further calls, each a tuple
        of arguments, a dict of keywords, or a pair of the two. The rest is as for
        `transpile.compile`, but the backend is "aot_eager" unless something calls for Inductor.
        """
        known = inspect.signature(torch.compile).parameters.keys() - {"model", "disable"}
        if unknown := sorted(compile_options.keys() - known):
            raise TypeError(f"unknown option {unknown[0]!r}")
        if isinstance(more_inputs, torch.Tensor | Mapping):
            raise TypeError("more_inputs must be a list, with one entry for each call")
        options = Options(latency, checked_opt_ins(enable), compile_options)
        return _Explain(options, [_inputs(entry) for entry in more_inputs])

    def __repr__(self) -> str:
        return "<function transpile.explain>"


def _inputs(entry: Any) -> _Inputs:
    if isinstance(entry, Mapping):
        return (), entry
    if not isinstance(entry, tuple):
        return (entry,), {}
    if len(entry) == 2 and isinstance(entry[0], tuple) and isinstance(entry[1], Mapping):
        return entry[0], entry[1]
    return entry, {}


def _file_of(model: Any) -> str | None:
    return getattr(
        getattr(inspect.unwrap(function_of(model) or model), "__code__", None), "co_filename", None
    )


explain = _Explain(Options(), ())
