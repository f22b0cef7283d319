"""Small projects on disk, for the tests of the command line and the import hook."""

import os
import subprocess
import sys
from textwrap import dedent

STEP = """\
import torch


def step(x, y):
    if x.sum() > 0:
        z = x + y
    else:
        z = x * y
    return torch.relu(z)
"""


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())


def rewritten(root):
    """The files under `root` that now use the runtime."""
    return {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if b"from transpile import runtime" in path.read_bytes()
    }


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
