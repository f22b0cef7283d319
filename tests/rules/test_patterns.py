"""`Pattern` and `Template`, and the screen that is derived from them."""

import ast
import textwrap

import pytest

from transpile.analysis.evidence import Guessed
from transpile.engine import matcher
from transpile.engine.module import rewrite_module
from transpile.engine.registry import select_rules
from transpile.rule import Code, Fix, Pattern, Rule, Template

HEAD = "import torch as th\nfrom torch import relu\n\n\ndef f(x: th.Tensor, n: int, *rest):\n"


def rewritten(body, *rules):
    source = HEAD + textwrap.indent(body, "    ") + "\n"
    code = rewrite_module(source, list(rules), False, None, (), Guessed()).code
    return textwrap.dedent(code.partition("*rest):\n")[2]).rstrip()


def rule(pattern, *templates, **formats):
    return Rule(name="a", message="", pattern=pattern, replacement=Template(*templates, **formats))


@pytest.mark.parametrize(
    "pattern, template, before, after",
    [
        ("{a}.neg()", "-{a}", "y = (x + 1).neg()", "y = -(x + 1)"),
        ("{a}.neg()", "-{a}", "y = (\n    x  # why\n    .neg( )\n)", None),
        ("{a} * {a}", "{a}.square()", "y = (x[0]) * x[ 0 ]", "y = x[0].square()"),
        ("torch.relu({a})", "{a}.relu()", "y = relu(x), th.relu(x)", "y = x.relu(), x.relu()"),
        ("{a}.t()", "{torch}.t({a})", "y = x.t()", "y = th.t(x)"),
        ("{a}.sum(dim=0)", "{a}.sum(0)", "y = x.sum(dim = 0,)", "y = x.sum(0)"),
        ("{a}.to('cpu')", "{a}.cpu()", 'y = x.to("cpu")', "y = x.cpu()"),
        ("{a}.f({*b})", "g({a}, {*b})", "y = x.f(), x.f(*n, k=1)", "y = g(x), g(x, *n, k=1)"),
        ("any({*b})", "all({*b})", "y = any(t for t in x)", "y = all(t for t in x)"),
        ("{a}.data[{i}]", "{a}[{i}]", "x.data[1:, ::2] = 0", "x[1:, ::2] = 0"),
        ("if {c}:\n    raise {e}", "check({c}, {e})", "if n: raise E", "check(n, E)"),
        (
            "if not {c}:\n    {a}\nelse:\n    {b}",
            "if {c}:\n    {b}\nelse:\n    {a}",
            "if not n:\n    x = 1  # one\n    x = 2\nelif x:\n    x = 3",
            "if n:\n    if x:\n        x = 3\nelse:\n    x = 1  # one\n    x = 2",
        ),
    ],
)
def test_a_template_takes_the_place_of_its_pattern(pattern, template, before, after):
    result = rewritten(before, rule(Pattern(pattern), template))
    assert result == after if after else "-x" in result and "# why" in result


@pytest.mark.parametrize(
    "pattern, code",
    [
        ("{a}.neg()", "y = x.neg(1), x.neg(k=1), x.abs(), th.neg(), neg()"),
        ("{a} * {a}", "y = x * n, x + x"),
        ("not {a}", "y = ~x"),
        ("torch.relu({a})", "y = x.relu(x), relu(*rest), relu(input=x)"),
        ("torch.relu({a})", "relu = n\ny = relu(x)"),
        ("{a}.sum(dim=0)", "y = x.sum(dim=1), x.sum(axis=0), x.sum(0)"),
        ("{a} in {b}", "y = n not in x, n in x in rest"),
        ("assert {a}", "assert x, 'text'"),
        ("if {c}:\n    raise {e}", "if n:\n    raise E\nelse:\n    pass"),
    ],
)
def test_near_misses_do_not_match(pattern, code):
    assert rewritten(code, rule(Pattern(pattern), "None")) == code


@pytest.mark.parametrize(
    "options, after",
    [
        ({"tensor": "a"}, "n.abs()\ny = n.neg(), x, x"),
        ({"name": ["ne*"]}, "n.abs()\ny = n, x, x.abs()"),
        ({"statement": True}, "n\ny = n.neg(), x.neg(), x.abs()"),
        ({"when": [lambda site: site.holes["name"] == "abs"]}, "n\ny = n.neg(), x.neg(), x"),
    ],
)
def test_options_narrow_a_pattern(options, after):
    narrow = rule(Pattern("{a}.{name}()", **options), "{a}")
    assert rewritten("n.abs()\ny = n.neg(), x.neg(), x.abs()", narrow) == after


def test_each_alternative_has_its_template():
    both = rule(Pattern("{a}.neg()", "torch.neg({a})"), "f({a})", "g({a})")
    assert rewritten("y = x.neg(), th.neg(x)", both) == "y = f(x), g(x)"


def test_a_format_passes_a_hole_through_a_function():
    formats = {"twice": lambda site, hole: Code("2 * {hole}", hole=hole)}
    calls = rule(Pattern("bool({a}, {*b})"), "g({a:truth}, {*b:twice})", **formats)
    assert rewritten("y = bool(not x, n, k=n)", calls) == "y = g(_rt.negate(x), 2 * n, k=2 * n)"


def test_a_template_that_needs_torch_refuses_where_it_is_hidden():
    body = "th = n\ny = x.t()"
    assert rewritten(body, rule(Pattern("{a}.t()"), "{torch}.t({a})")) == body


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Pattern("{a} +"), "is not one expression or statement"),
        (lambda: Pattern("{a}.f()", tensor="b"), "no hole {b}"),
        (lambda: rule(Pattern("{a}.f()"), "{b}"), "no hole {b}"),
        (lambda: rule(Pattern("{a}.f()"), "{a}", "{a}"), "one for each source"),
        (lambda: rule(Pattern("{a}.f()"), "{a:odd}"), "needs a function as `odd=`"),
        (lambda: Rule(name="a", message="", pattern=bool), "must give `node`"),
    ],
)
def test_a_mistake_in_a_rule_is_named_when_it_is_defined(make, message):
    with pytest.raises(ValueError) as caught:
        make()
    assert message in str(caught.value)


def function_rule(**screen):
    return Rule(
        name="a",
        message="",
        node=ast.Call,
        pattern=lambda site: getattr(site.node.func, "attr", "") == "neg",
        replacement=lambda site: Fix(Code("g({a})", a=site.node.func.value)),
        **screen,
    )


@pytest.mark.parametrize(
    "new, analysed",
    [
        (rule(Pattern("{a}.neg()"), "g({a})"), {"f"}),
        (function_rule(calls=[".neg"]), {"f"}),
        (function_rule(screen=lambda call, _: not call.args), {"f"}),
        (function_rule(), {"f", "calls"}),
    ],
)
def test_a_new_rule_fires_and_leaves_the_screen_on_for_the_others(new, analysed, monkeypatch):
    seen, facts = set(), matcher.FunctionFacts
    monkeypatch.setattr(matcher, "FunctionFacts", lambda f, *a: seen.add(f.name) or facts(f, *a))
    source = (
        f"{HEAD}    return x.neg()\n"
        "def calls(x):\n    return x.mul(2)\n"
        "def tests_flags(x, flag: bool):\n    return x if flag or x is None else -x\n"
    )
    result = rewrite_module(source, [new, *select_rules((), ())], False, None, (), Guessed())
    assert ("g(x)" in result.code, seen) == (True, analysed)
