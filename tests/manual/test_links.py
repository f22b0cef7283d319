"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from pathlib import Path

import pytest
from support.projects import write

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_CODE_BLOCK = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
_CODE_SPAN = re.compile(r"`[^`]+`")
_HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
_RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")


def prose(page):
    return _CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: in lower case, without punctuation, and numbered if they repeat."""
    headings = _HEADING.findall(prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken_links(page):
    broken = []
    for link in _RELATIVE_LINK.findall(_CODE_SPAN.sub("", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = set(_RELATIVE_LINK.findall(prose(ROOT / "README.md")))
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - listed == set()


def test_a_broken_link_is_found(tmp_path):
    right = "[a](#top) [`b`](b.md#fix---from) [c](b.md#fix---from-1) [d](https://example.invalid)"
    wrong = ["gone.md", "#gone", "b.md#top", "b.md#comment"]
    pages = {
        "a.md": f"# Top\n{right} `f[0](x)`\n" + " ".join(f"[e]({link})" for link in wrong),
        "b.md": "## `fix --from`\n```sh\n# Comment\n```\n## `fix --from`\n",
    }
    write(tmp_path, pages)
    assert broken_links(tmp_path / "a.md") == wrong
