"""`transpile.export`: `torch.export.export`, with the model repaired in memory meanwhile."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from transpile.graph.pipeline import Pipeline
from transpile.runtime._private import frames

try:
    from transpile.live._dynamo import conversion, export_patches
    from transpile.live.export import (
        attempts,
        errors,
        example_inputs,
        lasting_assertions,
        model_lines,
        portable_operators,
    )
    from transpile.live.export.example_values import Example
    from transpile.live.export.specialization import Specializer
    from transpile.runtime._effects import exporting
except (ImportError, AttributeError, RuntimeError) as error:
    _UNSUPPORTED: Exception | None = error
else:
    _UNSUPPORTED = None


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    pipeline: Pipeline | None = None,
    specialize: bool | None = None,
    **options: Any,
) -> ExportedProgram:
    """Exports `model` with both arms of its branches. `options` are those of `torch.export.export`.

    The program needs only torch. What Python must read from a mask, a length or an id is fixed at
    the example's value, with an assertion in the program and a warning. `specialize=True` allows
    that for any value, and False for none. Raises RuntimeError, naming the line, if code cannot be
    exported or if the program would drop a change to the model's state. With a `pipeline`, the
    program is optimised by it.
    """
    if pipeline is not None and not isinstance(pipeline, Pipeline):
        raise TypeError(f"`pipeline` must be a transpile.graph.Pipeline, not {pipeline!r}")
    if specialize is not None and not isinstance(specialize, bool):
        raise TypeError(f"`specialize` must be True, False or None, not {specialize!r}")
    if _UNSUPPORTED:
        frames.warn_unsupported(_UNSUPPORTED)
    else:
        model = conversion.uncompiled(model)
    is_ours = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    if _UNSUPPORTED or not is_ours:  # torch says what is wrong with such a model
        program = torch.export.export(model, args, kwargs, **options)
        return pipeline.run(program) if pipeline else program
    keeps_gradients = not (pipeline and pipeline.freeze)
    program, notes = _export(model, args, kwargs, options, keeps_gradients, specialize)
    program = pipeline.run(program) if pipeline else program
    portable_operators.replace_missing(program)
    if not options.get("preserve_module_call_signature"):  # or a value would leave such a module
        lasting_assertions.tie_to_results(program)
    if notes:
        program.graph_module.meta.setdefault("custom", {})["specialized"] = notes
        heading = "the exported program is specialised, and asserts these values of its example"
        warnings.warn("\n  ".join([f"transpile: {heading}:", *notes]), stacklevel=2)
    return program


def _export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    options: dict[str, Any],
    keeps_gradients: bool,
    specialize: bool | None,
) -> tuple[ExportedProgram, list[str]]:
    is_strict = options.pop("strict", False)
    if is_strict and specialize:
        raise ValueError("`specialize=True` needs `strict=False`")
    _check_initialized(model)
    args, kwargs, options = example_inputs.dealiased(model, args, kwargs, options)
    plain = functools.partial(torch.export.export, model, args, kwargs, **options)
    supervisor, guards = exporting.Supervisor(keeps_gradients), list[errors.Guard]()

    def note_guard(claim: object) -> None:
        if place := model_lines.running() or export_patches.traced_line():
            guards.append((place, str(claim)))

    def traced(strict: bool) -> ExportedProgram:
        guards.clear()
        with export_patches.noting_guards(note_guard):
            return plain(strict=strict)

    with export_patches.without_graph_dumps(), exporting.supervised(supervisor):
        try:
            if is_strict:
                return attempts.strict(model, traced), []
            specializer = None
            # torch interprets a `GraphModule`, so no hook sees its arguments.
            if specialize is not False and not isinstance(model, torch.fx.GraphModule):
                specializer = Specializer(model, Example(model, args, kwargs), bool(specialize))
            with contextlib.closing(attempts.NonStrict(model, traced, specializer)) as search:
                return search.run(), search.notes
        except Exception as error:
            explained = errors.for_sizes(error, supervisor.narrowing, guards)
            explained = explained or errors.for_line(error)
            if is_strict and isinstance(error, errors.SiteError):
                errors.add_line(error, "`strict=False` may export it, with the example's values.")
            if explained:
                raise explained from error
            raise


def _check_initialized(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise RuntimeError(f"`{name}` is not initialised. Call the model once before exporting")
