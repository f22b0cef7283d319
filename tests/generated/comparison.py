"""Compares what two runs observed, number by number."""

import math
import re
from collections.abc import Iterator

import torch
from programs import Run

# A place is (call, aspect, ...), as in (0, "result", 1, "dtype").
Place = tuple[int | str, ...]
Facts = dict[Place, object]

_TOLERANCES = {torch.bfloat16: 4e-2, torch.float32: 1e-4, torch.float64: 1e-10}
# A compiled tensor prints differently, and FX prints a traceback when a graph raises.
_NOISE = re.compile(r", requires_grad=True|Traceback \(most recent call last\):.*", re.DOTALL)
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
_ABSENT = "nothing"


def facts(run: Run) -> Facts:
    found = {}
    for index, (call, footprint) in enumerate(zip(run.calls, run.footprints, strict=True)):
        state = call["random state"]
        digest = None if state is None else hash(state.numpy().tobytes())
        for aspect, value in (call | {"random state": digest}).items():
            found.update(_flattened((index, aspect), value))
        found.update({(index, "footprint", statement): True for statement in sorted(footprint)})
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
    return [
        place for place in expected | actual if not agree_at(place, expected, actual, tolerance)
    ]


def agree_at(place: Place, one: Facts, other: Facts, tolerance: float) -> bool:
    return _same(one.get(place, _ABSENT), other.get(place, _ABSENT), tolerance)


def describe(place: Place, expected: Facts, actual: Facts) -> str:
    call, aspect = place[:2]
    where = f"call {call}, {' '.join(map(str, place[1:]))}"
    if aspect == "error":
        raised = [
            f"{run[call, aspect, 0]}: {run[call, aspect, 1][:300]}" if run[call, aspect] else None
            for run in (expected, actual)
        ]
        return f"call {call}: expected error {raised[0]!r}, got {raised[1]!r}"
    return f"{where}: expected {expected.get(place, _ABSENT)!r}, got {actual.get(place, _ABSENT)!r}"
