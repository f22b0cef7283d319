"""`a` gets its gradients from a store. The result that nobody differentiates must spread no NaN."""

# ruff: noqa
import torch


def program(x: torch.Tensor, w: torch.Tensor, m: torch.Tensor):
    a = x * 2
    assert x.max() < 9, f"large {x.max()}"
    a[m] = w[m].cumsum(0)
    return a, a.unsqueeze(0).std(0).mean()


CALLS = [
    (
        torch.tensor([1.0, 2.0, 3.0]),
        torch.tensor([1.0, 2.0, 3.0], requires_grad=True),
        torch.tensor([True, False, False]),
    )
]
USE = ["backward 0"]
