import pytest
from support.projects import write

from transpile.codemod.files.discovery import discover
from transpile.codemod.torchscript.across_files import scripted_across

PACKAGE = {
    "src/lib/__init__.py": "from .net import Net\nfrom .ops import *\nfrom ._native import *",
    "src/lib/ops.py": "def leaf(x): return x\ndef fused(x): return leaf(x)\ndef free(x): return x",
    "src/lib/net.py": """
        from . import ops
        class Net:
            def forward(self, x): return ops.fused(x)
    """,
}
OPS = {"ops.py": {"fused", "leaf"}}
NET = OPS | {"net.py": {"Net", "Net.forward"}}


def scripted(root, files):
    write(root, {".git/HEAD": "", **PACKAGE, **files})
    return {path.name: names for path, names in scripted_across(discover([root])).items() if names}


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("export.py", "import lib\nlib.Net()", {}),
        ("export.py", "from lib.ops import fused\ntorch.jit.script(fused)", OPS),
        ("export.py", "import lib.ops as o\ntorch.jit.script(o.fused)", OPS),
        ("export.py", "from lib import fused as f\ntorch.jit.script(f)", OPS),
        ("export.py", "from lib import *\ntorch.jit.script(fused)", OPS),
        ("export.py", "from src.lib.ops import fused\ntorch.jit.script(fused)", OPS),
        ("export.py", "from other.ops import fused\ntorch.jit.script(fused)", {}),
        ("export.py", "from lib import missing\ntorch.jit.script(missing)", {}),
        ("export.py", "torch.jit.script(", {}),
        ("tests/test_net.py", "import lib\ndef test():\n m = lib.Net()\n torch.jit.script(m)", NET),
        ("src/lib/export.py", "from ops import fused\ntorch.jit.script(fused)", OPS),
        (
            "src/lib/sub/fast.py",
            "from ..ops import fused\n@torch.jit.script\ndef f(x): return fused(x)",
            OPS | {"fast.py": {"f"}},
        ),
    ],
)
def test_scripting_is_followed_through_imports(tmp_path, path, source, expected):
    assert scripted(tmp_path, {path: f"import torch\n{source}"}) == expected


def test_excluded_files_still_count_as_evidence(tmp_path):
    files = {
        "pyproject.toml": "[tool.transpile]\nexclude = ['tests']",
        "tests/test_net.py": "import lib, torch\ntorch.jit.script(lib.Net())",
    }
    assert scripted(tmp_path, files) == NET


@pytest.mark.parametrize(("pattern", "expected"), [("N*", NET), ("net.py::Net", NET), ("a::*", {})])
def test_keep_covers_what_the_kept_code_calls(tmp_path, pattern, expected):
    files = {"pyproject.toml": f"[tool.transpile]\nkeep = ['{pattern}']"}
    assert scripted(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("tail", "base_names"),
    [
        ("    __constants__ = []", set()),
        ("    pass\ntorch.jit.script(Leaf())", {"Middle", "Middle.save"}),
    ],
)
def test_a_hint_reaches_only_the_forward_of_an_imported_base(tmp_path, tail, base_names):
    files = {
        "middle.py": "import lib\nclass Middle(lib.Net):\n    def save(self): pass",
        "leaf.py": f"import torch\nfrom middle import Middle\nclass Leaf(Middle):\n{tail}",
    }
    names = scripted(tmp_path, files)
    assert names.get("middle.py", set()) == base_names
    assert "Net.forward" in names["net.py"] and names["ops.py"] == OPS["ops.py"]


@pytest.mark.parametrize(
    "binding",
    [
        "from lib.ops import fused as go",
        "from lib.ops import fused\ngo\t= fused",
        "from lib.ops import fused\nfor go in [fused]: pass",
        "from lib.ops import fused\n_, go = None, fused",
    ],
)
def test_a_name_is_followed_however_it_is_bound(tmp_path, binding):
    files = {"api.py": binding, "export.py": "import api, torch\ntorch.jit.script(api.go)"}
    assert scripted(tmp_path, files) == OPS


@pytest.mark.parametrize(("first", "expected"), [("near", {"back"}), ("far", set())])
def test_search_does_not_stray_far_outside_the_paths(tmp_path, first, expected):
    files = {
        "lib/__init__.py": "",
        "lib/far.py": "from .near import near\ndef far(x): return near(x)",
        "lib/near.py": "from .part.ops import back\ndef near(x): return back(x)",
        "lib/part/ops.py": "def back(x): return x",
        "lib/part/run.py": f"import torch\nfrom ..{first} import *\ntorch.jit.script({first})",
    }
    write(tmp_path, files)
    found = scripted_across(discover([tmp_path / "lib/part"]))
    assert found[tmp_path / "lib/part/ops.py"] == expected
