"""Makes Inductor keep effects in order.

It notes that an effect follows the one before under the name of its buffer, and its scheduler then
looks under the name of its operation. So it finds nothing, and is free to reorder them.
"""

from __future__ import annotations

import collections
import sys
from typing import Any


class _UnderEitherName(collections.defaultdict[str, Any]):
    operations: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name)
        if hasattr(operation := self.operations.get(name), "get_name"):
            found.update(self.get(operation.get_name(), ()))  # type: ignore[union-attr]
        return found


def keep_in_inductor() -> None:
    """For an impure operator's fake, which Inductor runs as it lowers the operator.

    It mends only the graph that is being lowered, if there is one.
    """
    virtualized = sys.modules.get("torch._inductor.virtualized")
    graph: Any = virtualized and virtualized.V.graph
    noted = getattr(graph, "additional_star_deps", None)
    if type(noted) is collections.defaultdict:
        graph.additional_star_deps = _UnderEitherName(noted.default_factory, noted)
        graph.additional_star_deps.operations = graph.name_to_op
