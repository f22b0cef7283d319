"""Starts a child process under the hooks that `transpile.hook.inheritance` handed to it."""

from __future__ import annotations

import json
import sys
from multiprocessing import spawn
from typing import Any

from transpile.errors import UsageError
from transpile.hook import inheritance, program
from transpile.hook.finder import Hook, activate
from transpile.hook.inheritance import Request


def prepare(data: dict[str, Any], requests: list[Request]) -> None:
    """Does the work of `multiprocessing.spawn.prepare`, which ends by importing the program."""
    hooks = list(map(activate, requests))
    name, path = data.get("init_main_from_name"), data.get("init_main_from_path")
    enable = program.opt_ins_for_program(requests)
    # A package's __main__.py seldom guards its code, so `multiprocessing` does not run it again.
    if enable is not None and (name or path) and not f".{name}".endswith(".__main__"):
        spawn.prepare({key: data[key] for key in data if not key.startswith("init_main_")})
        program.import_again(name or data["init_main_from_path"], bool(name), enable)
    else:
        spawn.prepare(data)
    _drop_repeated(hooks, requests)


def _drop_repeated(hooks: list[Hook], requests: list[Request]) -> None:
    """Where the program has just installed a hook again, its own handle must be able to end it."""
    repeated = inheritance.requests()[len(requests) :]
    for hook, request in zip(hooks, requests, strict=True):
        if request in repeated:
            repeated.remove(request)
            hook.uninstall()


def _work(encoded: str, *words: str) -> None:
    """Runs a worker of torchrun. `words` are what it would have given to Python."""
    requests = [Request(tuple(p), tuple(e), *flags) for p, e, *flags in json.loads(encoded)]
    is_module = words[0] == "-m"
    target, *arguments = words[is_module:]
    try:
        program.run_program(target, arguments, is_module, requests)
    except UsageError as error:
        sys.exit(f"transpile: {error}")


if __name__ == "__main__":
    _work(*sys.argv[1:])
