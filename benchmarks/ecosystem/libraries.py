"""The libraries under test, and the copies of them that `fix` works on."""

from __future__ import annotations

import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TORCH = "2.13.0"


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    line_length: int
    parts: tuple[str, ...] = ()
    """The subpackages to rewrite. By default, the whole package."""
    doctests: tuple[str, ...] = ()
    """The packages whose doctests are run."""
    is_scriptable: bool = True
    """Whether it supports TorchScript. If not, only what it scripts itself must still compile."""

    @property
    def folders(self) -> list[str]:
        return [f"{self.name}/{part}" for part in self.parts] or [self.name]


_KORNIA = ("color", "enhance", "filters", "geometry", "losses", "metrics", "morphology")
LIBRARIES = (
    Library("transformers", "5.17.0", 119, is_scriptable=False),
    Library("diffusers", "0.43.0", 119, is_scriptable=False),
    Library("kornia", "0.9.2", 120, doctests=tuple(f"kornia.{part}" for part in _KORNIA)),
    Library("torchmetrics", "1.9.0", 120, doctests=("torchmetrics",)),
    Library("monai", "1.6.2", 120),
    Library("torch_geometric", "2.8.1", 79),
    Library("torch", TORCH, 88, parts=("nn", "optim", "distributions")),
)
# Beyond these, they need only what the project's own tests do.
_DEPENDENCIES = """
    certifi==2026.10.19.post1 charset_normalizer==3.5.3 einops==0.8.2 idna==3.22
    importlib_metadata==10.2.0 kornia_rs==0.2.0 lightning-utilities==0.15.3 pillow==13.0.0
    psutil==7.2.2 pyparsing==3.3.4 requests==2.34.2 urllib3==2.8.1 xxhash==4.1.0 zipp==4.1.2
"""


@dataclass(frozen=True)
class Copies:
    """Two folders for `sys.path`, each with the library in it."""

    library: Library
    before: Path
    after: Path
    packages: Path
    """Where its dependencies are."""

    def files(self) -> list[str]:
        folders = (self.before / folder for folder in self.library.folders)
        found = (path for folder in folders for path in folder.rglob("*.py"))
        return sorted(path.relative_to(self.before).as_posix() for path in found)

    def rewritten(self) -> list[str]:
        return [
            file
            for file in self.files()
            if (self.before / file).read_bytes() != (self.after / file).read_bytes()
        ]


def install(cache: Path) -> Path:
    """The folder with the pinned packages. torch is not among them: the running one is copied."""
    pins = [f"{each.name}=={each.version}" for each in LIBRARIES if each.name != "torch"]
    pins += _DEPENDENCIES.split()
    key = hashlib.sha256(repr((pins, sys.version)).encode()).hexdigest()[:12]
    folder = cache / key / "packages"
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", str(partial), *pins], check=True)
        partial.rename(folder)
    return folder


def copies_of(library: Library, packages: Path, *, fresh: bool = True) -> Copies:
    """Makes both copies. Unless `fresh` is set, the one that a run has rewritten stays."""
    home = packages.parent / library.name
    copies = Copies(library, home / "before", home / "after", packages)
    if not copies.before.exists():
        shutil.rmtree(partial := home / "partial", ignore_errors=True)
        _copy(library, _installed(library, packages), partial)
        partial.rename(copies.before)
    if fresh or not copies.after.exists():
        shutil.rmtree(copies.after, ignore_errors=True)
        shutil.copytree(copies.before, copies.after, symlinks=True)
        settings = f"[tool.ruff]\nline-length = {library.line_length}\n"
        (copies.after / "pyproject.toml").write_text(settings)
    return copies


def _installed(library: Library, packages: Path) -> Path:
    if library.name != "torch":
        return packages / library.name
    torch = importlib.metadata.distribution("torch")
    if torch.version.partition("+")[0] != library.version:
        raise SystemExit(f"this needs torch {library.version}, and {torch.version} is installed")
    return Path(str(torch.locate_file("torch")))


def _copy(library: Library, source: Path, root: Path) -> None:
    package = root / library.name
    if library.parts:
        package.mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name in library.parts:
                shutil.copytree(entry, package / entry.name)
            else:
                (package / entry.name).symlink_to(entry)
    else:
        shutil.copytree(source, package)
