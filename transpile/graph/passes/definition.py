"""`Pass` and `PassError`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from transpile.graph.editing.editor import Editor


@dataclass(frozen=True)
class Pass:
    """`run` changes the graph, and returns whether it did, or the number of its rewrites."""

    name: str
    run: Callable[[Editor], bool | int]
    _: KW_ONLY
    priority: int = 100
    """Highest first. Ties go in the order in which they were added."""
    applies: Callable[[Editor], bool] | None = None
    """Is asked before each run."""
    version: str | None = None
    """Stands for all that `run` depends on outside its file. Without one, nothing is cached."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"a pass needs a name, not {self.name!r}")
        for field, is_right, wanted in (
            ("run", callable(self.run), "a function"),
            ("priority", type(self.priority) is int, "an int"),
            ("applies", self.applies is None or callable(self.applies), "a function"),
            ("version", isinstance(self.version, str | None), "a string"),
        ):
            if not is_right:
                value = getattr(self, field)
                raise TypeError(f"pass {self.name!r}: `{field}` must be {wanted}, not {value!r}")


class PassError(RuntimeError):
    """The pass called `name` has raised, broken the graph or changed a result."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name

    def __str__(self) -> str:
        return f"pass {self.name!r} {self.args[1]}"
