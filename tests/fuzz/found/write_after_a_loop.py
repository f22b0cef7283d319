"""A refusal that came after a `while` loop made Dynamo's second trace diverge."""

# ruff: noqa

import torch


class program(torch.nn.Module):

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((3,), 0.75, dtype=torch.float32))

    def forward(self, x: torch.Tensor):
        a = x * 2
        r = (self.weight - self.weight.detach()).log().sum()
        while a.abs().max() > 1.13:
            a = a * 0.5
        a[0] = 0.5
        return (a, r)


CALLS = [(torch.tensor([2.0, 0.5, 0.25]),)]
USE = []
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
