"""Runs a program as written, to see that it is worth checking and which arms its calls take."""

import ast
import re

from support import programs

from fuzz.callers import DEFAULT_USE, Caller

_MOST_TESTS = 1000  # Deleting a statement can make a loop endless.
# Errors that a program is meant to raise. Any other shows that it is ill-formed.
_INTENDED = re.compile(
    r"(Value|Assertion|ZeroDivision|Overflow)Error|IndexError: index"
    r"|RuntimeError: (too large|index)|_LinAlgError"
    r"|IndexError: tuple index|RuntimeError: (ZeroDivision|Class values|.*negative)"
)


class _Watcher(ast.NodeTransformer):
    """Passes each condition through `_saw(place, condition)`, and reports each `except` to it."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
            place = ast.Constant((node.test.lineno, node.test.col_offset))
            node.test = ast.Call(ast.Name("_saw", ast.Load()), [place, node.test], [])
        elif isinstance(node, ast.ExceptHandler):
            node.body.insert(0, ast.parse(f"_saw({node.lineno}, True)").body[0])
        return node


class _Rehearsal:
    def __init__(self, source: str) -> None:
        self.seen: list[tuple[object, bool]] = []
        self.names = {"_saw": self._saw, "__name__": "rehearsed"}
        tree = ast.fix_missing_locations(_Watcher().visit(ast.parse(source)))
        exec(compile(tree, "<rehearsed>", "exec"), self.names)

    def _saw(self, place: object, condition: object) -> bool:
        if len(self.seen) > _MOST_TESTS:
            raise TimeoutError
        self.seen.append((place, bool(condition)))
        return self.seen[-1][1]

    def events(self, calls: list[tuple]) -> set[object] | None:
        """The outcomes of conditions and the errors, or None if the program is ill-formed."""
        self.seen.clear()
        caller = Caller(self.names.get("USE", DEFAULT_USE))
        observed = programs.run(self.names["program"], calls, caller=caller).calls
        # A compiled graph saves other tensors, so it cannot be asked to fail where autograd does.
        if any(seen["error"] for call in observed for _, seen in call["uses"]):
            return None
        errors = [call["error"] for call in observed if call["error"]]
        if not all(_INTENDED.match(": ".join(error)) for error in errors):
            return None
        return {*self.seen, *(kind for kind, _ in errors)} | {
            "returned" for call in observed if not call["error"]
        }


def is_sound(source: str) -> bool:
    rehearsal = _Rehearsal(source)
    return rehearsal.events(rehearsal.names["CALLS"]) is not None


def telling_calls(source: str, count: int) -> list[int]:
    """The indices of `count` calls that between them take the most arms, or none if all raise."""
    rehearsal = _Rehearsal(source)
    events = {}
    for index, call in enumerate(rehearsal.names["CALLS"]):
        events[index] = rehearsal.events([call])
        if events[index] is None:
            return []
    if not any("returned" in seen for seen in events.values()):
        return []
    chosen, covered = [], set()
    for _ in range(count):
        best = max(events, key=lambda i: (len(events[i] - covered), "returned" in events[i]))
        chosen.append(best)
        covered |= events.pop(best)
    return sorted(chosen)
