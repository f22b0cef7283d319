import re
import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "rule_reference.py"


def test_the_reference_is_current_for_the_rules_that_it_lists():
    """A new rule may wait for its section, so that adding it changes no other file."""
    script = runpy.run_path(str(SCRIPT))
    saved = script["PAGE"].read_text(encoding="utf-8")
    listed = re.findall(r"(?m)^## (.*)", saved)
    page = script["page"]([rule for rule in script["built_in"]() if rule.name in listed])
    assert listed and saved == page, "run `python scripts/rule_reference.py`"
