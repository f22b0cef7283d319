"""The rest of a frame that torch leaves eager was compiled, and its `except` missed."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor):
    a = x * 2
    b = x * y
    for i in range(2):
        if a.sum() < -0.61:
            break
        a += 1
    else:
        a = x.detach() + 1
    try:
        a = a + torch.linalg.cholesky(y.sum().double().view(1, 1)).sum().to(a.dtype)
    except (IndexError, RuntimeError):
        b = a.sqrt()
    return a, b, a[0]


CALLS = [
    (torch.tensor([4.0, 1.5, -0.75], requires_grad=True), torch.tensor([1.0, 0.0, -0.75])),
    (torch.tensor([0.0, 0.25, 0.0], requires_grad=True), torch.tensor([0.0, 0.0, 0.25])),
    (torch.tensor([-0.25, -0.25, -0.5], requires_grad=True), torch.tensor([-0.25, -0.25, -0.5])),
]
USE = ["backward all", "write 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
