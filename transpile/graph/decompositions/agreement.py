"""Says how a rule's result differs from its operator's."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# Room for a rule of several steps, each of which rounds.
_RELATIVE = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def leaves(value: object) -> list[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None
    atol: float | None

    def difference(self, got: object, wanted: object) -> str | None:
        ours, theirs = leaves(got), leaves(wanted)
        is_list = isinstance(wanted, list | tuple)
        if len(ours) != len(theirs) or isinstance(got, list | tuple) != is_list:
            return _unlike(_outline(got), _outline(wanted))
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            if found := self._of_leaf(*pair):
                return f"item {at}: {found}" if len(theirs) > 1 else found
        return None

    def _of_leaf(self, got: object, wanted: object) -> str | None:
        if not isinstance(got, torch.Tensor) or not isinstance(wanted, torch.Tensor):
            return None if repr(got) == repr(wanted) else _unlike(_outline(got), _outline(wanted))
        if _outline(got) != _outline(wanted):
            return _unlike(_outline(got), _outline(wanted))
        got, wanted = got.detach(), wanted.detach()
        wrong = ~self._close(got, wanted).to(got.device)
        return _unlike(got[wrong][0].item(), wanted[wrong][0].item()) if wrong.any() else None

    def _close(self, got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return got == wanted
        dtype = wanted.dtype.to_real()
        rtol = _RELATIVE.get(dtype, 0.0) if self.rtol is None else self.rtol
        wide = torch.complex128 if wanted.is_complex() else torch.float64
        got, wanted = got.cpu().to(wide), wanted.cpu().to(wide)
        atol = self.atol
        if atol is None:
            # A fixed one would pass any result near zero, and none would fail a sum that cancels.
            sizes = wanted[wanted.isfinite()].abs()
            atol = torch.finfo(dtype).tiny + (rtol * sizes.median().item() if len(sizes) else 0)
        return torch.isclose(got, wanted, rtol, atol, equal_nan=True)


def _unlike(got: object, wanted: object) -> str:
    return f"the rule gives {got}, the operator {wanted}"


def _outline(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_outline, value))})"
    return repr(value)
