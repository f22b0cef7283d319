"""torch gives up on the frame in the first call, so a later one is in eager mode as well."""

# ruff: noqa
import torch


class program(torch.nn.Module):

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((3,), -0.5, dtype=torch.float32))

    def forward(self, x: torch.Tensor, y: torch.Tensor):
        a = x * 2
        for i in (y > 0.37).flatten().nonzero().flatten():
            a = a + a.flatten()[i]
        a = a * self.gain
        return (a, a.abs().sqrt().sum())


CALLS = [
    (torch.tensor([-1.0, -0.25, -2.0]), torch.tensor([-2.0, 1.0, -2.0])),
    (torch.tensor([0.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 0.0])),
]
USE = ["backward 0"]
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
