"""Passes this process's hooks to the children of `multiprocessing`, and to other ranks.

The environment would reach every subprocess, and needs a .pth file to be read in time. So the one
function that starts each kind of child is monkey-patched while a hook is installed. The other
end is `transpile.hook.child`.
"""

from __future__ import annotations

import functools
import importlib
import json
import operator
import os
import shutil
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from transpile.hook import torch_patch

_CHILD = "transpile.hook.child"
_SPAWN = "multiprocessing.spawn"
_TORCHRUN = "torch.distributed.elastic.multiprocessing.subprocess_handler.handlers"
SPAWNERS = frozenset({_SPAWN, _TORCHRUN})
"""The modules that start children."""


class Request(NamedTuple):
    """What one hook rewrites."""

    packages: tuple[str, ...]
    enable: tuple[str, ...]
    program: bool = False
    """Whether the main script or module is rewritten too, as under `transpile run`."""
    patches_torch: bool = False


class Heritable:
    """A finder on `sys.meta_path` that children get too."""

    request: Request


def requests() -> list[Request]:
    """Those of the installed hooks, oldest first."""
    return [finder.request for finder in sys.meta_path[::-1] if isinstance(finder, Heritable)]


def refresh() -> None:
    """Wraps the spawners that are loaded, or restores them if no hook is left. So with torch."""
    torch_patch.refresh(_opt_ins_for_torch)
    # Any other program installs its hooks again by itself.
    is_under_run = any(request.program for request in requests())
    for owner, name, wrapper, is_wanted in (
        (sys.modules.get(_SPAWN), "get_preparation_data", _prepare_spawn, requests()),
        (sys.modules.get(_TORCHRUN), "SubprocessHandler", _start_worker, requests()),
        (subprocess.Popen, "__init__", _start_again, is_under_run),
    ):
        current = getattr(owner, name, None)
        if isinstance(current, _Wrapped):
            if not is_wanted:
                setattr(owner, name, current.args[0])
        elif current and is_wanted:
            setattr(owner, name, _Wrapped(wrapper, current))


def _opt_ins_for_torch() -> tuple[str, ...] | None:
    return next((one.enable for one in reversed(requests()) if one.patches_torch), None)


class _Wrapped(functools.partial[Any]):
    """A spawner's wrapper, with the original as its first argument."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class RefreshingLoader(Loader):
    """Loads a module with its own loader and then patches it, so that none is imported early."""

    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        refresh()


def _prepare_spawn(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    data = original(name)
    if not requests():  # Someone else has wrapped this wrapper, so it could not be removed.
        return data
    if name == "ignore":  # The fork server has no hook, so it must not import the program.
        data.pop("init_main_from_path", None)
    return _Preparation(data)


class _Preparation(dict[str, Any]):
    """The first thing that a child unpickles, before it imports any of the program."""

    def __reduce__(self) -> tuple[object, ...]:
        # The child may need this process's `sys.path` to find transpile.
        set_path = _Call(sys.modules[_SPAWN].prepare, {"sys_path": self.get("sys_path", sys.path)})
        prepare = operator.methodcaller("prepare", dict(self), requests())
        start = _Call(prepare, _Call(importlib.import_module, _CHILD))
        # The result is the empty dict, which leaves `multiprocessing` nothing more to prepare.
        return operator.getitem, ((set_path, start, {}), -1)


class _Call:
    """A call that is made by unpickling."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def _start_worker(
    original: Callable[..., object],
    entrypoint: str,
    args: tuple[object, ...],
    *rest: object,
    **options: object,
) -> object:
    if requests():
        words = list(map(str, args))
        if _is_this_python(entrypoint) and _is_source(_program(words)):
            args = _under_hooks(words)
        else:
            message = (
                f"transpile cannot pass its hook on to `{' '.join([entrypoint, *words])}`, which "
                f"is not a script or module run by {sys.executable}. Install the hook there."
            )
            warnings.warn(message, RuntimeWarning, 2)
    return original(entrypoint, args, *rest, **options)


def _start_again(
    original: Callable[..., None], process: object, args: Any, *rest: object, **options: object
) -> None:
    """A launcher inside the program makes the other ranks by running the program again."""
    is_plain = not (rest or options.get("shell") or options.get("executable"))
    if is_plain and isinstance(args, list | tuple) and len(args) > 1:
        python, *words = map(os.fsdecode, args)
        if _is_main(_program(words), options.get("cwd")) and _is_this_python(python):
            args = [python, *_under_hooks(words)]
    original(process, args, *rest, **options)


def _program(words: list[str]) -> list[str]:
    return words[words[:1] == ["-u"] :]


def _under_hooks(words: list[str]) -> tuple[str, ...]:
    program = _program(words)
    return *words[: -len(program)], "-m", _CHILD, json.dumps(requests()), *program


def _is_main(program: list[str], folder: Any) -> bool:
    main = sys.modules["__main__"]
    if program[:1] == ["-m"]:
        name = getattr(main.__spec__, "name", "")
        return program[1:2] in ([name], [name.removesuffix(".__main__")])
    script = os.path.join(os.fsdecode(folder or ""), *program[:1])
    return os.path.realpath(script) == os.path.realpath(getattr(main, "__file__", os.devnull))


def _is_this_python(command: str) -> bool:
    """Another environment may link to the same interpreter, and still lack transpile."""
    path = os.path.abspath(shutil.which(command) or command)
    is_beside = os.path.dirname(path) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(path) == os.path.realpath(sys.executable)


def _is_source(program: list[str]) -> bool:
    if program[:1] == ["-m"]:
        return len(program) > 1
    script = program[0] if program else ""
    return os.path.isfile(script) and not (script.endswith(".pyc") or zipfile.is_zipfile(script))
