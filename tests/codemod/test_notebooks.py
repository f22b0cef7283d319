"""`check` and `fix` on Jupyter notebooks."""

import json
import re
from pathlib import Path

import pytest
from support.commands import cli as cli

PATH = Path("study.ipynb")
IMPORT = "from transpile import runtime as _rt"
OLD = "def step(x):\n    # é\n    return -x if x.sum() > 0 else x"
NEW = "def step(x):\n    # é\n    return _rt.where(x.sum() > 0, lambda: -x, lambda: x)"
OUTPUT = {"output_type": "stream", "name": "stdout", "text": ['"source": [\n', "</b> é"]}


def notebook(*sources, split=True, language="python"):
    """The first cell is Markdown, so the sources are those of cells 2, 3 and so on."""
    cells = [{"cell_type": "markdown", "metadata": {}, "source": OLD}]
    for source in sources:
        lines = source.splitlines(keepends=True) if split else source
        cell = {"cell_type": "code", "metadata": {"source": 1.50}, "outputs": [OUTPUT]}
        cells.append({**cell, "source": lines, "execution_count": 3})
    return {"metadata": {"kernelspec": {"language": language}}, "cells": cells, "nbformat": 4}


def jupyter(*sources, **options):
    return (json.dumps(notebook(*sources, **options), indent=1, ensure_ascii=False) + "\n").encode()


def fixed(cli, *sources):
    PATH.write_bytes(jupyter(*sources))
    assert cli("fix")[::2] == (0, "")
    return ["".join(cell["source"]) for cell in json.loads(PATH.read_bytes())["cells"][1:]]


SAVERS = {
    "jupyter": jupyter,
    "escaped, on one line": lambda *s: json.dumps(notebook(*s), separators=",:").encode(),
    "strings": lambda *s: jupyter(*s, split=False),
    "windows": lambda *s: b"\xef\xbb\xbf" + jupyter(*s).replace(b"\n", b"\r\n"),
    "crlf in cells": lambda *s: jupyter(*s).replace(b"\\n", b"\\r\\n"),
    "other spellings": lambda *s: jupyter(*s).replace(b"1.5", b"15e-1").replace(b"#", b"\\u0023"),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_only_the_sources_change(cli, save):
    PATH.write_bytes(save("import os\nimport torch", "", OLD))
    status, out, _ = cli("check")
    assert (status, out.partition(" ternary")[0]) == (1, "study.ipynb:cell 4:3:12")
    assert cli("fix")[0] == 0
    assert PATH.read_bytes() == save(f"import os\nimport torch\n{IMPORT}", "", NEW)
    assert cli("check")[0] == 0


def test_a_cell_of_one_line_grows(cli):
    PATH.write_bytes(jupyter("import torch", OLD))
    cli("fix")
    assert PATH.read_bytes() == jupyter(f"import torch\n{IMPORT}", NEW)


@pytest.mark.parametrize(
    "magic",
    [
        "%matplotlib inline",
        "%%time",
        "%%capture --no-stderr",
        "!echo it's (\\\n  fine",
        "files = !ls",
        "a, b = %env",
        "%timeit -n 3 step(x)  # quick",
        "torch.where?",
        "if True:\n    !ls",
        "rest = (7\n% 4)\ntext = '''\n%time\n'''\n!ls",
    ],
)
def test_magics_stay(cli, magic):
    old = [f"{magic}\nimport torch", f"{magic}\n{OLD}\n!ls"]
    first, second = fixed(cli, *old)
    assert first.removesuffix("  # noqa: E402") == f"{old[0]}\n{IMPORT}"
    assert second == f"{magic}\n{NEW}\n!ls"


@pytest.mark.parametrize(
    ("earlier", "above", "is_late"),
    [
        ("x = 1", "import os", False),
        ("x = 1", "%matplotlib inline", False),
        ("import os", "x = 1", True),
        ("import os", "files = !ls", True),
    ],
)
def test_the_import_is_late_only_within_its_cell(cli, earlier, above, is_late):
    cells = fixed(cli, earlier, f"{above}\nimport torch", OLD)
    assert cells[1] == f"{above}\nimport torch\n{IMPORT}" + "  # noqa: E402" * is_late


@pytest.mark.parametrize(
    "cell",
    [
        f"%%writefile model.py\nimport torch\n{OLD}",
        f"%%timeit\nimport torch\n{OLD.replace('step', 'timed')}",
        "%%bash\nfor f in *; do echo $f; done",
        "pip install torch",
        "x = (",
        "def other(x):\n    !echo {x}\n    return -x if x.sum() > 0 else x",
    ],
)
def test_what_is_not_plain_python_stays(cli, cell):
    assert fixed(cli, cell, "import torch", OLD) == [cell, f"import torch\n{IMPORT}", NEW]


@pytest.mark.parametrize(
    "magic",
    [
        *("", "%time ", "%%timeit\n", "%%timeit -n 3 fast = ", "fast = %time ", "%memit "),
        *("%time x = 1; fast = ", "%time for _ in range(2): fast = ", "%prun -s cumulative "),
    ],
)
def test_a_later_cell_may_script_a_function(cli, magic):
    cells = ["import torch", OLD, f"{magic}torch.jit.script(step)"]
    assert fixed(cli, *cells) == cells


def test_a_notebook_may_script_a_module_beside_it(cli):
    Path("model.py").write_text(source := f"import torch\n{OLD}\n")
    fixed(cli, "!ls\nimport torch, model", "torch.jit.script(model.step)")
    assert Path("model.py").read_text() == source


@pytest.mark.parametrize("path", [".", "STUDY.IPYNB"])
def test_the_extension_may_be_in_capitals(cli, path):
    Path("STUDY.IPYNB").write_bytes(jupyter("import torch", OLD))
    assert cli("check", path)[0] == 1


def test_an_empty_notebook_is_no_error(cli):
    PATH.touch()
    assert cli("check") == (0, "Nothing to fix in 1 file.\n", "")


def test_a_function_above_the_import_of_torch_has_its_own(cli):
    first, second = fixed(cli, OLD, "import torch")
    assert (f"    {IMPORT}\n" in first, second) == (True, "import torch")


def test_another_language_is_passed_over(cli):
    PATH.write_bytes(jupyter("import torch", OLD, language="julia"))
    assert cli("check") == (0, "Nothing to fix in 1 file.\n", "")


@pytest.mark.parametrize(
    "data, error",
    [
        (jupyter("import torch", "%time 1\ndef broken(:"), "cell 3:2:12 error .*syntax"),
        (jupyter("import torch", OLD)[:-9], r"\d+:\d+ error not a notebook"),
        (b'{"worksheets": ["torch"]}', "1:1 error the notebook predates nbformat 4"),
        (
            b'{"cells": [{"cell_type": "code", "source": ["torch", 1]}]}',
            "1:1 error .* cell 1 is not text",
        ),
        (jupyter("import torch").replace(b'"code"', b'"Code"'), "1:1 error .* the type 'Code'"),
        (b"[" * 100_000 + b"torch", "1:1 error not a notebook"),
        (jupyter("import torch")[:60], r"\d+:\d+ error not a notebook: .*cut short"),
        (b"\0" * 99, "1:1 error not a notebook: .*damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "1:1 error .*Git LFS pointer"),
        (jupyter("import torch").decode().encode("utf-16"), "1:1 error .*UTF-16"),
    ],
    ids=[
        *("syntax", "cut short", "old", "wrong source", "wrong type", "deep"),
        *("cut before torch", "zeroed", "pointer", "utf-16"),
    ],
)
@pytest.mark.parametrize("path", [".", PATH.name])
def test_a_bad_notebook_gets_one_line(cli, data, error, path):
    PATH.write_bytes(data)
    status, _, err = cli("fix", path)
    assert (status, PATH.read_bytes()) == (2, data)
    assert re.fullmatch(f"study.ipynb:{error}.*\n", err)
