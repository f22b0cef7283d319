"""`print`, logger calls and `warnings.warn` in model code no longer split the graph.

They keep their text, level, logger, line and order.

Before:

    print("input", x)
    logger.warning("peak %.1f", x.max().item())

After:

    _rt.defer(print)("input", x)
    _rt.defer(logger.warning)("peak %.1f", _rt.late(lambda: x.max().item()))

`late` marks an argument that formats or reads values. It is evaluated when the graph runs.
"""

from __future__ import annotations

import ast

from transpile.analysis.constructs.messages import needs_values, writes_message
from transpile.analysis.python import side_effects
from transpile.analysis.python.syntax import arguments_of, called_name, is_plain_read, path_of
from transpile.rule import Code, Fix, Reason, Rule, Site

from . import _calls, _tests

_KERNEL_ERRORS = "LinAlgError", "OutOfMemoryError", "RuntimeError"
HAS_SIDE_EFFECTS = Reason(
    "building the message has side effects",
    "assign that argument to a variable first, and pass the variable",
)


def call_of(site: Site[ast.Expr]) -> ast.Call:
    assert isinstance(site.node.value, ast.Call)
    return site.node.value


def pattern(site: Site[ast.Expr]) -> bool:
    call, facts = site.node.value, site._facts
    return isinstance(call, ast.Call) and writes_message(call, facts.scope) and is_in_graph(site)


def is_in_graph(site: Site[ast.Expr]) -> bool:
    """Under a test on a tensor, a message must move for the sake of that branch."""
    facts = site._facts
    if not facts.scope.was_traced and any(
        map(_follows_a_failure, facts.scope.ancestors(site.node))
    ):
        return False
    tests = (node.test for node in facts.scope.ancestors(site.node) if isinstance(node, ast.If))
    return facts.writes_from_graph or (
        facts.is_model_code and any(_tests.depends_on_tensor(site, test) for test in tests)
    )


def _follows_a_failure(node: ast.AST) -> bool:
    """A kernel fails only when it runs, so no trace enters a handler for its errors."""
    caught = node.type if isinstance(node, ast.ExceptHandler) else None
    errors = caught.elts if isinstance(caught, ast.Tuple) else [caught]
    return all(error and (path_of(error) or "").endswith(_KERNEL_ERRORS) for error in errors)


def late_parts(site: Site[ast.Expr]) -> list[ast.expr]:
    call = call_of(site)
    named = [keyword.value for keyword in call.keywords if keyword.arg]
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    # Dynamo cannot trace `logging.getLogger(...)`, so a logger fetched on the spot waits too.
    callee = [] if is_plain_read(call.func) else [call.func]
    return callee + [argument for argument in plain + named if needs_values(argument)]


def needs_no_live_frame(site: Site[ast.Expr]) -> str | None:
    call = call_of(site)
    keywords = {keyword.arg for keyword in call.keywords}
    if called_name(call) == "exception" or keywords & {"exc_info", "stack_info"}:
        return Reason(
            "the message shows the current exception or stack",
            "log the exception or the stack outside the compiled code",
        )
    return None


def arguments_can_wait(site: Site[ast.Expr]) -> str | None:
    late = late_parts(site)
    if late and side_effects.changes_state(arguments_of(call_of(site)), site._facts.scope):
        return HAS_SIDE_EFFECTS
    return _tests.can_be_delayed(site, late, "the message")


def replacement(site: Site[ast.Expr]) -> Fix:
    call = call_of(site)
    changes = {
        part: Code("{rt}.late(lambda: {value})", rt=site.runtime, value=part)
        for part in late_parts(site)
    }
    callee = changes.get(call.func, call.func)
    changes[call.func] = Code("{rt}.defer({callee})", rt=site.runtime, callee=callee)
    return Fix(_calls.call_with(call, changes))


RULE = Rule(
    name="log",
    message="a message can be written from inside the graph",
    node=ast.Expr,
    pattern=pattern,
    conditions=[needs_no_live_frame, arguments_can_wait],
    replacement=replacement,
    advice="put the message under `if not torch.compiler.is_compiling():`",
)
