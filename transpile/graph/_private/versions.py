"""Version counters, which show whether torch has written to a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def versions(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """An inference tensor keeps none."""
    return [0 if one is None or one.is_inference() else one._version for one in tensors]
