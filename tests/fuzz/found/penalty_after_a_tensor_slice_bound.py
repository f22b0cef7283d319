"""Dynamo cannot resume inside a slice, so torch runs the rest in eager mode."""

# ruff: noqa
import torch


def program(x: torch.Tensor, k: torch.Tensor):
    a = x
    p = x.flatten() * 3
    p = a.flatten()[: k.abs()]
    a = a + p.sum()
    k += 1
    return a, p, a.abs().sqrt().sum()


CALLS = [
    (torch.tensor(1.5, requires_grad=True), torch.tensor(2)),
    (torch.tensor(0.25, requires_grad=True), torch.tensor(2)),
    (torch.tensor(-1.0, requires_grad=True), torch.tensor(2)),
    (torch.tensor(-0.5, requires_grad=True), torch.tensor(5)),
]
USE = ["penalty 0", "refill arguments"]
