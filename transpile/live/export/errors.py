"""Says why a model cannot be exported, in the terms of its source."""

from __future__ import annotations

import linecache
import re
import traceback

from transpile.live._dynamo.conversion_watch import BREAKS
from transpile.live.breaks import Place, breaks_from
from transpile.live.export.dropped_state import Dropped
from transpile.live.files import is_internal
from transpile.live.verdicts import Verdict
from transpile.runtime._refusal import ExportRefusal

_KEEP_STATE = (
    "keep the state in a buffer of fixed shape and update it in place, as with `copy_`, or pass it "
    "in and return it. If it is set only on the first call, call the model once before exporting"
)
_BY_HAND = "write it with `torch.where` or `torch.cond`, or decide outside the model"
_MOST_LISTED = 8


class SiteError(RuntimeError):
    """A line needs the value of a tensor in Python, and no repair is exact."""

    is_caught = False
    """Whether it is a check whose exception the model catches."""


def needs_values(error: Exception) -> bool:
    """Whether non-strict export failed because it ran Python code on a value that it lacks."""
    names_symbol = isinstance(error, TypeError) and re.search(r"Sym(Bool|Float|Int)", str(error))
    return isinstance(error, SiteError) or bool(names_symbol)


def for_state(found: list[Dropped]) -> RuntimeError:
    lines = [
        _at(one.place, f"the model changes {one.name}, {one.why}") for one in found[:_MOST_LISTED]
    ]
    if len(found) > _MOST_LISTED:
        lines.append(f"and {len(found) - _MOST_LISTED} more")
    return RuntimeError("\n".join([*lines, f"What to do: {_KEEP_STATE}."]))


def for_sizes(error: Exception, narrowing: list[Place]) -> SiteError | None:
    """For torch's error that the model takes fewer sizes than `dynamic_shapes` allows."""
    if not (narrowing and "Constraints violated" in str(error)):
        return None
    reason = (
        "an arm works only for some of the dynamic sizes, but the exported program needs it for all"
    )
    advice = f"narrow `dynamic_shapes`, or write the arm so that it takes any size.\n{error}"
    return _site_error([(place, reason) for place in dict.fromkeys(narrowing)], advice.rstrip("."))


def for_site(error: Exception, verdicts: dict[Place, Verdict]) -> SiteError | None:
    """None for an error that is not about a line of the model, which torch explains best."""
    if isinstance(error, ExportRefusal):
        return _site_error([((error.file, error.line), error.reason)], error.advice or _BY_HAND)
    places = [found.place for found in breaks_from(error)]
    kept = [verdict for verdict in map(verdicts.get, places) if verdict and verdict.reason]
    reasons = [(verdict.found.place, verdict.reason) for verdict in kept]
    if isinstance(error, BREAKS) and (alone := _refused_alone(error)) and alone[0] not in places:
        reasons.insert(0, alone)
    return _site_error(reasons, kept[-1].advice if kept else _BY_HAND) if reasons else None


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
