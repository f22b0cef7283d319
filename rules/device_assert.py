"""Checks on tensors run on the device, with no host-device sync.

Before:

    if (x < 0).any():
        raise ValueError("negative input")

After:

    _rt.guard((x < 0).any(), lambda: ValueError("negative input"), on_device=True)

Ordinary guards sync with the device once in each call. This covers asserts too, and checks that an
earlier run rewrote. Eager code raises the original exception.
"""

from __future__ import annotations

from transpile.rule import Pattern, Rule, Template

RULE = Rule(
    name="device-assert",
    message="a check can run on the device, with no host-device sync",
    pattern=Pattern(
        "{rt}.guard({test}, {error})", "{rt}.holds({test}, {error})", "{rt}.holds({test})"
    ),
    replacement=Template(
        "{rt}.guard({test}, {error}, on_device=True)",
        "{rt}.holds({test}, {error}, on_device=True)",
        "{rt}.holds({test}, on_device=True)",
    ),
    advice="use `torch._assert_async`",
    cost=(
        "compiled, a failure is a RuntimeError with a fixed text, "
        "and may abort the process or ruin the CUDA context"
    ),
)
