"""The manual's Python examples run. manual_examples.py says how to set up or mark a fragment."""

import json
import os
from pathlib import Path

import manual_examples
import pytest
from support.projects import python, write

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```py" in page.read_text(encoding="utf-8")
    and page.name != "recipes.md"  # It needs the packages of tests/frameworks, which runs it.
]
SAMPLES = {
    "shares.md": "```python\na = 1\n```\n\n- Item\n\n  ```python\n  assert a == 1\n  ```\n",
    "raises.md": "Text\n\n```python\npass\n```\n\n```python\nassert a\n```\n",
    "marked.md": "<!-- not run: it has no function -->\n```python\nreturn a\n```\n",
    "malformed.md": "<!-- not run: it has no function -->\n```python\nreturn a b\n```\n",
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    write(folder, SAMPLES)
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT)])
    done = python(manual_examples.__file__, *PAGES, *SAMPLES, cwd=folder, PYTHONPATH=path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, failures):
    count = page.read_text(encoding="utf-8").count("```py")
    assert len(list(manual_examples.examples(page))) == count
    assert page.name not in failures, failures[page.name]


def test_a_wrong_example_fails_at_its_line(failures):
    assert failures.keys() & SAMPLES.keys() == {"raises.md", "malformed.md"}
    assert 'raises.md", line 8' in failures["raises.md"]
    assert "SyntaxError" in failures["malformed.md"]
