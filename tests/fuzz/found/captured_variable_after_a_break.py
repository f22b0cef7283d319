"""A variable that only an arm captured must not leave the graph, and get a zero gradient."""

# ruff: noqa
import torch


def program(x: torch.Tensor, k: torch.Tensor):
    a = x.clone()
    n = 0
    n += k.item()
    length = x.square().sum().sqrt()
    a = x / length if length > 0 else x
    return a, n


CALLS = [
    (torch.tensor(-2.0, requires_grad=True), torch.tensor(-1)),
    (torch.tensor(0.25, requires_grad=True), torch.tensor(0)),
    (torch.tensor(1.0, requires_grad=True), torch.tensor(0)),
    (torch.tensor(0.0, requires_grad=True), torch.tensor(0)),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
