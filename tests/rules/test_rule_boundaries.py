"""A rule owns everything about itself, and reaches the rest of the project through the rule API."""

import ast
import re
from pathlib import Path

import pytest

from transpile.engine.registry import load_rules
from transpile.rule import Pattern, Template

ROOT = Path(__file__).parents[2]
RULE_MODULES = sorted((ROOT / "rules").glob("[!_]*.py"))
NAMES = {rule.name for rule in load_rules()}


def foreign_imports(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names if alias.name.startswith("transpile")]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            is_ours = module.startswith((".", "transpile"))
            if is_ours and not re.fullmatch(r"transpile\.rule|\.shared(\.\w+)?", module):
                found.append(module)
    return found


def private_attributes(source):
    reads = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    others = (node for node in reads if getattr(node.value, "id", "") != "self")
    return [node.attr for node in others if re.fullmatch(r"_[^_].*", node.attr)]


def rule_names(source):
    """A name such as `log` is also an operator's, so it counts where it is set against a rule."""
    tree, found = ast.parse(source), []
    texts = [n.value for n in ast.walk(tree) if isinstance(getattr(n, "value", None), str)]
    for name in (name for name in NAMES if "-" in name):
        is_named = re.compile(rf"^{name}$|[`'\"\[]{name}[`'\"\]]|--\w+ {name}").search
        found += [name for text in texts if is_named(text)]
    for node in ast.walk(tree):
        is_about_rules = isinstance(node, ast.Compare | ast.Assign | ast.Call) and re.match(
            r"[^'\"]*(\.rule\b|rule\.name|RULES|rule_named)", ast.unparse(node)
        )
        parts = ast.walk(node) if is_about_rules else ()
        found += [n.value for n in parts if isinstance(n, ast.Constant) and n.value in NAMES]
    return found


@pytest.mark.parametrize("path", RULE_MODULES, ids=lambda path: path.stem)
def test_a_rule_uses_only_the_api_and_the_shared_folder(path):
    source = path.read_text()
    assert (foreign_imports(source), private_attributes(source)) == ([], [])
    assert ".facts" not in source


def test_the_shared_folder_reads_no_private_attribute_and_imports_no_rule():
    for path in (ROOT / "rules/shared").glob("*.py"):
        assert private_attributes(path.read_text()) == []
        assert not [name for name in foreign_imports(path.read_text()) if name.startswith("..")]


def test_no_code_outside_the_rules_holds_the_name_of_one():
    found = {path: rule_names(path.read_text()) for path in (ROOT / "transpile").rglob("*.py")}
    assert found and not any(found.values())


def test_half_of_the_rules_that_rewrite_are_a_pattern_and_a_template():
    rewriting = [rule for rule in load_rules() if not rule.only_explains]
    declared = [
        r for r in rewriting if (type(r.pattern), type(r.replacement)) == (Pattern, Template)
    ]
    assert 2 * len(declared) >= len(rewriting)


@pytest.mark.parametrize(
    "check, source",
    [
        (foreign_imports, "from transpile.analysis import facts"),
        (foreign_imports, "from . import log"),
        (foreign_imports, "import transpile.engine"),
        (private_attributes, "site._text.source"),
        (rule_names, "finding.rule == 'log'"),
        (rule_names, "_MESSAGE_RULES = ('log', 'mask')"),
        (rule_names, "names = {'early-return'}"),
        (rule_names, "print('pass --enable drop-log')"),
    ],
)
def test_each_check_can_fail(check, source):
    assert check(source)
