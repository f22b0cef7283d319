"""A file of a package gets the same verdict alone as with the rest of the package."""

from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import write

STEP = "import torch\ndef step(x):\n    return -x if x.sum() > 0 else x\n"
HINT = "import torch\ndef hinted(x):\n    return x if torch.jit.is_scripting() else -x"
HINTS = {f"lib/hint{n}.py": HINT for n in range(3)}
SCRIPTS = "import torch\nfrom .ops.steps import step\nfast = torch.jit.script(step)"
PACKAGE = {"lib/__init__.py": "", "lib/ops/__init__.py": "", "lib/ops/steps.py": STEP}


@pytest.mark.parametrize("path", [".", "lib/ops", "lib/ops/steps.py"])
@pytest.mark.parametrize(
    "files, is_kept",
    [
        ({}, False),
        (HINTS, True),
        (HINTS | {"lib/hint0.py": "'torch.jit.is_scripting()'"}, False),
        (HINTS | {f"lib/empty{n}.py": "" for n in range(300)}, False),
        (HINTS | {"pyproject.toml": "[tool.transpile]\nscriptable = false"}, False),
        ({"lib/fast.py": SCRIPTS}, True),
    ],
)
def test_the_rest_of_the_package_counts(cli, path, files, is_kept):
    write(Path(), PACKAGE | files)
    assert cli("fix", path)[0] == 0
    assert ("_rt" not in Path("lib/ops/steps.py").read_text()) == is_kept


@pytest.mark.parametrize("files", [HINTS, {"lib/fast.py": SCRIPTS}])
def test_the_cache_follows_the_rest_of_the_package(cli, files):
    write(Path(), PACKAGE)
    assert cli("check", "lib/ops/steps.py")[0] == 1
    write(Path(), files)
    assert cli("check", "lib/ops/steps.py")[0] == 0


def test_the_rest_of_the_package_is_not_rewritten(cli):
    other = f"{SCRIPTS}\n{STEP.replace('step', 'other')}"
    write(Path(), PACKAGE | {"lib/fast.py": other})
    before = Path("lib/fast.py").read_text()
    assert cli("fix", "lib/ops/steps.py")[:2] == (0, "Nothing to fix in 1 file.\n")
    assert Path("lib/fast.py").read_text() == before


@pytest.mark.parametrize("compiler", ["jit.interface", "jit._overload", "_jit_internal._overload"])
def test_every_way_to_script_counts(cli, compiler):
    write(Path(), PACKAGE | {"lib/fast.py": SCRIPTS.replace("jit.script", compiler)})
    assert cli("check", "lib/ops/steps.py")[0] == 0
