"""The table, the page and the progress line, for source that is hostile to each."""

import importlib
import re
from html.parser import HTMLParser

import pytest
import torch
from support.terminals import Terminal

import transpile
from transpile.live.explain.results import Operation
from transpile.live.explain.svg import MOST_ROWS, drawing
from transpile.progress import Progress

ATTACK = '</code>"><script src=//x></script>'
SOURCE = f"""
def größe(x):
    if x.sum() > 0:  # {ATTACK} \x1b[2J \u202e ##[error]
        x = x + len('{ATTACK}')
    return x * 2
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("hostile") / "a&b.py"
    path.write_text(SOURCE, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        return transpile.explain(importlib.import_module(path.stem).größe, torch.ones(3))


def test_the_page_escapes_source_and_fetches_nothing(report):
    text = report.to_html()
    page = Page(text)
    assert "script" not in page.tags and page.links == ["data:,"]
    assert not re.search(r"url\(|@import|[\x1b\u202e]", text)
    assert f"if x.sum() > 0:  # {ATTACK} \\x1b[2J \\u202e" in page.text and "größe" in page.text


def test_the_page_draws_each_graph_beside_the_diff(report):
    before, after, diff = re.split('<section class="(?:before|after|diffs)">', report.to_html())[1:]
    assert (Page(before).tags.count("svg"), Page(after).tags.count("svg")) == (2, 1)
    assert "break at a&b.py:3" in Page(before).text and "break at" not in after
    assert 'class="removed"><i>3</i>' in diff and ".where(" in diff


@pytest.mark.parametrize("modules", [lambda n: (), lambda n: (f"<layer{n // 10}>",)])
def test_a_large_graph_is_drawn_in_groups_that_hold_every_operation(modules):
    page = Page(drawing([Operation("add", (n - 1,) * (n > 0), modules(n), "") for n in range(200)]))
    assert 3 < page.tags.count("rect") <= MOST_ROWS and "layer0" not in page.tags
    assert sum(map(int, re.findall(r"(\d+) ops", page.text))) == 200


@pytest.mark.parametrize("width", [30, 60, 100])
def test_the_table_fits_and_holds_no_control_characters(report, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = str(report).split("\n")
    assert all(len(line) <= width and line.isprintable() for line in lines)
    assert any(line.startswith("a&b.py:3") for line in lines)


def test_the_table_holds_no_command_for_a_ci_runner(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert "#\\x23[error]" in str(report) and "##[" not in str(report)


def test_a_failed_save_names_the_file_and_leaves_nothing(report, tmp_path):
    with pytest.raises(FileNotFoundError, match="r.json"):
        report.to_json(tmp_path / "gone" / "r.json")
    assert report.to_html(tmp_path / "r.html") == (tmp_path / "r.html").read_text(encoding="utf-8")
    assert [path.name for path in tmp_path.iterdir()] == ["r.html"]


def test_progress_on_a_terminal_stays_on_one_line_and_erases_itself(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")
    with Progress(stream := Terminal()) as progress:
        progress.of("Net")("eager", "call 1 of 3")
    assert stream.getvalue() == "\rtranspile: Net: eager, call 1\x1b[K\r\x1b[K"
