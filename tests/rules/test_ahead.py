"""Which reads get `ahead`, and which are repaired without an edit. The fixtures run the result."""

import ast
import textwrap

import pytest
from support.observing import observed

import transpile
from transpile.engine.observed import ModuleSource

HEAD = """\
import torch
import torch.nn.functional as F
class Model(torch.nn.Module):
    def __init__(self):
        self.fc = torch.nn.Linear(2, 2)
    def pad(self, x, sides: tuple[int, int]):
        return F.pad(x, sides)
    def forward(self, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, flag: bool):
"""


def source_of(body):
    return HEAD + textwrap.indent(f"{body}\nreturn x\n", " " * 8)


def rewrite(source, **options):
    result = transpile.rewrite(source, **options)
    again = transpile.rewrite(result.code, **options)
    assert again.code == result.code and not any(finding.fixed for finding in again.findings)
    return result


def marked_in(code):
    calls = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
    return sorted(ast.unparse(c.args[0]) for c in calls if ast.unparse(c.func) == "_rt.ahead")


def marked(body, **options):
    return marked_in(rewrite(source_of(body), **options).code)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("while a.any():\n    self.seen.append(x)", "a.any()"),
        ("if 0 < a.sum() < 3:\n    del x", "a.sum()"),
        ("x = None if flag and a.all() else x", "a.all()"),
        ("x = [row for row in x if a.any()]", "a.any()"),
        ("for i in range(a.max()):\n    x = x + i", "a.max()"),
        ("x = [x, -x][a.argmax()]", "a.argmax()"),
        ("for i in a.long():\n    x = self.experts[i](x)", "i"),
        ("x = x.view(a[0], -1)", "a[0]"),
        ("x = x.new_zeros(size=(2, a.sum()))", "a.sum()"),
        ("x[: a.sum()] = 0", "a.sum()"),
        ("x = x.masked_select(a > 0)", "a > 0"),
        ("x = torch.masked_select(x, mask=a > 0)", "a > 0"),
        ("x = a.unique(return_counts=True)", "a"),
        ("x = torch.bincount(a)", "a"),
        ("x = F.one_hot(a)", "a"),
        ("x = self.fc(x)[a > 0]", "a > 0"),
        ("x = torch.ones_like(self.fc(x)).nonzero()", "torch.ones_like(self.fc(x))"),
        ("x = a[: self.fc(x).shape[0]].nonzero()", "a[:self.fc(x).shape[0]]"),
        ("if flag:\n    a = self.fc(a)\nx = a.nonzero()", "a"),
        ("x = x[: int(a.float().mean())]", "a.float().mean()"),
        ("x = self.pad(x, (0, a.max()))", "a.max()"),
    ],
)
def test_one_expression_is_marked_and_nothing_is_left(body, expected):
    result = rewrite(source_of(body))
    assert marked_in(result.code) == [expected]
    assert [(finding.rule, finding.fixed) for finding in result.findings] == [("ahead", True)]


@pytest.mark.parametrize(
    "body",
    [
        "x = x[: a.shape[0]].view(len(b), -1) + F.one_hot(a, 3) + x[a.long()]",
        "x[a > 0] = 0",
        "x = x.repeat_interleave(a, output_size=3)",
        "x = self.fc(x).nonzero()",
        "x = (x @ self.fc.weight).nonzero()",
        "a += self.fc(x)\nx = a.nonzero()",
        "a[0] = self.fc(x)\nx = a.nonzero()",
        "rows = []\nrows.append(self.fc(x))\nx = torch.stack(rows).nonzero()",
        "x = self.step(x, n=a.to(torch.float32).sum().item())",
        "x = F.dropout(a).nonzero()",
        "if float(a.max()) > 0:\n    del x",
        "x = x[a > 0][: self.fc(x).argmax()]",
        "self.names[f'{int(a.max())}'] = x",
        "raise ValueError(a.nonzero())",
    ],
)
def test_no_mark_where_it_would_gain_nothing(body):
    assert marked(body) == []


@pytest.mark.parametrize(
    "before",
    [
        "x = x * b.max().item()",
        "x = -x if b.any() else x",
        "x = b.nonzero()",
        "with torch.no_grad():\n    x = b.nonzero()",
        "if flag:\n    x = b.nonzero()\nelse:\n    return x",
        "if b.any():\n    self.seen.append(x)",
        "for i in b.tolist():\n    x = x[i:]",
    ],
)
def test_a_read_after_a_call_of_the_runtime_needs_no_edit(before):
    result = rewrite(source_of(f"{before}\nx = a.nonzero()"))
    assert "a" not in marked_in(result.code)
    assert all(finding.fixed for finding in result.findings)


@pytest.mark.parametrize(
    "before",
    [
        "if flag:\n    x = b.nonzero()",
        "if flag and b.any():\n    self.seen.append(x)",
        "for _ in self.layers:\n    x = b.nonzero()",
        "x = [b.nonzero() for _ in self.layers]",
        "x = lambda: b.nonzero()",
        "try:\n    x = self.fc(x)\n    x = b.nonzero()\nexcept ValueError:\n    pass",
        "assert b.any()",
        "x = b.nonzero()\nx = self.fc(x).nonzero()",
        "x = b.nonzero()\nif self.fc(x).any():\n    self.seen.append(x)",
    ],
)
def test_a_call_that_may_not_run_or_is_cut_off_does_not_count(before):
    assert "a" in marked(f"{before}\nx = a.nonzero()")


def test_a_test_that_passed_has_run_all_of_its_and():
    assert marked("if flag and b.any():\n    x = a.nonzero()") == ["b.any()"]


def test_a_read_in_an_arm_is_no_reason_to_refuse_a_test_on_a_layer():
    result = rewrite(source_of("if self.fc(x).any():\n    x = x + a.nonzero().sum()"))
    assert [(finding.rule, finding.fixed) for finding in result.findings] == [("branch", True)]


def test_a_mark_that_was_written_by_hand_keeps_a_branch_from_being_selected():
    source = "from transpile import runtime as _rt\n" + source_of("if _rt.ahead(a.any()):\n x = -x")
    assert (rewrite(source).code, rewrite(source).findings) == (source, ())


@pytest.mark.parametrize(
    "body",
    [
        "x = a.nonzero()  # transpile: ignore",
        "x = a.nonzero()  # transpile: ignore[ahead]",
        "x = a.nonzero()  # transpile: ignore[data-size]",
        "if a.sum().item() > 0:  # transpile: ignore[branch, scalar]\n    del x",
        "for _ in x:  # transpile: ignore[loop-exit]\n    if a.any():\n        break",
    ],
)
def test_comments_keep_a_site_as_it_is(body):
    assert marked(body) == []


def test_to_ignore_it_leaves_the_other_rules_at_work():
    result = rewrite(source_of("x = -x if a.any() else x  # transpile: ignore[ahead]"))
    assert [finding.rule for finding in result.findings] == ["ternary"]


def test_settings_and_the_plain_style():
    body = "if a.any():\n    del x"
    assert marked(body) == marked(body, ignore=["constant", "data-size"]) == ["a.any()"]
    assert marked(body, ignore=["ahead"]) == marked(body, ignore=["branch"]) == []
    assert marked(body, plain=True) == []


@pytest.mark.parametrize(
    "name", ["generate", "preprocess", "load_weights", "__init__", "top_accuracy"]
)
def test_code_that_is_never_compiled_gets_no_mark(name):
    source = f"import torch\ndef {name}(x: torch.Tensor):\n    return x.nonzero() * 2\n"
    assert rewrite(source).code == source


@pytest.mark.parametrize("caller, expected", [("forward", ["grid"]), ("other", [])])
def test_a_number_that_is_handed_on_matters_if_forward_needs_it(caller, expected):
    source = f"""
        import torch
        def tiles(grid: torch.Tensor):
            return best_fit(grid.tolist())
        class Model(torch.nn.Module):
            def {caller}(self, x, grid):
                return x.tanh(), tiles(grid)
    """
    assert marked_in(rewrite(textwrap.dedent(source)).code) == expected


def test_a_run_overrules_the_guesses_and_keeps_the_other_reasons():
    body = "x = b.nonzero()\nx = a.nonzero() #! size a\nx = self.fc(x).nonzero() #! size x"
    source, seen = observed(source_of(body))
    repair = ModuleSource(source, "_rt").repair(seen[0].line, seen)
    assert marked_in(textwrap.dedent(repair.after)) == ["a", "b", "self.fc(x)"]
    assert all(finding.fixed for finding in repair.findings)
    found = [(finding.rule, finding.fixed) for finding in repair.at(seen[1].line)]
    assert found == [("ahead", True), ("data-size", False)]
