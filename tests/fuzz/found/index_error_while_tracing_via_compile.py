"""An IndexError on fake tensors escaped the `except` of a frame that torch leaves eager."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
    a = x + y
    h = (x * x).sum()
    table = torch.arange(1, 4, dtype=x.dtype)
    for i in torch.arange(1, 3).tolist():
        a = a + i
    try:
        a = a * table[k]
    except (IndexError, RuntimeError):
        y.add_(1)
    return a, h


CALLS = [
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64),
        torch.tensor(-1),
    ),
    (
        torch.tensor(0.25, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64),
        torch.tensor(5),
    ),
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64),
        torch.tensor(5),
    ),
]
USE = ["retain all", "retain 0", "backward all"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
