"""torch gives up on a frame with `0 in tensor`, which so took a gradient penalty."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(torch.full((3,), 1.25, dtype=torch.float32))

    def forward(self, x: torch.Tensor, y: torch.Tensor):
        a = x
        h = (self.head * x.detach()).square().sum()
        if (torch.isfinite(x)).sum().item() == 0:
            return x.sin(), h
        elif 0 in y:
            return a.rsqrt(), h
        return a, h


CALLS = [
    (torch.tensor([1.0, 0.25, -0.75], requires_grad=True), torch.tensor([0.0, 0.0, 0.0])),
    (torch.tensor([0.0, 0.0, 0.0], requires_grad=True), torch.tensor([0.0, 0.0, 0.0])),
    (torch.tensor([3.0, 0.25, 1.0], requires_grad=True), torch.tensor([3.0, 0.25, 1.0])),
    (torch.tensor([1.0, 1.5, 4.0], requires_grad=True), torch.tensor([0.25, 1.0, 3.0])),
]
USE = ["penalty 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
