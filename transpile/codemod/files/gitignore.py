"""Asks `git check-ignore` which paths are ignored.

git is given an empty repository in place of the project's, whose configuration could name
programs for it to run.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path


class GitIgnore(ExitStack):
    """The patterns at and below `top`. Paths are absolute, and pass through no link."""

    def __init__(self, top: Path) -> None:
        super().__init__()
        self._top, self._exclude = top, top / ".git" / "info" / "exclude"
        self._has_patterns = {top: any(map(os.path.isfile, (top / ".gitignore", self._exclude)))}

    def ignores(self, path: Path) -> bool:
        """Raises OSError if there are patterns, and git cannot be run."""
        if path == self._top or not self._is_under_patterns(path.parent):
            return False
        assert self._git.stdin and self._git.stdout
        self._git.stdin.write(os.fsencode(path) + b"\0")
        answer = b""
        while answer.count(b"\0") < 4:  # The file, line and pattern that decide, and the path.
            if not (part := self._git.stdout.read(4096)):
                raise OSError(f"git check-ignore failed on {path}")
            answer += part
        pattern = answer.split(b"\0")[2]
        return bool(pattern) and not pattern.startswith(b"!")

    def _is_under_patterns(self, directory: Path) -> bool:
        if directory not in self._has_patterns:
            has_own = os.path.isfile(directory / ".gitignore")
            self._has_patterns[directory] = has_own or self._is_under_patterns(directory.parent)
        return self._has_patterns[directory]

    @cached_property
    def _git(self) -> subprocess.Popen[bytes]:
        os.environ["NoDefaultCurrentDirectoryInExePath"] = "1"  # noqa: SIM112 (for Windows)
        # Under a git hook, such variables point to the project's repository.
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        git = ["git", f"--git-dir={self.enter_context(tempfile.TemporaryDirectory())}"]
        try:
            subprocess.run([*git, "init", "--template="], env=env, capture_output=True)
        except FileNotFoundError:
            raise OSError("reading .gitignore needs git; install it, or name the files") from None
        git += [f"--work-tree={self._top}", "-c", f"core.excludesFile={self._exclude}"]
        git += ["check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching"]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        return self.enter_context(
            subprocess.Popen(
                git, bufsize=0, stdin=pipe, stdout=pipe, stderr=nowhere, cwd=self._top, env=env
            )
        )


def top_of(directory: Path) -> Path:
    """The repository around `directory` or, outside one, the project."""
    lineage = [directory, *directory.parents]
    markers = (up / name for name in (".git", "pyproject.toml") for up in lineage)
    return next((marker.parent for marker in markers if os.path.exists(marker)), directory)
