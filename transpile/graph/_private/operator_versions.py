"""Shows whether torch has written to a tensor."""

from __future__ import annotations

import torch


def version_of(tensor: torch.Tensor | None) -> int:
    """An inference tensor keeps no count."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version
