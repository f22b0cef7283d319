"""`transpile.install` and `patch_torch`: a meta path finder that swaps the loaders of modules."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import threading
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from transpile.hook import inheritance
from transpile.hook.inheritance import Request
from transpile.hook.loader import RewritingLoader, checked_opt_ins
from transpile.settings import SettingsFinder

# Rewritten code imports these two, so they must be complete before any of it runs.
_RESERVED = frozenset({"torch", "transpile"})
_TEST_FILE = re.compile(r"(test_.*|.*_test|conftest)\.py")
_NAMES_SHOWN = 5


def install(*packages: str, enable: Collection[str] = ()) -> Hook:
    """Rewrites the named packages or modules, with their submodules, as they are imported.

    No file changes. Call it before they are imported. The handle that it returns has an
    `uninstall()` method, and is a context manager. `enable` names opt-in rules to turn on, beside
    those in the settings. Children that `multiprocessing` or torchrun starts inherit the hook.
    """
    if not packages:
        raise TypeError("name at least one package to rewrite")
    request = checked_request(packages, enable)
    warn_of_missing(packages)
    return activate(request)


def patch_torch(*, enable: Collection[str] = ()) -> Hook:
    """Makes every later `torch.compile` and `Module.compile` in the process `transpile.compile`.

    It may be called before torch is imported. The handle is like that of `install`, and children
    inherit the patch as they do the hook. `enable` names opt-in rules to turn on.
    """
    return activate(checked_request((), enable)._replace(patches_torch=True))


def checked_request(packages: Sequence[str], enable: Collection[str]) -> Request:
    for name in packages:
        _check_name(name)
    return Request(tuple(packages), checked_opt_ins(enable))


def warn_of_missing(packages: Sequence[str]) -> None:
    for top in sorted({name.partition(".")[0] for name in packages}):
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            warnings.warn(f"transpile cannot find a package named {top!r}", RuntimeWarning, 3)


def activate(request: Request) -> Hook:
    """Installs a hook for a request that this process, or its parent, has checked."""
    finder = Finder(request)
    if report := finder.already_imported():
        warnings.warn(report, RuntimeWarning, 3)
    return Hook(finder)


class Hook:
    """An installed import hook, or patch of `torch.compile`."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        sys.meta_path.insert(0, finder)
        inheritance.refresh()

    def uninstall(self) -> None:
        """Ends it, here and in later children. What is loaded or compiled stays as it is."""
        with suppress(ValueError):
            sys.meta_path.remove(self._finder)
        inheritance.refresh()

    def __enter__(self) -> Hook:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


class Finder(inheritance.Heritable):
    """Lets the other finders locate a module, and then swaps its loader."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._prefixes = tuple(f"{name}." for name in request.packages)
        self._patched = inheritance.SPAWNERS.union(["torch"] * request.patches_torch)
        self._settings = SettingsFinder()
        self._searching: set[tuple[int, str]] = set()
        self._reported: set[tuple[str, type]] = set()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another finder that delegates as this one does will ask for the same module again.
        search = (threading.get_ident(), fullname)
        is_wanted = self._covers(fullname) or fullname in self._patched
        if not is_wanted or search in self._searching:
            return None
        self._searching.add(search)
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (
                    spec := finder.find_spec(fullname, path, target)
                ):
                    self._adopt(spec)
                    return spec
            return None
        finally:
            self._searching.remove(search)

    def already_imported(self) -> str | None:
        """A message about the modules that this finder comes too late for, if there are any."""
        names = sorted(
            name
            for name, module in sys.modules.copy().items()
            if self._covers(name) and _was_missed(getattr(module, "__spec__", None))
        )
        if not names:
            return None
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return (
            "transpile cannot rewrite modules that are already imported: "
            f"{', '.join(names[:_NAMES_SHOWN])}{more}. Install the hook before importing them."
        )

    def _covers(self, module: str) -> bool:
        return f"{module}.".startswith(self._prefixes)

    def _adopt(self, spec: ModuleSpec) -> None:
        loader = spec.loader
        if loader and spec.name in self._patched:
            spec.loader = inheritance.RefreshingLoader(spec, loader)
        elif type(loader) is SourceFileLoader:
            enable = self.request.enable
            spec.loader = RewritingLoader(loader.name, loader.path, self._settings, enable)
        elif _was_missed(spec) and not _TEST_FILE.fullmatch(os.path.basename(spec.origin or "")):
            # Replacing another loader would drop whatever it does. pytest's, on tests, is expected.
            subject = (spec.name.partition(".")[0], type(loader))
            if subject not in self._reported:
                self._reported.add(subject)
                message = (
                    f"transpile left {spec.name} unchanged, like all of {subject[0]} "
                    f"that {type(loader).__name__} loads"
                )
                warnings.warn_explicit(message, RuntimeWarning, spec.origin or "", 1, spec.name)


def _was_missed(spec: ModuleSpec | None) -> bool:
    """Whether `spec` has Python source that does not pass through the hook."""
    if spec is None or isinstance(spec.loader, RewritingLoader):
        return False
    return (spec.origin or "").endswith(".py")


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a package is named by a string, not by {type(name).__name__}")
    if not re.fullmatch(r"\w[\w-]*(\.\w[\w-]*)*", name) or name.endswith(".py"):
        raise ValueError(f"{name!r} is not a name that can be imported, such as 'models.vision'")
    if (top := name.partition(".")[0]) in _RESERVED:
        raise ValueError(f"{top} cannot be rewritten on import: rewritten code depends on it")
