"""Repairs model.py: shows the diff, counts graphs before and after, and compares the results."""

import difflib
import logging
import sys
import types
from pathlib import Path

import torch

import transpile

SOURCE = Path(__file__).with_name("model.py")


def build(name, code):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(code, name, "exec"), vars(module))
    torch.manual_seed(0)
    return module.Encoder()


def compile_counting(model):
    """The compiled model, and a list that grows whenever a graph runs."""
    launches = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        @torch.compiler.disable
        def launch(*args):
            launches.append(graph)
            return compiled(*args)

        return launch

    return torch.compile(model, backend=backend), launches


def outcome(model, *args):
    """The output and its gradient, or the exception."""
    try:
        output = model(*args)
    except ValueError as error:
        return repr(error)
    return output.detach(), torch.autograd.grad(output.sum(), list(model.parameters()))


def main():
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # it warns about the original
    before = SOURCE.read_text()
    after = transpile.rewrite(before, line_length=100).code
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    print("".join(difflib.unified_diff(*lines, "model.py", "model.py (repaired)", n=1)))

    reference = build("reference", before)
    original, original_launches = compile_counting(build("original", before))
    repaired, repaired_launches = compile_counting(build("repaired", after))
    x, positions = torch.randn(8, 16), torch.arange(8)
    inputs = {
        "short sequence": (x, positions),
        "long sequence": (x, positions + 100),
        "large activations": (x * 50, positions),
        "negative position": (x, positions - 1),
    }
    print(f"{'input':20}{'graphs before':>15}{'graphs after':>15}   output and gradients")
    for name, args in inputs.items():
        original_launches.clear()
        repaired_launches.clear()
        outcome(original, *args)
        expected, actual = outcome(reference, *args), outcome(repaired, *args)
        if isinstance(expected, str):
            assert actual == expected, actual
        else:
            torch.testing.assert_close(actual, expected)
        verdict = f"same {expected}" if isinstance(expected, str) else "equal"
        print(f"{name:20}{len(original_launches):15}{len(repaired_launches):15}   {verdict}")


if __name__ == "__main__":
    main()
