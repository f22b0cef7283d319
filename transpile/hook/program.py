"""`transpile run`: starts a script or module as `python` would, under the hook."""

from __future__ import annotations

import builtins
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from transpile.errors import UsageError
from transpile.hook.finder import activate, warn_of_missing
from transpile.hook.inheritance import Request
from transpile.hook.loader import RewritingLoader
from transpile.settings import SettingsFinder

_LAUNCHERS = ("torch.distributed.launch", "torch.distributed.run")


def run_program(
    target: str, arguments: Sequence[str], is_module: bool, requests: Sequence[Request]
) -> None:
    """Runs `target` as `__main__`, under these hooks. Whatever it raises passes through.

    `runpy` cannot do this: it compiles a script on its own, and takes `__main__` away while the
    program's threads and exit handlers may still pickle from it.
    """
    set_path(target, is_module)
    for request in requests:
        # A package may lie beside the script that a launcher starts.
        if request.program and target not in _LAUNCHERS:
            warn_of_missing(request.packages)
        activate(request)
    start(target, arguments, is_module, opt_ins_for_program(requests))


def opt_ins_for_program(requests: Sequence[Request]) -> tuple[str, ...] | None:
    """Those for the main script or module, or None if it is not to be rewritten."""
    return next((request.enable for request in reversed(requests) if request.program), None)


def set_path(target: str, is_module: bool) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        try:
            sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        except FileNotFoundError as error:
            raise UsageError("the working directory has been deleted") from error


def start(
    target: str, arguments: Sequence[str], is_module: bool, enable: Sequence[str] | None
) -> None:
    """`enable` holds the opt-in rules for `target`, or is None to run it as it is written."""
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    main, code = _module(target, enable) if is_module else _script(target, enable)
    if is_module:
        sys.argv[0] = main.__file__ or target
    vars(main).update(__name__="__main__", __builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # `multiprocessing` looks there for what children send back.
        sys.modules["__mp_main__"] = main
    exec(code, vars(main))


def import_again(target: str, is_module: bool, enable: Sequence[str]) -> None:
    """Runs the parent's program in a spawned child, rewritten, as `multiprocessing` names it."""
    main, code = _module(target, enable) if is_module else _script(target, enable)
    main.__name__ = "__mp_main__"
    sys.modules["__mp_main__"] = main
    exec(code, vars(main))
    sys.modules["__main__"] = main


def _script(path: str, enable: Sequence[str] | None) -> tuple[ModuleType, CodeType]:
    main = ModuleType("__main__")
    # Not normalised, since `link/..` is not the directory that holds the link.
    main.__file__ = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    vars(main).update(__cached__=None)
    try:
        if enable is None:
            main.__loader__ = loader = SourceFileLoader("__main__", main.__file__)
            return main, loader.source_to_code(loader.get_data(loader.path), loader.path)
        main.__loader__ = RewritingLoader("__main__", main.__file__, SettingsFinder(), enable)
        return main, _code(main.__loader__, "__main__")
    except OSError as error:
        raise UsageError(f"cannot run {path}: {error.strerror}") from error


def _module(name: str, enable: Sequence[str] | None) -> tuple[ModuleType, CodeType]:
    spec = _find(name)
    if spec.submodule_search_locations is not None:
        spec = _find(f"{name}.__main__")
    if enable is not None and type(spec.loader) is SourceFileLoader:
        spec.loader = RewritingLoader(spec.name, spec.loader.path, SettingsFinder(), enable)
    code = _code(spec.loader, spec.name)
    return importlib.util.module_from_spec(spec), code


def _find(name: str) -> ModuleSpec:
    if name == "__main__":  # That is transpile itself by now.
        raise UsageError("cannot run the module '__main__'; name its file")
    try:
        spec = None if name.startswith(".") else importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # A parent package exists, but one of its own imports failed.
        spec = None
    if spec is None:
        raise UsageError(f"no module named {name!r}")
    return spec


def _code(loader: object, name: str) -> CodeType:
    code = loader.get_code(name) if hasattr(loader, "get_code") else None
    if not isinstance(code, CodeType):
        raise UsageError(f"{name} has no Python code to run")
    return code
