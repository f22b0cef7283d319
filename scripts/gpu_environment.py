"""An interpreter that has this checkout and the machine's own torch, made without a network."""

from __future__ import annotations

import site
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build" / "wheels"
_IS_READY = (
    "import sys, black, dulwich, libcst, pathspec, platformdirs, pytest, transpile.rules\n"
    "sys.exit(not transpile.rules.__file__.startswith(sys.argv[1]))"
)


def has_cuda() -> bool:
    """Asks another process, so that this one holds nothing on the device."""
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question], capture_output=True).returncode == 0


def download_wheels(python_version: str) -> None:
    """For Linux on x86-64. pip installs only those that the machine lacks."""
    target = ["--python-version", python_version, "--only-binary", ":all:"]
    for platform in ("manylinux_2_28_x86_64", "manylinux2014_x86_64"):
        target += ["--platform", platform]
    wanted = [
        "black",
        "dulwich",
        "libcst",
        "pathspec",
        "platformdirs",
        "shtab",
        "pytest",
        "setuptools",
    ]
    _pip(sys.executable, "download", "--dest", str(WHEELS), *target, *wanted)


def interpreter(folder: Path) -> str:
    if _is_ready(sys.executable):
        return sys.executable
    python = str(folder / "venv" / "bin" / "python")
    if not (Path(python).exists() and _is_ready(python)):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        # Unlike --system-site-packages, this also works if torch is in a virtual environment.
        packages = next(folder.glob("venv/lib/python*/site-packages"))
        inherited = [*site.getsitepackages(), site.getusersitepackages()]
        (packages / "inherited.pth").write_text("".join(f"{path}\n" for path in inherited))
        offline = ["install", "--no-index", "--find-links", str(WHEELS)]
        _pip(python, *offline, "pytest", "setuptools>=70.1")
        _pip(python, *offline, "--no-build-isolation", "--editable", str(ROOT))
    return python


def _is_ready(python: str) -> bool:
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [python, "-c", _IS_READY, str(ROOT)]
        return subprocess.run(command, cwd=elsewhere, capture_output=True).returncode == 0


def _pip(python: str, *arguments: str) -> None:
    options = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([python, "-m", "pip", *arguments, *options], check=True)
