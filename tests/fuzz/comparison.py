"""Compares what two runs observed, number by number."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from support.programs import Run

# A place is (call, stage, aspect, ...), as in (0, (0, "forward"), "result", 1, "element", 2).
# A stage is the call itself or one of the caller's actions, with its position among them.
Place = tuple
Facts = dict[Place, object]

_TOLERANCES = {torch.bfloat16: 4e-2, torch.float32: 1e-4, torch.float64: 1e-10}
# A compiled tensor prints differently, and FX prints a traceback when a graph raises.
_NOISE = re.compile(r", requires_grad=True|Traceback \(most recent call last\):.*", re.DOTALL)
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
_ABSENT = "nothing"


@dataclass(frozen=True)
class _Remark:
    """A text that is shown but not compared. Autograd's messages name its nodes."""

    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def facts(run: Run) -> Facts:
    found = {}
    for index, (call, footprint) in enumerate(zip(run.calls, run.footprints, strict=True)):
        forward = call | {"footprint": dict.fromkeys(sorted(footprint), True)}
        if (state := call["random state"]) is not None:
            forward["random state"] = hash(state.numpy().tobytes())
        stages = [("forward", forward), *forward.pop("uses")]
        for position, (name, observed) in enumerate(stages):
            if position and observed["error"]:
                kind, message = observed["error"]
                observed = {"error": (kind, _Remark(message))}
            found.update(_flattened((index, (position, name)), observed))
    return found


def _flattened(place: Place, value: object) -> Iterator[tuple[Place, object]]:
    if isinstance(value, torch.Tensor):
        yield place, f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        for index, element in enumerate(value.flatten().tolist()):
            yield (*place, "element", index), element
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened((*place, key), item)
    elif isinstance(value, list | tuple):
        yield place, f"a {type(value).__name__} of {len(value)}"
        for index, item in enumerate(value):
            yield from _flattened((*place, index), item)
    else:
        yield place, _NOISE.sub("", value) if isinstance(value, str) else value


def rounding(calls: list[tuple]) -> float:
    """The tolerance for a program with these calls. Integers turn into float32."""
    dtypes = {argument.dtype for call in calls for argument in call} & _TOLERANCES.keys()
    return max(_TOLERANCES[dtype] for dtype in dtypes or [torch.float32])


def _same(expected: object, actual: object, tolerance: float) -> bool:
    if repr(expected) == repr(actual):  # Unlike ==, this tells 0.0 from -0.0 and matches NaN.
        return True
    if not tolerance or type(expected) is not type(actual):
        return False
    if isinstance(expected, str):
        ours, theirs = _DECIMAL.split(expected), _DECIMAL.split(actual)
        # A message rounds its numbers to three places.
        return ours[::2] == theirs[::2] and all(
            _same(float(one), float(other), max(tolerance, 2e-3))
            for one, other in zip(ours[1::2], theirs[1::2], strict=True)
        )
    return isinstance(expected, float) and math.isclose(
        expected, actual, rel_tol=tolerance, abs_tol=tolerance
    )


def differences(expected: Facts, actual: Facts, tolerance: float) -> list[Place]:
    """In the order of the stages, and within one with its error first."""
    places = (p for p in expected | actual if not agree_at(p, expected, actual, tolerance))
    return sorted(places, key=lambda place: (*place[:2], place[2] != "error"))


def agree_at(place: Place, one: Facts, other: Facts, tolerance: float) -> bool:
    return _same(one.get(place, _ABSENT), other.get(place, _ABSENT), tolerance)


def aspect_at(place: Place) -> str:
    """Names a kind of difference, in words that stay the same while a program is shrunk."""
    _, (position, stage), aspect, *rest = place
    if aspect == "footprint":
        aspect += ": " + re.sub(r"(new )?(result|argument|self\.)\S*", "_", rest[0])
    return f"{aspect} after {stage.split()[0]}" if position else aspect


def describe(place: Place, expected: Facts, actual: Facts) -> str:
    call, stage, aspect = place[:3]
    if aspect == "error":
        error = call, stage, aspect
        one, other = (
            run.get(error) and f"{run[(*error, 0)]}: {str(run[(*error, 1)])[:300]}"
            for run in (expected, actual)
        )
        place = error
    else:
        one, other = expected.get(place, _ABSENT), actual.get(place, _ABSENT)
    where = " ".join(map(str, place[2:]))
    return f"call {call}, {stage[1]}, {where}: expected {one!r}, got {other!r}"
