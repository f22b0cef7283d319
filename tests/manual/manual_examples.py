"""Runs the Python examples of the given pages: `python manual_examples.py PAGE...`.

The examples of a page run in order and share their names. A fragment gets the names that it lacks
from manual_setups.py. One that cannot run is only parsed, if `<!-- not run: REASON -->` stands on
the line above it. Prints a JSON object with a traceback for each page that failed.
"""

import ast
import json
import multiprocessing
import os
import re
import sys
import tempfile
import textwrap
import traceback
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_EXAMPLE = re.compile(
    r"^(?: *<!-- not run: (?P<reason>.+) -->\n)? *```(?:python|py)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)


def examples(page):
    """Each is padded to its line on the page, and comes with whether it is to run."""
    text = page.read_text(encoding="utf-8")
    for found in _EXAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, found.start("code"))
        yield padding + textwrap.dedent(found["code"]), not found["reason"]


def failure_of(page):
    from manual_setups import SETUPS

    module = sys.modules["manual"] = types.ModuleType("manual")
    os.dup2(2, 1)  # Standard output is for the verdicts.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as sources:
        os.chdir(folder)
        sys.path.insert(0, folder)
        try:
            for code, runs in examples(page):
                tree = ast.parse(code, str(page))
                if runs:
                    # A repair in memory reads the source of the function.
                    source = Path(tempfile.mkdtemp(dir=sources), page.name)
                    source.write_text(code, encoding="utf-8")
                    vars(module).update(SETUPS.get(page.name, dict)())
                    exec(compile(tree, str(source), "exec"), vars(module))
        except (Exception, SystemExit):
            return traceback.format_exc()
    return None


if __name__ == "__main__":
    import torch._inductor.compile_fx  # loaded once, for all pages
    import torch.export._trace  # noqa: F401
    from support import frozen_heap
    from support.shortcuts import take_shortcuts

    take_shortcuts()
    frozen_heap.freeze()
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    failures = {}
    for page in pages:
        # Examples install hooks and register operators, so each page has a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            if failure := pool.submit(failure_of, page).result():
                failures[page.name] = failure
    print(json.dumps(failures))
