"""The search for a repair of one frame's graph breaks.

The steps are: rewrite the function that broke; rewrite where the runtime's refusal points; decide
reads ahead of the graph; rewrite all that was traced; turn on torch's capture flags.
What does not remove the break is undone.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType

from transpile.engine.registry import rule_named
from transpile.live import swaps
from transpile.live._dynamo.conversion_watch import BREAKS, Read, Watch
from transpile.live.breaks import Break, Place, break_at, breaks_from, headline
from transpile.live.files import is_internal, package_of
from transpile.live.library_calls import EagerCalls
from transpile.live.library_watch import Visit
from transpile.live.patches import Patches
from transpile.live.sources import Request
from transpile.live.swaps import Unit
from transpile.live.verdicts import RUNS_EAGERLY, Ledger, Status, Verdict
from transpile.observations import BreakKind
from transpile.runtime._refusal import Refusal


@dataclass
class Record:
    """What the searches for one model have done and learnt."""

    patches: Patches
    ledger: Ledger = field(default_factory=Ledger)
    judged: set[Unit] = field(default_factory=set)
    """Those that Dynamo has traced in their repaired form."""
    useful: set[Unit] = field(default_factory=set)
    eager_calls: EagerCalls = field(default_factory=EagerCalls)
    served: set[Place] = field(default_factory=set)
    """The sites that are in a graph."""
    reads: dict[Place, Read] = field(default_factory=dict)
    decides_ahead: bool = False
    """False until the model has broken, since such a model is to pay nothing."""
    backend_failure: str = ""
    """With the capture flags on. Meeting it again would cost a whole compilation."""


class Search:
    """Methods that return a bool say whether the frame must be traced again."""

    def __init__(
        self,
        record: Record,
        root: CodeType | None,
        *,
        is_whole_model: bool = False,
        may_capture: bool = False,
        is_capturing: bool = False,
    ) -> None:
        self._record, self._patches, self._ledger = record, record.patches, record.ledger
        self.root, self.is_whole_model = root, is_whole_model
        self._may_capture = may_capture and not record.backend_failure
        self.is_capturing = is_capturing and not record.backend_failure
        self.remaining: set[Place] = set()
        """The breaks of the latest attempt, other than at an eager call."""
        self.ends_at_eager_call = False
        self.is_idle = False
        """Whether the frame does too little for a graph."""
        self.needs_repair = False
        """Whether a graph without one is not to be compiled from this frame."""
        self.is_bare = False
        """Whether the boundary of the graph cannot be restored, and no repair is left to undo."""
        self._tried: set[tuple[Place, BreakKind]] = set()
        self._widened_for: set[Place] = set()
        self._widened: list[Unit] = []
        self._pruned: set[CodeType] | None = None
        """What was traced before the idle rewrites were taken out, if that has been done."""
        self._captured: list[Break] = []
        self._before_capture: tuple[dict[Unit, Request], dict[Place, Verdict]] | None = None
        self._capture_failure = record.backend_failure if is_whole_model else ""

    @property
    def decides_ahead(self) -> bool:
        return self._record.decides_ahead

    @property
    def eager_calls(self) -> EagerCalls:
        return self._record.eager_calls

    def note_eager(self, visits: list[Visit], cause: str) -> None:
        """Each call's line replaces the breaks and repairs inside it. `cause` is its break's."""
        for visit in visits:
            places = ((code.co_filename, code.co_firstlineno) for code in visit.codes)
            units = set(filter(None, map(self._patches.unit_at, places))) - self._record.useful
            self._patches.drop(units)
            for place, verdict in list(self._ledger.verdicts.items()):
                if verdict.found.code in visit.codes or any(one.holds(*place) for one in units):
                    del self._ledger.verdicts[place]
            why = cause if visit.error else "It keeps state, and the graph ends after it anyway"
            reason = f"this call into {package_of(visit.key.callee[0])} {RUNS_EAGERLY}. {why}"
            name = getattr(visit.caller, "co_qualname", visit.caller.co_name)
            kind, tensors = BreakKind.OTHER, frozenset[str]()
            found = Break(*visit.key.site, name, kind, why, why, tensors, visit.caller)
            self._ledger.enter(found, "kept", reason)

    def on_substitution(self, file: str) -> None:
        if obstacle := self._patches.exclusion_of(file, is_read=False):
            raise Refusal(obstacle)

    def on_read(self, watch: Watch, found: Break) -> bool:
        """A select or a lift needs no further graph, so it is tried before deciding ahead.

        A further number or size costs a prologue little, and a rewrite would cost a whole trace.
        """
        is_cheap = found.kind is not BreakKind.BRANCH and "ahead" in watch.served.values()
        is_left = not self.is_whole_model and found.place in self._ledger.places("kept")
        is_known = found.place in self._record.reads or (found.place, found.kind) in self._tried
        self._tried.update(() if is_cheap else [(found.place, found.kind)])
        is_changed = not (is_cheap or is_left or is_known) and self._patches.repair(
            found, but_last_resort=True
        )
        if obstacle := self._patches.exclusion_of(found.file, is_read=True):
            raise Refusal(obstacle)
        if is_changed or found.place not in self._ledger.verdicts:
            self._enter(found, "repaired")
        return is_changed and found.code is not self.root

    def on_break(self, watch: Watch, error: BaseException) -> bool:
        chain = breaks_from(error)
        places = {found.place for found in chain}
        if not (chain or self.decides_ahead) and "RNN, GRU, or LSTM" in str(error):
            self._record.decides_ahead = True  # The model is such a layer, so no line is to blame.
            return True
        if chain and (self.is_whole_model or not places <= self._ledger.places("kept")):
            if self.try_something(watch, chain):
                return True
            if not self.is_capturing and not any(swaps.is_outdated(found.code) for found in chain):
                is_changed = self.give_up(watch, chain)
                if is_changed and not self.is_whole_model:
                    return True
        if self.is_capturing:
            self.stop_capturing(chain[-1].cause if chain else "it still breaks")
            return True
        self.remaining |= places
        return False

    def on_error(self, watch: Watch, error: Exception) -> bool:
        chain = breaks_from(error) if self.is_capturing or isinstance(error, BREAKS) else []
        if self.try_something(watch, chain):
            return True
        if self.is_capturing:
            self.stop_capturing(headline(error))
            return True
        if chain:
            self.give_up(watch, chain)
            verdict = self._ledger.verdicts[chain[-1].place]
            if hasattr(error, "add_note"):
                error.add_note(f"transpile: {verdict}\nWhat to do: {verdict.advice}.")
        return False

    def try_something(self, watch: Watch, chain: list[Break]) -> bool:
        starts_deciding = bool(chain and self.root and not self._record.decides_ahead)
        self._record.decides_ahead |= starts_deciding
        refusals = [watch.refused[found.place] for found in chain if found.place in watch.refused]
        uses = filter(None, (break_at(refused.stack, refused.reason) for refused in refusals))
        for found in (*reversed(chain), *uses):
            if (found.place, found.kind) not in self._tried:
                self._tried.add((found.place, found.kind))
                is_changed = self._patches.repair(found)
                if is_changed or found.place not in self._ledger.verdicts and found in chain:
                    self._enter(found, "repaired")
                if is_changed and found.code is not self.root:
                    return True
        if not chain or any(swaps.is_outdated(found.code) for found in chain):
            return False  # the next call will show
        if starts_deciding and chain[-1].kind not in (BreakKind.MESSAGE, BreakKind.STORE):
            return True
        if self._widen(watch, chain[-1].place) or self._start_capturing(chain):
            return True
        return self.is_capturing and self._unrepair(watch, chain)

    def give_up(self, watch: Watch, chain: list[Break]) -> bool:
        """Records these breaks as kept, and undoes what was tried for them."""
        for found in chain:
            # The first reason is the true one.
            if found.place in watch.refused or found.place not in self._ledger.places("kept"):
                read = self._ledger.named(watch.reads.get(found.place, Read()), self.root)
                self._enter(found, "kept", self._reason(watch, found), read.obstacle)
        is_changed = self.drop_idle(watch)
        places = {
            found.place
            for found in chain
            if found.place not in self._record.served and not _depends_on_callers(watch, found)
        }
        is_own = all(found.code is self.root for found in chain)
        return (self._patches.leave(places) and not is_own) or is_changed

    def stop_capturing(self, why: str) -> None:
        self.is_capturing, self._capture_failure = False, why
        if self._before_capture:
            requests, self._ledger.verdicts = self._before_capture
            self._patches.restore(requests)

    def forbid_capture(self, why: str) -> None:
        """For all later searches."""
        self._record.backend_failure = why

    def drop_idle(self, watch: Watch) -> bool:
        """Undoes the rewrites that were made on a guess, and that this trace did not use."""
        return self._patches.drop(
            unit
            for unit in self._widened
            if unit not in self._record.useful
            and not self._patches.observed_in(unit)
            and not any(unit.holds(*place) for place in watch.served)
        )

    def prune(self, watch: Watch) -> bool:
        """Undoes what the finished graph does not need. Later, that would cost a compilation."""
        if self._pruned is not None:
            return False
        self._pruned = set(watch.traced)
        is_changed = self.drop_idle(watch)
        if self.is_capturing:
            captured = set(watch.refused) - set(watch.served) - self._record.served
            for place in captured:
                self._ledger.change(place, "captured")
            is_changed |= self._patches.leave(captured)
        return is_changed

    def has_joined(self, watch: Watch) -> bool:
        """Whether the graph may hold more than `torch.compile` alone would have put into it."""
        has_broken = self.is_whole_model and bool(self._ledger.verdicts)
        return bool(watch.served or self.is_capturing or has_broken or swaps.units_of(watch.traced))

    def has_met_break(self, watch: Watch) -> bool:
        """Whether the original breaks even with the flags, which do what a served read does."""
        return bool(self._ledger.verdicts or set(watch.served.values()) - {"apply"})

    def blame_sites(self, watch: Watch, reason: str) -> bool:
        """Undoes the functions whose sites are in a graph that failed to compile."""
        self.is_whole_model = self._may_capture = False
        return self._undo(watch.served, reason)

    def unjoin(self, watch: Watch, reason: str, is_backends_fault: bool) -> bool:
        """Undoes what joins a graph without a site: the flags, or else plain rewrites."""
        if self.is_capturing:
            self._record.backend_failure = reason if is_backends_fault else ""
            self.stop_capturing(reason)
            return True
        inlined = [code for code in watch.traced if code is not self.root]
        units = [unit for unit in swaps.units_of(inlined) if not unit.is_in_graph]
        return self._undo([(unit.source.file, unit.span[1]) for unit in units], reason)

    def _undo(self, places: Iterable[Place], reason: str) -> bool:
        units = {unit for place in places if (unit := self._patches.unit_at(place))}
        for unit in units:
            for found in self._patches.observed_in(unit):
                self._ledger.change((unit.source.file, found.line), "kept", reason)
        return self._patches.drop(units)

    def note_result(self, watch: Watch, has_code: bool) -> None:
        traced = [code for code in watch.traced if not swaps.is_outdated(code)]
        found_units = (self._patches.unit_at((c.co_filename, c.co_firstlineno)) for c in traced)
        units, record = set(filter(None, found_units)), self._record
        record.judged.update(units)
        if not has_code:
            return
        record.served.update(watch.served)
        record.reads.update(watch.reads)
        self._ledger.note_graph(self.root, watch.served, watch.reads)
        # With no break left, a repair that calls no runtime has helped too.
        repaired = set() if self.remaining else self._ledger.places("repaired") - set(watch.refused)
        places = {*watch.served, *repaired}
        record.useful.update(unit for unit in units if any(unit.holds(*p) for p in places))
        for unit in swaps.units_holding(watch.served):
            unit.is_in_graph = True
        for found in self._captured if self.is_capturing else ():
            if found.place not in watch.served:
                self._enter(found, "captured")

    def _widen(self, watch: Watch, place: Place) -> bool:
        """The cure may lie elsewhere: in a caller, or where a constant became a tensor."""
        if place not in self._widened_for:
            self._widened_for.add(place)
            new = self._patches.widen(watch.traced - {self.root})
            self._widened += new
        else:  # A rewrite that calls no runtime looked idle, but was needed.
            new = self._patches.widen(self._pruned or ())
            self._record.useful.update(new)
            self._pruned = None if self._pruned is None else set()
        return bool(new)

    def _start_capturing(self, chain: list[Break]) -> bool:
        if not (self._may_capture and any(map(self._is_capturable, chain))):
            return False
        self._may_capture, self.is_capturing, self._captured = False, True, chain
        self._before_capture = self._patches.snapshot(), dict(self._ledger.verdicts)
        return True

    def _unrepair(self, watch: Watch, chain: list[Break]) -> bool:
        """The flags take a test for an empty selection, and the selection, as they were written."""
        unit = self._patches.unit_at(chain[-1].place)
        lifts = (p for p, entry in watch.served.items() if entry == "apply")
        refused = (found.place for found in chain if found.is_refusal)
        return self._patches.leave(refused) or self._patches.leave(
            place for place in lifts if unit and unit.holds(*place)
        )

    def _is_capturable(self, found: Break) -> bool:
        """A branch is, if it may be a test for an empty selection."""
        if found.kind is BreakKind.BRANCH:
            rules = (rule_named(one.rule) for one in self._patches.findings.get(found.place, ()))
            near = {kind for (file, _), kind in self._tried if file == found.file}
            return BreakKind.SIZE in near.union(rule.breaks for rule in rules)
        return found.kind in (BreakKind.SCALAR, BreakKind.SIZE)

    def _enter(self, found: Break, status: Status, reason: str = "", obstacle: str = "") -> None:
        findings = self._patches.findings.get(found.place, ())
        self._ledger.enter(found, status, reason, findings, obstacle)

    def _reason(self, watch: Watch, found: Break) -> str:
        refused = watch.refused.get(found.place)
        declined = (f.message for f in self._patches.findings.get(found.place, ()) if not f.fixed)
        reason = (
            (refused and self._ledger.names.within(refused.reason, self.root))
            or self._patches.obstacles.get(found.place)
            or next(declined, f"no rule repairs this. {found.cause}")
        )
        if self._capture_failure:
            return f"{reason} (torch's capture flags do not help: {self._capture_failure})"
        return reason


def _depends_on_callers(watch: Watch, found: Break) -> bool:
    """A guard or a scalar read that is refused in a large graph may still serve in a small one."""
    refused = watch.refused.get(found.place)
    if not refused or refused.entry == "where":
        return False
    return sum(not is_internal(frame.code.co_filename) for frame in refused.stack) > 1
