"""A call ran more graphs than the original did."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor):
    a = x + y
    b = x * y
    if 0 in y:
        b[0] = 0.5
    flag = b.mean() > 0.37
    if flag:
        b = -y
    return (a, b)


CALLS = [
    (
        torch.tensor(
            [[-0.5, -1.0, -2.0], [-0.5, -1.0, -2.0]], dtype=torch.float64, requires_grad=True
        ),
        torch.tensor(
            [[-1.0, -1.0, -1.0], [-0.5, -1.0, -0.5]], dtype=torch.float64, requires_grad=True
        ),
    )
]
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
