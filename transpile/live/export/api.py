"""`transpile.export`: `torch.export.export`, with the model repaired in memory meanwhile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from transpile.graph.pipeline import Pipeline
from transpile.runtime._private import frames

try:
    from transpile.live._dynamo import conversion, export_patches
    from transpile.live.export import (
        blocks,
        constants,
        dropped_state,
        errors,
        example_inputs,
        literals,
    )
    from transpile.live.patches import Patches
    from transpile.live.repairer import retry_export
    from transpile.live.search import Record
    from transpile.runtime._effects import exporting
except (ImportError, AttributeError, RuntimeError) as error:
    _UNSUPPORTED: Exception | None = error
else:
    _UNSUPPORTED = None

_Export = Callable[..., ExportedProgram]


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    pipeline: Pipeline | None = None,
    **options: Any,
) -> ExportedProgram:
    """Exports `model` with both arms of its branches. `options` are those of `torch.export.export`.

    The program needs only torch. Raises RuntimeError, naming the line, if a branch cannot be
    exported or if the program would drop a change to the model's state. With a `pipeline`, the
    program is optimised by it.
    """
    if pipeline is None:
        return _export(model, args, kwargs, options, keeps_gradients=True)
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"`pipeline` must be a transpile.graph.Pipeline, not {pipeline!r}")
    return pipeline.run(_export(model, args, kwargs, options, not pipeline.freeze))


def _export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    options: dict[str, Any],
    keeps_gradients: bool,
) -> ExportedProgram:
    if _UNSUPPORTED:
        frames.warn_unsupported(_UNSUPPORTED)
        return torch.export.export(model, args, kwargs, **options)
    is_strict, model = options.pop("strict", False), conversion.uncompiled(model)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        # torch says what is wrong
        return torch.export.export(model, args, kwargs, strict=is_strict, **options)
    _check_initialized(model)
    args, kwargs, options = example_inputs.dealiased(model, args, kwargs, options)
    plain: _Export = functools.partial(torch.export.export, model, args, kwargs, **options)
    supervisor = exporting.Supervisor(keeps_gradients)
    with export_patches.without_graph_dumps(), exporting.supervised(supervisor):
        try:
            return _strict(model, plain) if is_strict else _non_strict(model, plain)
        except Exception as error:
            if explained := errors.for_sizes(error, supervisor.narrowing):
                raise explained from error
            raise


def _check_initialized(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise RuntimeError(f"`{name}` is not initialised. Call the model once before exporting")


def _non_strict(model: torch.nn.Module, plain: _Export) -> ExportedProgram:
    """Each site is traced alone. Dynamo can do more where it sees the code around the site too."""
    try:
        return _repaired(model, plain, is_strict=False)
    except Exception as error:
        if errors.needs_values(error):
            with contextlib.suppress(Exception):
                return _strict(model, plain)
        raise


def _strict(model: torch.nn.Module, plain: _Export) -> ExportedProgram:
    try:
        with export_patches.asserts_as_branches(True):
            return _repaired(model, plain, is_strict=True)
    except errors.SiteError as error:
        if not error.is_caught:  # torch takes an `assert` for a fact, which later code may need
            with contextlib.suppress(Exception), export_patches.asserts_as_branches(False):
                return _repaired(model, plain, is_strict=True)
        raise


def _repaired(model: torch.nn.Module, plain: _Export, is_strict: bool) -> ExportedProgram:
    state = dropped_state.snapshot_of(model)

    def once() -> ExportedProgram:
        with (
            export_patches.minding_nan(),
            export_patches.minding_text(),
            export_patches.without_stray_hooks(),
        ):
            program = plain(strict=is_strict)
        constants.check(program)
        return program

    def checked() -> ExportedProgram:
        try:
            if not is_strict:
                return dropped_state.NonStrictWatch(model, state).run(once)
            with dropped_state.refusing_in_strict(model):
                return once()
        finally:
            state.restore()

    record = Record(Patches())
    try:
        program = retry_export(record, checked)
    except dropped_state.DroppedState as error:
        raise errors.for_state(error.found) from None
    except Exception as error:
        if explained := errors.for_site(error, record.ledger.verdicts):
            raise explained from error
        raise
    finally:
        record.patches.undo()
    literals.spell_out(program)
    blocks.mend(program)
    return program
