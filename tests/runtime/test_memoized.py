"""Dynamo ignores `functools.cache`, so a repair under one would repeat what ran once."""

import functools

import pytest
import torch
from support.programs import POSITIVE, rewritten

# ruff: noqa: B019


@functools.cache
def table(size):
    print("built")
    return torch.arange(size)


def announce(size):
    print("built")
    return torch.arange(size)


@functools.lru_cache(maxsize=2)
def table_through_a_call(size):
    return announce(size) + 1


SEEN = []


@functools.cache
def table_with_a_branch(x):
    SEEN.append("built")
    return x + 1 if x.sum() > 0 else x - 1


def decorated(x):
    return x.sin() + table(3)


def indirect(x):
    return x.sin() + table_through_a_call(3)


def branching(x):
    return x.sin() + table_with_a_branch(x)


class Tables:
    @functools.cache
    def table(self, size):
        print("built")
        return torch.arange(size)


TABLES = Tables()


def method(x):
    return x.sin() + TABLES.table(3)


@pytest.mark.parametrize("program", [decorated, indirect, branching, method])
def test_a_cached_function_runs_once(program, capsys):
    torch.compiler.reset()
    function = rewritten(program)
    seen = function.__globals__["SEEN"]
    seen.clear()
    compiled = torch.compile(function, backend="eager")
    for _ in range(3):
        compiled(POSITIVE)
    assert capsys.readouterr().out.split() + seen == ["built"]
