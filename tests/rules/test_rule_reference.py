import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "rule_reference.py"


def test_the_reference_is_current():
    script = runpy.run_path(str(SCRIPT))
    saved = script["PAGE"].read_text(encoding="utf-8")
    assert saved == script["page"](), "run `python scripts/rule_reference.py`"
