"""Says why a model cannot be exported, in the terms of its source."""

from __future__ import annotations

import linecache
import re
import traceback

from transpile.live._dynamo import export_patches
from transpile.live._dynamo.conversion_watch import BREAKS
from transpile.live.breaks import Place, breaks_from, headline
from transpile.live.export import model_lines, shared_arrays
from transpile.live.export.dropped_state import Dropped
from transpile.live.files import is_internal, package_of
from transpile.live.verdicts import Verdict
from transpile.runtime._private import exports
from transpile.runtime._refusal import ExportRefusal

_KEEP_STATE = (
    "keep the state in a buffer of fixed shape and update it in place, as with `copy_`, or pass it "
    "in and return it. If it is set only on the first call, call the model once before exporting"
)
_BY_HAND = "write it with `torch.where` or `torch.cond`, or decide outside the model"
_IN_TORCH = (
    "check that the model runs on this input in eager mode. If so, write the line with other "
    "operators, or move it out of the model"
)
_IF_INSTALLED = (
    "this line belongs to {package}. If an argument or a setting of yours leads to it, change "
    "that. Otherwise export the submodules before and after it, and run this line between them"
)
_CALLER = re.compile(r" \(called from \S+\)")
_MOST_LISTED = 8

Guard = tuple[Place, str]
"""A claim about dynamic sizes, and the line that needs it."""


class SiteError(RuntimeError):
    """A line needs the value of a tensor in Python, and no repair is exact."""

    is_caught = False
    """Whether it is a check whose exception the model catches."""


class StateError(RuntimeError):
    """The program would drop a change to the model's state."""


def needs_values(error: Exception) -> bool:
    """Whether non-strict export ran Python code on a value that it lacks, and Dynamo may not."""
    return isinstance(error, SiteError) or exports.names_symbol(error)


def cause_of(error: Exception) -> BaseException:
    """What the trace itself has raised."""
    return (error.__cause__ if isinstance(error, SiteError) else None) or error


def may_need_example(error: BaseException) -> bool:
    """Whether the values of the example could take a trace past `error`."""
    return not (isinstance(error, StateError) or _violates_constraints(error))


def with_obstacle(error: Exception, obstacle: str) -> Exception:
    """Says why the line is not specialised on the example."""
    if obstacle and isinstance(error, SiteError):
        add_line(error, f"The example's value is not used, since it depends on {obstacle}.")
    return error


def add_line(error: SiteError, line: str) -> None:
    error.args = (f"{error}\n{line}",)


def for_state(found: list[Dropped]) -> StateError:
    lines = [
        _at(one.place, f"the model changes {one.name}, {one.why}") for one in found[:_MOST_LISTED]
    ]
    if len(found) > _MOST_LISTED:
        lines.append(f"and {len(found) - _MOST_LISTED} more")
    return StateError("\n".join([*lines, f"What to do: {_KEEP_STATE}."]))


def _violates_constraints(error: BaseException) -> bool:
    return "Constraints violated" in str(error)


def for_sizes(error: Exception, narrowing: list[Place], guards: list[Guard]) -> SiteError | None:
    """For torch's error that the model takes fewer sizes than `dynamic_shapes` allows."""
    if not (_violates_constraints(error) and (narrowing or guards)):
        return None
    in_arm = (
        "an arm works only for some of the dynamic sizes, but the exported program needs it for all"
    )
    reasons = {place: f"it takes only dynamic sizes with `{claim}`" for place, claim in guards}
    reasons = dict.fromkeys(narrowing, in_arm) or reasons
    advice = f"narrow `dynamic_shapes`, or write the code so that it takes any size.\n{error}"
    return _site_error(list(reasons.items())[-_MOST_LISTED:], advice.rstrip("."))


def for_line(error: Exception) -> SiteError | None:
    """For any other error of torch's. The model's own exceptions are left as they are."""
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    place = model_lines.of_error(error) or export_patches.line_of(error)
    if place is None or isinstance(error, SiteError | StateError):
        return None
    if exports.names_symbol(error):
        reason = f"Python needs a number that depends on data ({headline(error)})"
        return _site_error(
            [(place, reason)], "compute with the tensor itself, or pass the number in"
        )
    if exports.lacks_memory(error):
        reason = f"code outside torch needs the values of a tensor ({headline(error)})"
        return _site_error([(place, reason)], "compute it with torch, or outside the model")
    if isinstance(error, ValueError) and "read-only" in str(error):
        return _site_error([(place, shared_arrays.REASON)], shared_arrays.ADVICE)
    is_own = model_lines.is_of_model(last)
    return None if is_own else _site_error([(place, headline(error))], _IN_TORCH)


def for_site(error: Exception, verdicts: dict[Place, Verdict]) -> SiteError | None:
    """None for an error that is not about a line of the model, which torch explains best."""
    if isinstance(error, ExportRefusal):
        return _site_error([((error.file, error.line), error.reason)], error.advice or _BY_HAND)
    places = [found.place for found in breaks_from(error)]
    kept = [verdict for verdict in map(verdicts.get, places) if verdict and verdict.reason]
    reasons = [(_place_of(one, error), _CALLER.sub("", one.reason)) for one in kept]
    if isinstance(error, BREAKS) and (alone := _refused_alone(error)) and alone[0] not in places:
        reasons.insert(0, alone)
    return _site_error(reasons, _advice_for(kept[-1]) if kept else _BY_HAND) if reasons else None


def _advice_for(verdict: Verdict) -> str:
    """An exported program cannot keep a break, as a compiled model can."""
    package = package_of(verdict.found.file)
    return _IF_INSTALLED.format(package=package) if package not in ("", "torch") else verdict.advice


def _place_of(verdict: Verdict, error: Exception) -> Place:
    """torch's own code is no place to edit, nor is a graph's."""
    found = verdict.found
    line = model_lines.of_error(error) if found.file.startswith("<eval_with_key") else None
    return line or found.caller or found.place


def _refused_alone(error: Exception) -> tuple[Place, str] | None:
    """Under non-strict export, the site is on the real stack, where Dynamo does not look."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not any(f.f_globals.get("__name__", "").endswith("_non_strict_export") for f, _ in frames):
        return None
    places = ((frame.f_code.co_filename, line) for frame, line in reversed(frames))
    text = str(getattr(error, "msg", error))
    reason = (text.partition("Explanation: ")[2] or text).partition("\n")[0]
    return next(place for place in places if not is_internal(place[0])), reason


def _site_error(reasons: list[tuple[Place, str]], advice: str) -> SiteError:
    if any("an arm stores" in reason for _, reason in reasons):
        advice = _KEEP_STATE
    lines = [_at(place, f"cannot be exported: {reason}") for place, reason in reasons]
    error = SiteError("\n".join([*lines, f"What to do: {advice}."]))
    error.is_caught = any("`try`" in reason for _, reason in reasons)
    return error


def _at(place: Place | None, text: str) -> str:
    if place is None:
        return text
    return f"{place[0]}:{place[1]}: {text}\n    {linecache.getline(*place).strip()}".rstrip()
