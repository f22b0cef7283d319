import sys

import pytest
from torch._dynamo import symbolic_convert

from transpile.cli import main


def forget_modules():
    """Dynamo holds on to each module that it has imported, and tests use the same names again."""
    symbolic_convert._import_module.cache_clear()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty project. Gives its status, output and error output."""
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(line):
        forget_modules()
        with pytest.MonkeyPatch.context() as patch:  # A script takes these over.
            patch.setattr(sys, "argv", list(sys.argv))
            patch.setattr(sys, "path", list(sys.path))
            for name in {"__main__", "__mp_main__"} & sys.modules.keys():
                patch.setitem(sys.modules, name, sys.modules[name])
            status = main(line.split())
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        forget_modules()
        return status, *capsys.readouterr()

    return run
