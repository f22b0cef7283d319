"""What a graph break stored is not computed again in each kernel that broadcasts it."""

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


def writes_the_table(x, positions):
    table = positions.cos()
    print("rotating")
    row = table[None]
    table += 1
    return x * row, table


def returns_a_view(x, positions):
    table = positions.cos()
    print("rotating")
    return x * table, table, table[1:]


def inputs():
    return torch.rand(4, 4), torch.arange(4.0)


def test_a_table_of_cosines_is_computed_once():
    x, positions = inputs()
    result, (code,) = run_and_get_code(transpile.compile(rotates), x, positions)
    torch.testing.assert_close(result, rotates(x, positions))
    assert code.count("cos(") == 1 and "transpile.realize.default(" not in code


@pytest.mark.parametrize("program", [writes_the_table, returns_a_view])
def test_its_views_still_share_its_memory(program):
    given = inputs()
    ours, expected = transpile.compile(program)(*given), program(*given)
    for results in (ours, expected):
        results[1].add_(1)
    torch.testing.assert_close(ours, expected)
