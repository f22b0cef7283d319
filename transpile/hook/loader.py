"""A source loader that rewrites a module, and caches its code object."""

from __future__ import annotations

import hashlib
import marshal
import sys
import threading
import warnings
from collections.abc import Collection
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from transpile.cache import Entry
from transpile.findings import RewriteError
from transpile.gc_tuning import rare_collections
from transpile.settings import SettingsError, SettingsFinder


class _Thread(threading.local):
    # Per thread, and no lock: one held across the engine's imports could deadlock with Python's.
    is_rewriting = False


_thread = _Thread()


def checked_opt_ins(enable: Collection[str]) -> tuple[str, ...]:
    """Raises ValueError for a wrong name now, where a loader could only warn at each import."""
    if enable:
        from transpile.engine.registry import check_enable

        check_enable(enable)
    return tuple(enable)


class RewritingLoader(SourceFileLoader):
    """Differs from Python's loader only in the code that it returns.

    It overrides `get_code` and not `source_to_code`, whose result would be saved as a .pyc file.
    """

    def __init__(
        self, fullname: str, path: str, settings: SettingsFinder, enable: Collection[str] = ()
    ) -> None:
        super().__init__(fullname, path)
        self._settings, self._enable = settings, enable

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if b"torch" not in source:
            return self._original(fullname, source)
        try:
            code = self._rewritten(source)
        except RewriteError as error:
            fault = f"{self.path}:{error}"
        except SettingsError as error:
            fault = str(error)
        except Exception as error:  # Code that ran without the hook must run with it.
            fault = f"{type(error).__name__}: {error}"
        else:
            return code or self._original(fullname, source)
        code = self._original(fullname, source)  # A syntax error needs no warning beside it.
        message = f"transpile left {fullname} unchanged: {fault}"
        warnings.warn_explicit(message, RuntimeWarning, self.path, 1, module=fullname)
        return code

    def _original(self, fullname: str, source: bytes) -> CodeType | None:
        if fullname == "__main__":  # Python keeps no .pyc for a script.
            return compile(source, self.path, "exec", dont_inherit=True)
        return super().get_code(fullname)

    def _rewritten(self, source: bytes) -> CodeType | None:
        """None if there is nothing to rewrite."""
        if _thread.is_rewriting:
            raise ImportError("the rewriter itself imports this module")
        _thread.is_rewriting = True
        try:
            settings = self._settings.for_path(Path(self.path))
            if settings.excludes(Path(self.path)):
                return None
            ignore, keep = settings.ignore, settings.kept(Path(self.path))
            enable = tuple(sorted({*settings.enable, *self._enable}))
            key = (ignore, keep, enable, hashlib.sha256(source).digest())
            entry = Entry("modules", (self.path, sys.flags.optimize), key)
            code: CodeType | None
            if payload := entry.load():
                code = marshal.loads(payload)
            else:
                with rare_collections():
                    code = self._compile(decode_source(source), ignore, keep, enable)
                entry.store(marshal.dumps(code))
            return code
        finally:
            _thread.is_rewriting = False

    def _compile(
        self, text: str, ignore: tuple[str, ...], keep: tuple[str, ...], enable: tuple[str, ...]
    ) -> CodeType | None:
        # Only a cache miss pays for the engine.
        from transpile.analysis.evidence import Guessed
        from transpile.engine.module import rewrite_module
        from transpile.engine.registry import select_rules

        result = rewrite_module(text, select_rules(ignore, enable), False, None, keep, Guessed())
        if result.code == text:
            return None
        # The tree carries the original positions, which tracebacks and `inspect` look up on disk.
        return compile(result._tree(), self.path, "exec", dont_inherit=True)
