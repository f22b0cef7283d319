"""Exports a program on one input, and compares it with eager mode on all."""

import copy
import inspect

import pytest
import torch
from torch import nn

import transpile
from support.programs import NEGATIVE, POSITIVE

both_modes = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def built(program):
    torch.manual_seed(0)
    return program() if isinstance(program, type) else Calling(program)


def exported(program, strict=False, **options):
    return transpile.export(built(program), (POSITIVE.clone(),), strict=strict, **options)


def assert_right(program, strict, inputs=(POSITIVE, NEGATIVE, POSITIVE * 9)):
    eager, module = built(program), exported(program, strict).module()
    for x in copy.deepcopy(inputs):
        torch.testing.assert_close(module(x), eager(x))
        for name, buffer in eager.named_buffers():
            torch.testing.assert_close(module.get_buffer(name), buffer)


def marked_line(program):
    """The file and line of the `# here` in `program`."""
    lines, first = inspect.getsourcelines(program)
    (offset,) = (at for at, line in enumerate(lines) if "# here" in line)
    return f"{inspect.getsourcefile(program)}:{first + offset}:"
