"""The operators that the runtime adds to a graph."""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Callable, Sequence

import torch
from torch._library.effects import EffectType

from transpile.runtime._private.frames import RUNTIME_PACKAGE

NAMESPACE = "transpile"
if RUNTIME_PACKAGE != "transpile.runtime":  # operators are global, and each copy needs its own
    NAMESPACE += "_" + hashlib.sha256(RUNTIME_PACKAGE.encode()).hexdigest()[:8]

Action = Callable[[Sequence[torch.Tensor], Sequence[int]], None]

_actions: dict[str, tuple[object, Action]] = {}
_actions_lock = threading.Lock()


def register(description: str, identity: object, action: Action) -> str:
    """Returns the key under which `EFFECT` runs `action`.

    The key ends up in the compiler's disk cache, so it depends only on `description`, and is the
    same in every process. `identity` tells apart live objects that are described alike.
    """
    stem = hashlib.sha256(description.encode(errors="replace")).hexdigest()[:16]
    with _actions_lock:
        keys = (f"{stem}:{n}" if n else stem for n in itertools.count())
        key = next(key for key in keys if _actions.get(key, (identity,))[0] == identity)
        _actions[key] = identity, action
    return key


def run(site: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> None:
    if site not in _actions:
        raise RuntimeError(
            f"this graph reached a guard or message ({site}) that another process traced; "
            "compile the model in this process"
        )
    _actions[site][1](tensors, numbers)


def new_token(*_: object) -> torch.Tensor:
    return torch.ones((), dtype=torch.bool, device="cpu")


def _effect(
    when: torch.Tensor | None,
    site: str,
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[int],
    after: torch.Tensor | None,
) -> torch.Tensor:
    run(site, tensors, numbers)
    return new_token()


def _upload(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def _empty_on(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=scalar.dtype, device=device)


def _rand(after: torch.Tensor | None, size: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.rand(size, dtype=dtype, device="cpu")


def _nothing(*_: object) -> None:
    pass


def _define(
    name: str,
    schema: str,
    kernel: Callable[..., object],
    fake: Callable[..., object],
    *tags: torch.Tag,
) -> None:
    on_host = [torch.Tag.cudagraph_unsafe] if kernel is not torch.clone else []
    _library.define(name + schema, tags=(*tags, *on_host, torch.Tag.pt2_compliant_tag))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


_library = torch.library.Library(NAMESPACE, "DEF")
_define(
    "effect",
    "(Tensor? when, str site, Tensor[] tensors, SymInt[] numbers, Tensor? after) -> Tensor",
    _effect,
    new_token,
)
_define("fence", "(Tensor token, Tensor(a!) tensor) -> ()", _nothing, _nothing)
_define("upload", "(Tensor scalar, Device device) -> Tensor", _upload, _empty_on)
_define("stored", "(Tensor tensor) -> Tensor", torch.clone, torch.clone)
_define(
    "in_order",
    "(Tensor flag) -> Tensor",
    torch.clone,
    torch.clone,
    torch.Tag.nondeterministic_seeded,
)
_define(
    "rand",
    "(Tensor? after, SymInt[] size, ScalarType dtype) -> Tensor",
    _rand,
    _rand,
    torch.Tag.nondeterministic_seeded,
)
torch.library.register_autograd(f"{NAMESPACE}::stored", lambda _, gradient: gradient, lib=_library)
torch.library.register_autograd(
    f"{NAMESPACE}::upload", lambda _, gradient: (gradient.cpu(), None), lib=_library
)
torch.library._register_effectful_op(f"{NAMESPACE}::effect", EffectType.ORDERED, lib=_library)
_operators = getattr(torch.ops, NAMESPACE)

EFFECT = _operators.effect.default
"""Runs a registered action, and then gives a token, which is true.

While Dynamo traces, it only marks a guard or a message, with `when` as its condition.
`after` is the previous effect's token. Without it, Inductor reorders effects that have a result.
"""
FENCE = _operators.fence.default
"""Claims to write to a tensor, so that real writes to it wait for a token."""
UPLOAD = _operators.upload.default
"""Moves a 0-d tensor from the CPU as the argument of a kernel, which needs no sync."""
STORED = _operators.stored.default
"""A copy that a compiler cannot see through, and so neither drops nor makes again in `backward`."""
IN_ORDER = _operators.in_order.default
"""A copy that claims to draw, so that a compiler keeps its place among the random operators."""
RAND = _operators.rand.default
"""`torch.rand` on the CPU, with eager mode's numbers. `after` is the draw before it."""
