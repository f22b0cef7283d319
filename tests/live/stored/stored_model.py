"""The script behind the other files here. Commit b6cff3b made them, and none may be made again.

python -c "import stored_model; stored_model.save()"
transpile explain --json report.json stored_model.py
"""

import pickle
from pathlib import Path

import torch

import transpile
from transpile.graph import OperatorModule, Pipeline

operators = OperatorModule("stored", replace=True)


@operators.operator(kernel=lambda x: x, pure=True, differentiable=False)
def shifted(x, *, by: float = 1.0):
    return x.numpy() + by


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.shifted = shifted

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("NaN in the input")
        y = self.shifted(x, by=0.5)
        if x.sum() > 0:
            y = y * self.scale
        return y


def save():
    options = {"backend": "transpile_fx", "options": {"pipeline": Pipeline()}}
    compiled = transpile.compile(Model(), enable=["drop-log"], fullgraph=True, **options)
    Path("compiled.pickle").write_bytes(pickle.dumps(compiled))
    program = transpile.export(Model(), (torch.ones(3),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of one machine.
    torch.export.save(program, "program.pt2")


if __name__ == "__main__":
    torch.compile(Model())(torch.ones(3))
