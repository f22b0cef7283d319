"""Compiles a model with and without repairs, under the user's options, and leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transpile.live import compiled as live
from transpile.live._dynamo import measuring
from transpile.live._dynamo.compile_log import CompileLog
from transpile.live.explain.calls import Call
from transpile.live.explain.graph_recorder import GraphRecorder
from transpile.live.explain.output_capture import Transcript, captured_output
from transpile.live.explain.places import Project


@dataclass(frozen=True)
class Options:
    latency: bool = False
    enable: Sequence[str] = ()
    compiler: Mapping[str, Any] = field(default_factory=dict)
    """What `torch.compile` takes."""

    @property
    def backend(self) -> Any:
        """Inductor takes long to compile, and finds the same breaks."""
        asks_for_inductor = (
            self.latency or self.compiler.get("mode") or self.compiler.get("options")
        )
        return self.compiler.get("backend") or ("inductor" if asks_for_inductor else "aot_eager")


class Side(NamedTuple):
    compiled: Callable[..., Any]
    recorder: GraphRecorder
    log: CompileLog


class Compiler:
    def __init__(
        self, model: Callable[..., Any], options: Options, calls: Sequence[Call], project: Project
    ) -> None:
        self._model, self._options, self._calls, self._project = model, options, calls, project
        self._rest = rest = dict(options.compiler)
        rest.pop("backend", None)
        mode, settings = rest.pop("mode", None), rest.pop("options", None)
        self._backend = measuring.backend_for(options.backend, mode, settings, rest.get("dynamic"))
        # With `fullgraph` the first break would be the last, so only its flags stay.
        self._captures = bool(rest.pop("fullgraph", False))

    @contextlib.contextmanager
    def aside(self) -> Iterator[Transcript]:
        """Afterwards Dynamo has forgotten it all, and the model is as at the first call."""
        is_inductor = self._options.backend == "inductor"
        with contextlib.ExitStack() as stack:
            for call in self._calls:
                stack.callback(call.state.restore)
            stack.enter_context(
                measuring.compiling_aside(inductor=is_inductor, capture=self._captures)
            )
            yield stack.enter_context(captured_output())

    def plain(self) -> Side:
        """As by `torch.compile`. The caller suspends the repairs of other models."""
        recorder = GraphRecorder(self._backend, self._project)
        options = {**self._rest, "backend": recorder, **measuring.ISOLATED}
        return Side(live.watched(self._model, **options), recorder, CompileLog())

    @contextlib.contextmanager
    def repaired(self) -> Iterator[Side]:
        recorder = GraphRecorder(self._backend, self._project)
        options = {**self._rest, "backend": recorder, "enable": self._options.enable}
        compiled = live.compile(self._model, **options)
        try:
            yield Side(compiled, recorder, CompileLog())
        finally:
            live.undo(compiled)
