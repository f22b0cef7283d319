"""A function that only loading, reporting or driving code reaches is not worth an edit."""

from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import rewritten, write

SIGN = "import torch\ndef signed(x):\n    return -x if x.sum() > 0 else x\n"
IMPORT = "import torch\nfrom .signs import signed\n"
SAVES = f"{IMPORT}def save(x):\n    torch.save(signed(x), 'x.pt')\n"
PACKAGE = {"lib/__init__.py": "", "lib/signs.py": SIGN, "lib/storage.py": SAVES}
FORWARD = "class Net(torch.nn.Module):\n    def forward(self, x):\n        return {}\n"
METHOD = """\
import torch
class Net(torch.nn.Module):
    def {}(self, x){}:
        return (-x if x.sum() > 0 else x).dim()
"""


def is_repaired(cli, files, path="."):
    write(Path(), files)
    assert cli("fix", path)[0] == 0
    assert cli("check", path)[0] == 0
    return "lib/signs.py" in rewritten(Path())


@pytest.mark.parametrize("path", [".", "lib", "lib/signs.py"])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"lib/storage.py": f"{IMPORT}def tidy(x):\n    signed(x)\ndef save(x):\n    tidy(x)"},
        {"lib/storage.py": "from . import signs\ndef save(x):\n    signs.signed(x)"},
        {"lib/a.py": f"{IMPORT}def _a(x):\n    _b(signed(x))\ndef _b(x):\n    _a(x)"},
        {"lib/a.py": "def f(x):\n    signed = x\n    return signed"},
        {"lib/a.py": '"""Uses signed."""\n# signed(x)'},
        {"tests/test_signs.py": "from lib.signs import signed\ndef test_it(x):\n    signed(x)"},
    ],
)
def test_a_function_that_only_hosts_reach_is_left(cli, files, path):
    assert not is_repaired(cli, PACKAGE | files, path)


@pytest.mark.parametrize("path", [".", "lib/signs.py"])
@pytest.mark.parametrize(
    "files",
    [
        {"lib/storage.py": ""},
        {"lib/net.py": IMPORT + FORWARD.format("signed(x)")},
        {"lib/net.py": f"{IMPORT}def tidy(x):\n    return signed(x)\n{FORWARD.format('tidy(x)')}"},
        {"lib/net.py": "from .signs import *\nimport torch\n" + FORWARD.format("signed(x)")},
        {"lib/net.py": "from .signs import signed as flipped"},
        {"lib/net.py": f"{IMPORT}def offered(x):\n    return signed(x)"},
        {"lib/net.py": f"{IMPORT}fast = torch.compile(signed)"},
        {"lib/net.py": f"{IMPORT}def load(net):\n    net.act = signed"},
        {"lib/net.py": "def load(signs):\n    return getattr(signs, 'signed')"},
        {"lib/net.py": f"{IMPORT}def load():\n    return torch.compile(lambda x: signed(x))"},
        {"lib/net.py": "import torch\nfrom . import storage\nfast = torch.compile(storage.save)"},
        {"lib/net.py": "import torch\nfast = torch.compile(model=storage.save)"},
        {"lib/net.py": f"{IMPORT}def load(net):\n    net.act = lambda x: signed(x)"},
        {"lib/net.py": f"{IMPORT}def load():\n    def hook(x):\n        signed(x)\n    add(hook)"},
        {"lib/net.py": "import torch\n" + FORWARD.format("storage.save(x)")},
        {"lib/net.py": "import torch\n@torch.compile\ndef run(x):\n    storage.save(x)"},
        {"lib/storage.py": SAVES.replace("def", "@torch._dynamo.optimize('eager')\ndef")},
        {"lib/__init__.py": "from .storage import *"},
        {"lib/__init__.py": "from .signs import *", "lib/signs.py": f"# no __all__\n{SIGN}"},
        {"lib/__init__.py": "from .signs import signed"},
        {"lib/__init__.py": "from .signs import *"},
        {"lib/signs.py": f"__all__ = ['signed']\n{SIGN}"},
        {"lib/signs.py": SIGN.replace("def", "@register\ndef")},
    ],
)
def test_a_function_that_may_be_compiled_is_repaired(cli, files, path):
    assert is_repaired(cli, PACKAGE | files, path)


@pytest.mark.parametrize(
    "files",
    [
        {"use.py": "from lib.signs import signed\ndef mine(x):\n    return signed(x)"},
        {"use.ipynb": '{"cells": [], "metadata": {"a": "signed"}, "nbformat": 4}'},
        {"lib/storage.py": "", "use.py": "from lib.signs import signed\ndef save(x):\n signed(x)"},
    ],
)
def test_other_code_under_the_paths_counts_as_a_user(cli, files):
    assert is_repaired(cli, PACKAGE | files)


def test_a_file_that_cannot_be_parsed_may_be_a_caller(cli):
    assert is_repaired(cli, PACKAGE | {"lib/a.py": "def broken(:\n    signed(x)"}, "lib/signs.py")


def test_a_name_may_have_other_bytes_in_another_encoding(cli):
    files = PACKAGE | {"lib/net.py": "# coding: latin-1\n" + IMPORT + FORWARD.format("signed(x)")}
    files = {name: text.replace("signed", "signé") for name, text in files.items()}
    assert is_repaired(cli, files | {"lib/net.py": files["lib/net.py"].encode("latin-1")})


@pytest.mark.parametrize("model", ["lib/a.py", "lib/z.py"])
def test_repairs_elsewhere_add_no_caller(cli, model):
    files = {name: text.replace("signed", "where") for name, text in PACKAGE.items()}
    files[model] = "import torch\n" + FORWARD.format("-x if x.sum() > 0 else x")
    assert not is_repaired(cli, files)
    assert rewritten(Path()) == {model}


def test_a_call_in_an_arm_is_a_call_of_its_function(cli):
    repaired = SAVES.replace("signed(x)", "_rt.where(x, lambda: signed(x), lambda: x)")
    repaired = f"from transpile import runtime as _rt\n{repaired}"
    assert not is_repaired(cli, PACKAGE | {"lib/storage.py": repaired})


@pytest.mark.parametrize("other, is_reached", [("presigned(x)", False), ("signs.signed(x)", True)])
def test_the_index_finds_what_a_scan_does(cli, monkeypatch, other, is_reached):
    monkeypatch.setattr("transpile.codemod.sources._SCANS_BEFORE_INDEX", 0)
    files = PACKAGE | {"lib/net.py": "import torch\n" + FORWARD.format(other)}
    assert is_repaired(cli, files) == is_reached


def test_scripts_are_not_searched(cli):
    assert is_repaired(cli, {"lib/signs.py": SIGN, "lib/storage.py": SAVES})


@pytest.mark.parametrize(
    "name, returns, is_offered",
    [("decode", "", True), ("decode", " -> int", False), ("_decode", "", False)],
)
def test_users_may_compile_what_a_model_offers(cli, name, returns, is_offered):
    files = {
        "lib/signs.py": METHOD.format(name, returns),
        "lib/storage.py": f"def save(net, x):\n    net.{name}(x)",
    }
    assert is_repaired(cli, PACKAGE | files) == is_offered


def test_the_refusal_names_a_caller_and_other_functions_are_repaired(cli):
    other = SIGN.replace("signed", "step")
    writer = f"{IMPORT}class Writer:\n    def put(self, x):\n        signed(x)"
    write(Path(), PACKAGE | {"lib/signs.py": SIGN + other, "lib/storage.py": writer})
    _, output, _ = cli("fix", "--show-refused")
    assert "signs.py:3:12 ternary refused: only uncompiled code reaches this" in output
    assert "`Writer.put`" in output
    text = Path("lib/signs.py").read_text()
    assert SIGN.removeprefix("import torch\n") in text
    assert text.count("_rt.where") == 1


def test_the_cache_follows_the_callers(cli):
    write(Path(), PACKAGE)
    assert [cli("check", "lib/signs.py")[0] for _ in range(2)] == [0, 0]
    write(Path(), {"lib/net.py": IMPORT + FORWARD.format("signed(x)")})
    assert [cli("check", "lib/signs.py")[0] for _ in range(2)] == [1, 1]
    Path("lib/net.py").unlink()
    assert cli("check", "lib/signs.py")[0] == 0
