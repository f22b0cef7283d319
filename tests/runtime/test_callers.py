"""What the code around a compiled function sees of a repair."""

import pytest
import torch
from support.programs import NEGATIVE, POSITIVE, assert_kept, assert_one_graph, rewritten, tracked


def factored_after_a_branch(x):
    try:
        if x.sum() > 0:
            x = x * 2
        return torch.linalg.cholesky(x.diag())
    except RuntimeError:
        return x.diag()


def factored_after_a_message(x):
    try:
        print("factoring")
        return torch.linalg.cholesky(x.diag())
    except RuntimeError:
        return x.diag()


def factored_after_a_read(x):
    try:
        return torch.linalg.cholesky(x.diag() * x.abs().max().item())
    except RuntimeError:
        return x.diag()


@pytest.mark.parametrize(
    "program", [factored_after_a_branch, factored_after_a_message, factored_after_a_read]
)
def test_an_except_goes_on_seeing_the_errors_of_operators(program):
    assert_kept(program, [(POSITIVE,), (NEGATIVE,)], "would no longer see an error")


def nothing_can_fail(x):
    try:
        if x.sum() > 0:
            x = x * 2
        return x.sin()
    except RuntimeError:
        return x


def test_an_except_with_nothing_to_see_costs_no_break():
    assert_one_graph(nothing_can_fail, [(POSITIVE,), (NEGATIVE,)])


def test_hooks_on_saved_tensors_get_only_real_ones():
    torch.compiler.reset()
    compiled, packed = torch.compile(rewritten(nothing_can_fail), backend="aot_eager"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        compiled(tracked(1.0, 2.0))
    assert {type(tensor) for tensor in packed} == {torch.Tensor}
