"""An arm that is only another select becomes a lambda, so that a chain needs no nested `def`."""

import ast
import textwrap

import pytest
import torch
from support.programs import compare, load

import transpile

HEAD = "import torch\nfrom transpile import runtime as _rt\n\n\ndef f(x: torch.Tensor):\n"
CHAIN = """
    y = x
    # first
    if x.sum() > 0:
        a = x + 1
        y = a * y
    # second
    elif x.sum() < -4:  # beside
        a = x - 1
        y = a * y
    # last
    else:
        a = x - 3
        y = a * a
    return y
"""
RETURNS = """
    if x.sum() > 0:
        return x + 1
    if x.sum() < -4:
        a = x + 1
        return a * a
    a = x - 1
    return a * a
"""
IN_FIRST_ARM = """
    if x.sum() < 0:
        if x.sum() < -4:
            a = x + 1
            b = a * a
        else:
            a = x + 2
            b = a * a
    # last
    else:
        a = x - 3
        b = a * a
    return a + b
"""


def rewritten(body):
    return transpile.rewrite(HEAD + body).code


def depth(node):
    own = isinstance(node, ast.FunctionDef)
    return own + max(map(depth, ast.iter_child_nodes(node)), default=0)


def assert_same(body):
    old, new = (
        load("chain", compile(s, "chain.py", "exec")).f for s in (HEAD + body, rewritten(body))
    )
    calls = [(torch.full((2,), value),) for value in (1.0, -1.0, -3.0)]
    return compare(old, new, calls, places=False)


@pytest.mark.parametrize("body", [CHAIN, RETURNS, IN_FIRST_ARM], ids=["elif", "return", "first"])
def test_chain_is_flat(body):
    assert depth(ast.parse(rewritten(body))) == 2
    assert assert_same(body).breaks == 0


def test_comments_stay_with_their_arms():
    assert "# second\n    # beside\n    def _then(y):\n        a = x - 1" in rewritten(CHAIN)
    assert "# last\n    def _else2():\n        a = x - 3" in rewritten(IN_FIRST_ARM)


def test_comments_on_short_arms_go_into_the_call():
    body = CHAIN.replace("a = x + 1\n        y = a * y", "y = x + 1")
    code = rewritten(body.replace("a = x - 1\n        y = a * y", "y = x - 1"))
    assert "# last\n    def _else():" in code
    assert "# first\n    y = _rt.where(" in code
    assert "# second\n        # beside\n        lambda: _rt.where(x.sum() < -4" in code


@pytest.mark.parametrize("width", [88, None])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_comment_on_else_stays_with_its_lambda(width, newline):
    body = "    if x.sum() > 0:\n        y = x\n    else:  # down\n        y = -x\n    return y\n"
    code = transpile.rewrite((HEAD + body).replace("\n", newline), line_length=width).code
    assert f"lambda: x,{newline}        # down{newline}        lambda: -x" in code
    assert_same(body)


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ("x", "y = -x; return y", ["# rest\n    def _else", "# early\n    return _rt"]),
        ("y = -x; return y", "x", ["# early\n    def _then", "# rest\n    return _rt"]),
        (
            "y = -x; return y",
            "y = +x; return y",
            ["# early\n    def _then", "# rest\n    def _else"],
        ),
    ],
)
def test_loose_comments_at_an_early_return_never_head_the_other_arm(first, second, wanted):
    first, second = ("return x" if arm == "x" else arm for arm in (first, second))
    body = f"    if x.sum() > 0:\n        # early\n\n        {first}\n    # rest\n\n    {second}\n"
    code = rewritten(body)
    assert [part for part in wanted if part not in code] == []


@pytest.mark.parametrize("other", ["_then(k=2)", "_then()"])
def test_arms_that_could_clash_or_run_code_stay_inside(other):
    def arm(head, value):
        text = f"def {head}:\n    return {value}\nreturn _rt.where(x.max() > -2, _then, lambda: -x)"
        return textwrap.indent(text, " " * 8)

    second = arm("_then()", "x * 3") if other == "_then()" else "        return x"
    body = f"    if x.sum() > 0:\n{arm(other, 'x * 2')}\n    else:\n{second}\n"
    assert depth(ast.parse(rewritten(body))) == 3
    assert_same(body)


def test_results_keep_the_order_of_the_arm_that_assigns_them_all():
    body = """
    if x.sum() > 0:
        weights = x * 0
    else:
        x, weights = split(x)
    return x * weights
"""
    code = transpile.rewrite(HEAD + body).code
    assert "x, weights = _rt.where(" in code
