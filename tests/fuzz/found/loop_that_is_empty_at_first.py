"""The original's loop is empty on the first call, so Dynamo never compiles it. That is no fault."""

# ruff: noqa
import torch


def program(x: torch.Tensor, k: torch.Tensor):
    a = x * 2
    for i in range(k.item()):
        a = a + x
    return a


CALLS = [(torch.ones(2), torch.tensor(k)) for k in (0, 3, 1, 2, 4)]
