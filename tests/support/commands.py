"""The `cli` fixture, which runs the command in this process."""

import io
import sys

import pytest

from transpile.cli import main


@pytest.fixture(autouse=True)
def cli(tmp_path, monkeypatch, capsysbinary):
    """Runs the command in a new project, and returns its status, output and error output."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(arguments)
        return status, *(data.decode() for data in capsysbinary.readouterr())

    return run
