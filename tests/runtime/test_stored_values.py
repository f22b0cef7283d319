"""What a graph break stored is not computed again in each kernel that reads it."""

import copy
import itertools

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import transpile


def rotates(x, positions):
    table = positions.cos()
    print("rotating")
    for _ in range(3):
        x = (x * table[None]) @ x
    return x


def writes_a_copy(x, positions):
    total = x * 2 + x.sin()
    print("copying")
    masked = total.clone()
    masked[positions[:2].long()] = 0
    return total, masked, total.clone()


def adds_to_a_view(x, positions):
    total = torch.zeros_like(x[0]) + x[0]
    print("adding")
    return total * 2, total.index_add(0, positions[:2].long(), positions[2:])


def returns_a_view(x, positions):
    table = positions.cos()
    print("rotating")
    return table, x * table, table[1:]


def inputs():
    return torch.rand(4, 4), torch.arange(4.0)


def test_a_table_of_cosines_is_computed_once():
    x, positions = inputs()
    result, (code,) = run_and_get_code(transpile.compile(rotates), x, positions)
    torch.testing.assert_close(result, rotates(x, positions))
    assert code.count("cos(") == 1


@pytest.mark.parametrize("program", [writes_a_copy, adds_to_a_view, returns_a_view])
def test_the_same_tensors_share_memory(program):
    given = inputs()
    copies = copy.deepcopy(given)
    expected, ours = program(*given), transpile.compile(program)(*copies)
    for results in (ours, expected):
        results[0].add_(1)
    torch.testing.assert_close((ours, copies), (expected, given))


def adds_up(x, weight):
    x = x @ weight
    for _ in range(3):
        x = x + (x.sin() @ weight).abs()
        print("layer")
    return x.sum(1)


def test_a_residual_stream_does_not_keep_its_terms():
    given, compiled = (torch.rand(512, 32), torch.rand(32, 32)), transpile.compile(adds_up)
    torch.testing.assert_close(compiled(*given), adds_up(*given))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        compiled(*given)
    events = (one for one in profile.kineto_results.events() if one.name() == "[memory]")
    changes = (one.nbytes() for one in sorted(events, key=lambda one: one.start_ns()))
    assert max(itertools.accumulate(changes)) < 4 * given[0].nbytes
