"""In one graph, AOTAutograd drops a write to the memory that a buffer then gives up."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: torch.Tensor, y: torch.Tensor):
        a = x * 2
        p = x.flatten() * 3
        self.steps.view(1)[0] += 1
        p = a.flatten()[: self.steps]
        if self.steps % 2:
            p = y.flatten().repeat(2)
        self.steps.data = self.steps + 1
        return a, p


CALLS = [
    (torch.tensor(0.0, requires_grad=True), torch.tensor(0.0, requires_grad=True)),
    (torch.tensor(1.0, requires_grad=True), torch.tensor(0.0, requires_grad=True)),
    (torch.tensor(0.25, requires_grad=True), torch.tensor(1.0, requires_grad=True)),
    (torch.tensor(0.0, requires_grad=True), torch.tensor(0.0, requires_grad=True)),
]
USE = ["write all", "refill arguments"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
