"""torch leaves a frame that breaks in `any` of a generator in eager mode, so a penalty works."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor):
    h = (x * x).sum()
    a = y.rsqrt() if x.dim() < 3 and any((t.sum() > 0.37 for t in (x, x))) else y.abs()
    return (a, h)


CALLS = [
    (
        torch.tensor([0.0, 1.0, 0.0], requires_grad=True),
        torch.tensor([0.0, 1.0, 0.0], requires_grad=True),
    )
]
USE = ["penalty 0"]
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
