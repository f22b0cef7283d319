"""Traces a model again and again, repairing it or specialising it in between."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch.export import ExportedProgram

from transpile.live import opt_ins, swaps
from transpile.live._dynamo import export_patches, export_symbols
from transpile.live.breaks import Place, breaks_from
from transpile.live.export import (
    blocks,
    constants,
    dropped_state,
    errors,
    literals,
    model_lines,
    squeezes,
    substitutes,
)
from transpile.live.export.python_numbers import PythonNumbers
from transpile.live.export.repairs import EVERY_EXPERT, Repairs
from transpile.live.export.specialization import Specializer
from transpile.live.export.symbolic_len import SymbolicLen
from transpile.live.patches import Patches
from transpile.live.repairer import retry_export
from transpile.live.search import Record
from transpile.live.state.snapshot import Snapshot
from transpile.runtime._private import exports, nodes, recorded_nodes, recording
from transpile.runtime._refusal import ExportRefusal

Export = Callable[..., ExportedProgram]


def strict(model: torch.nn.Module, plain: Export) -> ExportedProgram:
    try:
        with export_patches.asserts_as_branches(True):
            return _strict(model, plain)
    except errors.SiteError as error:
        if not error.is_caught:  # torch takes an `assert` for a fact, which later code may need
            with contextlib.suppress(Exception), export_patches.asserts_as_branches(False):
                return _strict(model, plain)
        raise


def _strict(model: torch.nn.Module, plain: Export) -> ExportedProgram:
    def trace(_: Snapshot) -> ExportedProgram:
        with dropped_state.refusing_in_strict(model):
            return _once(plain, is_strict=True)

    record = Record(Patches())
    try:
        return _repaired(model, record, trace)
    finally:
        record.patches.undo()


class NonStrict:
    """Python runs the model, and Dynamo traces each repaired site alone."""

    def __init__(self, model: torch.nn.Module, plain: Export, specializer: Specializer | None):
        self._model, self._plain, self._specializer = model, plain, specializer
        self._patches, self._len = Repairs(), SymbolicLen()
        self._record = Record(self._patches)
        self.notes: list[str] = []
        """What the program does not do as the model would."""

    def run(self) -> ExportedProgram:
        """A program for all inputs if there is one, and else one that is specialised."""
        try:
            return self._attempt()
        except Exception as error:
            # Dynamo can do more where it sees the code around a site too.
            if errors.needs_values(error):
                kept = self._patches.snapshot()
                self._patches.undo()
                with contextlib.suppress(Exception):
                    return strict(self._model, self._plain)
                self._patches.restore(kept)
            if self._specializer is None:
                raise
            first = error
        return self._specialized(self._specializer, first)

    def close(self) -> None:
        self._patches.undo()

    def _specialized(self, specializer: Specializer, error: Exception) -> ExportedProgram:
        explained: dict[Place, Exception] = {}  # a line's first error says why it has no repair
        while True:
            cause = errors.cause_of(error)
            places = _places_of(cause)
            shown = next((explained[place] for place in places if place in explained), error)
            if isinstance(shown, errors.SiteError):
                explained = dict.fromkeys(places, shown) | explained
            if not self._learn(specializer, cause, places):
                raise errors.with_obstacle(shown, specializer.obstacle_to(cause))
            try:
                program = self._attempt()
                while specializer.note_writes():
                    program = self._attempt()
            except Exception as raised:
                error = raised
            else:
                specializer.label(program)
                self.notes += specializer.report()
                return program

    def _learn(self, specializer: Specializer, error: BaseException, places: set[Place]) -> bool:
        if not errors.may_need_example(error):
            return False
        if self._len.learn(error):
            return True
        if self._patches.decline(places):
            specializer.tested |= places
            return True
        is_new = specializer.learn(error)
        self._patches.decline({swaps.site_of(*place) for place in specializer.fixed})
        return is_new

    def _attempt(self) -> ExportedProgram:
        while True:
            try:
                return _repaired(self._model, self._record, self._trace)
            except errors.SiteError as error:
                if not self._patches.run_every_expert(model_lines.all_of(errors.cause_of(error))):
                    raise

    def _trace(self, state: Snapshot) -> ExportedProgram:
        """A dynamic size is an `int`, unless the model has a more general path for a symbol."""
        numbers, exact = PythonNumbers("symbols", sizes_are_ints=True), None
        try:
            exact = self._minding_text(state, numbers)
        except Exception as error:
            if not numbers.class_of_size or isinstance(error, exports.NEEDS_DATA):
                raise
        if exact and not numbers.class_of_size:
            return exact
        try:
            general = self._minding_text(state, PythonNumbers("symbols", sizes_are_ints=False))
        except Exception:
            if not exact:
                raise
        else:
            if not exact or _sizes_of(exact) != _sizes_of(general):
                place = ":".join(map(str, numbers.class_of_size or ()))
                self.notes.append(f"{place}: all calls take the path for a size that is no `int`")
                return general
            if _behaviour_of(exact) == _behaviour_of(general):
                return general
        return self._minding_text(state, numbers)  # The report is of the last trace.

    def _minding_text(self, state: Snapshot, numbers: PythonNumbers) -> ExportedProgram:
        """Text that is made from a dynamic size fixes that size only if it changes the graph."""
        try:
            program = self._watched(state, numbers)
        except (AttributeError, KeyError):
            if not numbers.has_text_of_size:
                raise
        else:
            if not numbers.has_text_of_size:
                return program
            if _behaviour_of(program) == _behaviour_of(
                self._watched(state, numbers.again("examples"))
            ):
                return program
        return self._watched(state, numbers.again("constants"))

    def _watched(self, state: Snapshot, numbers: PythonNumbers) -> ExportedProgram:
        state.restore()
        watch = dropped_state.NonStrictWatch(self._model, state)
        with self._len.applied():
            program = watch.run(functools.partial(self._record_graph, numbers))
        self.notes = watch.notes
        return program

    def _record_graph(self, numbers: PythonNumbers) -> ExportedProgram:
        with contextlib.ExitStack() as stack:
            stack.callback(opt_ins.switching_to(EVERY_EXPERT)())
            stack.enter_context(substitutes.applied())
            stack.enter_context(numbers.applied())
            if self._patches.expert_loops:
                stack.enter_context(export_patches.as_if_compiled(self._patches.is_in_expert_loop))
                stack.enter_context(export_patches.watching_writes(self._check_write))
            if self._specializer:
                stack.enter_context(self._specializer.tracing())
            return _once(self._plain, is_strict=False)

    def _check_write(self, tensor: torch.Tensor) -> None:
        """The rule has checked the loop's own statements, but cannot see into an expert."""
        callers = model_lines.all_running()[1:]
        if any(self._patches.is_in_expert_loop(*place) for place in callers):
            inputs = recording.last_node().graph.find_nodes(op="placeholder")
            if nodes.storage(tensor) in recorded_nodes.memory_of(*inputs):
                raise model_lines.refusal(
                    "an expert writes to a buffer, which it would also do when it has no rows",
                    "export in eval mode, or update the buffer outside the loop over the experts",
                )


def _sizes_of(program: ExportedProgram) -> list[str]:
    """Those of the inputs, with their ranges."""
    inputs = list(map(recorded_nodes.held_by, program.graph.find_nodes(op="placeholder")))
    sizes = (number.node.expr for number in export_symbols.numbers_in(inputs))
    return [f"{size} in {program.range_constraints.get(size)}" for size in sizes]


def _behaviour_of(program: ExportedProgram) -> object:
    """Without the texts in its operators, which are messages and labels."""
    calls = [
        (
            node.target,
            [str(one) for one in nodes.leaves(node.args) if not isinstance(one, str)],
            str(node.kwargs),
        )
        for node in nodes.of_all_graphs(program.graph_module)
    ]
    return calls, program.call_spec.out_spec, list(map(repr, program.constants.values()))


def _places_of(error: BaseException) -> set[Place]:
    places = {found.place for found in breaks_from(error)}
    if isinstance(error, ExportRefusal):
        places.add(swaps.site_of(error.file, error.line))
    elif line := model_lines.of_error(error):
        places.add(swaps.site_of(*line))
    return places


def _once(plain: Export, is_strict: bool) -> ExportedProgram:
    with (
        export_patches.minding_nan(),
        export_patches.without_stray_hooks(),
    ):
        program = plain(strict=is_strict)
    constants.check(program)
    squeezes.check(program)
    return program


def _repaired(model: torch.nn.Module, record: Record, trace: Export) -> ExportedProgram:
    state = dropped_state.snapshot_of(model)

    def restoring() -> ExportedProgram:
        try:
            return trace(state)
        finally:
            state.restore()

    try:
        program = retry_export(record, restoring)
    except dropped_state.DroppedState as error:
        raise errors.for_state(error.found) from None
    except Exception as error:
        if explained := errors.for_site(error, record.ledger.verdicts):
            raise explained from error
        raise
    literals.spell_out(program)
    blocks.mend(program)
    export_symbols.unbind_known_sizes(program.graph_module)
    return program
