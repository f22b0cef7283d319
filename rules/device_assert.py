"""Checks on tensors run on the device, so that the host never waits for their result.

Before:

    if (x < 0).any():
        raise ValueError("negative input")

After:

    _rt.guard((x < 0).any(), lambda: ValueError("negative input"), on_device=True)

Ordinary guards wait for the device once in each call. This covers asserts too, and checks that an
earlier run rewrote. Eager code raises the original exception.
"""

from __future__ import annotations

import ast

from transpile.rule import Code, Fix, Rule, Site


def pattern(site: Site[ast.Call]) -> bool:
    call = site.node
    return site._facts.scope.runtime_function(call) in {"guard", "holds"} and not call.keywords


def replacement(site: Site[ast.Call]) -> Fix:
    arguments = Code.join(", ", [*site.node.args, "on_device=True"])
    return Fix(Code("{callee}({arguments})", callee=site.node.func, arguments=arguments))


RULE = Rule(
    name="device-assert",
    message="a check can run on the device, with no host sync",
    node=ast.Call,
    pattern=pattern,
    replacement=replacement,
    advice="use `torch._assert_async`",
    cost=(
        "compiled, a failure is a RuntimeError with a fixed text, "
        "and may abort the process or ruin the CUDA context"
    ),
)
