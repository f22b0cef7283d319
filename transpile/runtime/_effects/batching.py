"""Runs a batch of guards and messages in order, with rollback.

If one raises, it rolls back what the graph has done since: writes in place and random draws.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from transpile.runtime._devices.host_reads import Flags, Reader
from transpile.runtime._effects.message_values import Inputs
from transpile.runtime._graph.saved_state import State
from transpile.runtime._private import nodes
from transpile.runtime._private.backend_chain import Compiled

_ROLLBACK = "_transpile_rollback"


class Inexact(Exception):
    """The graph has met a value for which it is not what Python computes."""


class Rollback(NamedTuple):
    """The state at an effect. A graph's inputs go by their index."""

    contents: dict[int, Any]
    """For the inputs that may hold something else by now: a place, and later the tensor there.

    An exception carries these out, since a compiler may write to inputs only as the graph ends.
    """
    written: frozenset[int]
    has_drawn: bool


class Step(NamedTuple):
    action: Callable[[Inputs], None]
    flag: int | None
    tensors: list[int]
    """Their places among the values of the batch, as for `sizes`."""
    sizes: list[int]
    numbers: list[int]
    rollback: Rollback | None


def run(steps: Sequence[Step], values: Sequence[Any], flags: Flags, read: Sequence[Any]) -> None:
    for action, flag, tensors, sizes, numbers, rollback in steps:
        if flag is not None and not flags[flag]:
            continue
        try:
            action(
                Inputs(
                    [values[place] for place in tensors],
                    [values[place] for place in sizes],
                    [read[at] for at in numbers],
                )
            )
        except BaseException as error:
            # Those frames hold the exception, and that cycle would keep the graph's results alive.
            traceback.clear_frames(error.__traceback__)
            if rollback:
                contents = {at: values[place].clone() for at, place in rollback.contents.items()}
                vars(error)[_ROLLBACK] = rollback._replace(contents=contents)
            raise


def run_in_graph(
    steps: Sequence[Step], reader: Reader, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> None:
    """Sizes have their places from the end."""
    values = [*tensors, *reversed(sizes)]
    run(steps, values, *reader.read(values))


def restores(error: BaseException, index: int) -> bool:
    """For an error out of `run`: whether the contents of an input are restored without a write."""
    if isinstance(error, Inexact):
        return True
    return _ROLLBACK in vars(error) and index in vars(error)[_ROLLBACK].contents


def rolling_back(
    written: list[int], generators: State | None, _: GraphModule, compiled: Compiled
) -> Compiled:
    """`written` has all the inputs that the graph writes."""

    def call(*inputs: Any) -> Any:
        restore_versions = nodes.keeping_versions(inputs[index] for index in written)
        saved = generators and generators.save(inputs)
        try:
            return compiled(*inputs)
        except BaseException as error:
            if rollback := vars(error).pop(_ROLLBACK, None):
                _restore_inputs(inputs, rollback, restore_versions)
                if saved and not rollback.has_drawn:
                    saved.restore(inputs)
            raise

    return call


def _restore_inputs(
    inputs: Sequence[Any], rollback: Rollback, restore_versions: Callable[[], None]
) -> None:
    keep_versions = nodes.keeping_versions(inputs[index] for index in rollback.written)
    restore_versions()
    keep_versions()
    for index, contents in rollback.contents.items():
        # The write may have been in an arm that was not taken, and the memory may be read-only.
        if not torch.allclose(inputs[index], contents, rtol=0, atol=0, equal_nan=True):
            target = inputs[index] if index in rollback.written else inputs[index].data
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target.copy_(contents)
