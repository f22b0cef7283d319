"""A script that imports, scripts or doctests one copy of a library, in a process of its own.

It reads a task and its subjects as JSON, and writes the errors to a file.
"""

from __future__ import annotations

import doctest
import importlib
import inspect
import json
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

Attempts = Iterator[tuple[str, Callable[[], object]]]
_SECONDS = 120
_SECONDS_TO_BUILD = 1
_SECONDS_TO_SCRIPT = 10
_ARGUMENTS = {"bool": False, "float": 0.5, "int": 4}


def imports(module: str) -> Attempts:
    yield module, partial(_import, module)


def scripts(subject: str) -> Attempts:
    """A function, or a class with those of its subclasses that the library defines."""
    import torch

    module, _, name = subject.partition(":")
    try:
        found = getattr(_import(module), name)
    except Exception:  # The check of imports reports that.
        return
    if not (inspect.isclass(found) and issubclass(found, torch.nn.Module)):
        yield subject, partial(torch.jit.script, found)
        return
    family = [found]
    for member in family:
        family += [child for child in member.__subclasses__() if child not in family]
        yield f"{member.__module__}:{member.__name__}", partial(_script_instance, member)


def doctests(module: str) -> Attempts:
    try:
        tests = doctest.DocTestFinder().find(_import(module))
    except Exception:
        return
    yield from ((test.name, partial(_run_doctest, test)) for test in tests if test.examples)


def _import(name: str) -> ModuleType:
    module = importlib.import_module(name)
    home = Path(sys.modules[name.partition(".")[0]].__path__[0])
    if home.parent != Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]):
        raise ImportError(f"{name} came from {home}, and not from the copy")
    return module


def _script_instance(kind: type) -> None:
    """Required arguments get a small value of their annotated type, or else a small integer."""
    import torch

    required = {
        name: _ARGUMENTS.get(getattr(each.annotation, "__name__", str(each.annotation)), 4)
        for name, each in inspect.signature(kind).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    # Some defaults make a billion parameters, or thousands of submodules.
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_TO_BUILD)
    with torch.device("meta"):
        instance = kind(**required)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_TO_SCRIPT)
    torch.jit.script(instance)


def _run_doctest(test: doctest.DocTest) -> None:
    random.seed(42)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(42)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    report: list[str] = []
    if doctest.DocTestRunner(optionflags=flags).run(test, out=report.append).failed:
        raise AssertionError(report[0].strip().splitlines()[-1])


def _stay_offline(event: str, arguments: tuple[Any, ...]) -> None:
    """Some examples and constructors download weights."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise RuntimeError("the ecosystem check runs offline")


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError("it took too much CPU time")


def _error_of(attempt: Callable[[], object]) -> str:
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    try:
        attempt()
    except (Exception, SystemExit) as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return ""


def main() -> None:
    task, subjects = json.load(sys.stdin)
    output = Path(sys.argv.pop())
    warnings.simplefilter("ignore")
    sys.addaudithook(_stay_offline)
    signal.signal(signal.SIGVTALRM, _give_up)
    attempts = {"imports": imports, "scripts": scripts, "doctests": doctests}[task]
    errors = {
        subject: {name: _error_of(attempt) for name, attempt in attempts(subject)}
        for subject in subjects
    }
    output.write_text(json.dumps(errors))


if __name__ == "__main__":
    main()
