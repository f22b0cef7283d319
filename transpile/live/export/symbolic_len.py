"""Lets `len` give a size that depends on data, where Python's own demands an int."""

from __future__ import annotations

import builtins
import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from transpile.live._dynamo import unbacked
from transpile.live.export import model_lines


class SymbolicLen:
    """It hides the builtin in the modules that need it, while export traces."""

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, Any]] = {}

    def learn(self, error: BaseException) -> bool:
        """Whether `error` may come from `len`, in a module that still has the builtin."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for caller, callee in zip(frames, frames[1:], strict=False):
            if callee.f_code.co_name == "__index__" and model_lines.is_of_model(caller):
                namespace = caller.f_globals
                is_new = "len" not in namespace and id(namespace) not in self._namespaces
                if is_new and "len" in caller.f_code.co_names:
                    self._namespaces[id(namespace)] = namespace
                    return True
        return False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        for namespace in self._namespaces.values():
            namespace["len"] = _len
        try:
            yield
        finally:
            for namespace in self._namespaces.values():
                del namespace["len"]


def _len(sized: Any, /) -> Any:
    if not torch.compiler.is_dynamo_compiling() and torch.is_tensor(sized):
        is_plain = type(sized).__len__ is torch.Tensor.__len__
        if is_plain and unbacked.symbols_in(sized.shape[:1]):
            return sized.shape[0]
    return builtins.len(sized)
