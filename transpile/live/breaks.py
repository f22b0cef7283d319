"""Reads the source line and the kind of a graph break from Dynamo's exception."""

from __future__ import annotations

import dis
import re
import traceback
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from transpile.analysis.foreign import PACKAGES
from transpile.live import swaps
from transpile.live._dynamo.conversion_watch import BREAKS, Frame, frames_of
from transpile.live.files import TORCH, is_installed, is_internal, is_users_code
from transpile.observations import BreakKind, Observation
from transpile.runtime._graph import original_graphs
from transpile.runtime._private import error_texts, nodes

Place = tuple[str, int]

_FOREIGN = re.compile(rf"[/\\](?:site|dist)-packages[/\\]({'|'.join(sorted(PACKAGES))})[/\\]")
_STALE_ITERATOR = re.compile(
    r"Unsupported method call\b.*`__next__` of class `iterator`"
    r"|Missing tp_iternext\b.*next\(\) on iterator\b"
    r"|C-implemented special method\b.*'iterator' implements '__next__'",
    re.DOTALL,
)
"""As the releases of torch word it, from the oldest to the newest."""
_TEST = re.compile(r"JUMP_(\w+_)?IF_(TRUE|FALSE)|UNARY_NOT|TO_BOOL")
_ADVICE_BEFORE = re.compile(r"Consider annotating your code using \S+\s")
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_IN_TORCHS_CODE = (BreakKind.BRANCH, BreakKind.SCALAR)
"""The kinds that a rewrite can cure in a function that Dynamo runs without opening it."""
_ENTRIES = {
    **dict.fromkeys(("both", "either", "guard", "holds", "repeat"), BreakKind.BRANCH),
    **dict.fromkeys(("unless", "when", "where"), BreakKind.BRANCH),
    "_write": BreakKind.MESSAGE,
}
"""The runtime's functions, by the kind of site that calls them."""
_CAUSES = {
    BreakKind.BRANCH: r"Data-dependent (branching|assertion)",
    BreakKind.MESSAGE: r"\b[Ll]ogg(er|ing)\b|operator `print`|`_?warnings\.warn",
    BreakKind.SIZE: r"Dynamic shape operator|data-dependent expression|[Dd]ynamic slic",
    BreakKind.SCALAR: r"Tensor\.(item|tolist)|Data.?[dD]ependent ?[oO]|_local_scalar_dense"
    r"|operator `(any|all|bool|float|int|round|pow|range)`|\bmath\.",
}


@dataclass(frozen=True)
class Break:
    file: str
    line: int
    function: str
    kind: BreakKind
    cause: str = field(compare=False)
    """As a plain sentence."""
    original: str = field(compare=False, repr=False)
    """The same in torch's words, or the runtime's if it refused a repair."""
    tensors: frozenset[str] = field(compare=False)
    code: types.CodeType = field(compare=False, repr=False)
    is_refusal: bool = field(default=False, compare=False)
    """Whether the site was rewritten, and the runtime declined it."""
    caller: Place | None = field(default=None, compare=False)
    """For a break in torch or another installed package, the program's line that led there."""
    inner: Place | None = field(default=None, compare=False)
    """The break inside it, if this one only follows from that."""

    @property
    def place(self) -> Place:
        return self.file, self.line

    @property
    def observation(self) -> Observation:
        return Observation(self.line, self.kind, self.tensors)


def breaks_from(error: BaseException) -> list[Break]:
    """A break, and then those that caused it, as one in an arm makes the runtime refuse a site."""
    found: dict[Place, Break] = {}
    for cause in _causes(error):
        if found and not isinstance(cause, BREAKS) and _is_in_backend(cause):
            break
        if one := break_at(_frames(cause), _text(cause)):
            one = _at_failing_node(one, cause) if one.original.startswith("Backend") else one
            if found and not isinstance(cause, BREAKS) and one.kind not in _IN_TORCHS_CODE:
                continue
            # The deepest cause says it best, but a refusal knows more than Dynamo does.
            known = found.get(one.place)
            if not known or (not known.is_refusal and one.kind is not BreakKind.OTHER):
                found[one.place] = one
    *outer, last = found.values() or [None]
    return [*(replace(one, inner=last.place) for one in outer if one), last] if last else []


def _at_failing_node(found: Break, error: BaseException) -> Break:
    """The backend runs once the trace is over, so Dynamo gives the frame's last line."""
    *_, cause = _causes(error)
    given = (v for f, _ in traceback.walk_tb(cause.__traceback__) for v in f.f_locals.values())
    module = next((one for one in given if type(one).__name__.startswith("GraphModule")), None)
    suspects = filter(_needs_data_in_backend, module.graph.nodes if module else ())
    named = str(cause).partition("Original traceback:")[2]  # It has none in the backward pass.
    frames = _FRAME.findall(named or next((node.stack_trace or "" for node in suspects), ""))
    own = [one for one in frames if is_users_code(one[0])]
    if not own:
        return found
    file, line, function = own[-1]
    is_here = (file, function) == (found.file, found.code.co_name)
    name, tensors = (found.function, found.tensors) if is_here else (function, frozenset())
    return replace(found, file=file, line=int(line), function=name, tensors=tensors)


def _needs_data_in_backend(node: torch.fx.Node) -> bool:
    """Whether it writes a tensor through a mask, or indexes by a 0-d tensor."""
    if nodes.name_of(node) not in ("index_put", "index_put_", "setitem"):
        return original_graphs.may_fail_backend(node)
    indices = nodes.tensors_in(torch.fx.map_arg(node.args[1], nodes.example))
    written = nodes.tensors_in(torch.fx.map_arg(node.args[2:], nodes.example))
    return any(t.dtype == torch.bool for t in indices) and any(t.dim() for t in written)


def break_at(frames: Sequence[Frame], text: str) -> Break | None:
    """The break in the innermost of `frames` that a person would call the model's code."""
    # A repair under a cache would run on every call, since Dynamo does not look at the cache.
    end = next((i for i, frame in enumerate(frames) if frame.is_memoized), len(frames))
    shown = [frame for frame in frames[:end] if not is_internal(frame.code.co_filename)]
    library = ""
    while shown and (match := _FOREIGN.search(shown[-1].code.co_filename)):
        library = match[1]  # Its many breaks have one cure, at the call.
        shown.pop()
    if not shown or _is_resumed_loop(frames, text):
        return None
    frame = shown[-1]
    code, is_refusal = frame.code, text.startswith(error_texts.REFUSAL) and not library
    kind, original = _kind(frame, text), _summary(text, is_refusal)
    cause = _capitalised(error_texts.clause(text))
    if library:
        kind, cause = BreakKind.OTHER, f"Dynamo cannot trace {library}"
        original = cause
    name = getattr(code, "co_qualname", code.co_name)
    place = code.co_filename, frame.line
    file, line = swaps.site_of(*place) if is_refusal else place
    outside = [f for f in reversed(shown) if not f.code.co_filename.startswith(TORCH)] or [frame]
    own = next((f for f in outside if not is_installed(f.code.co_filename)), outside[0])
    caller = None if own is frame else (own.code.co_filename, own.line)
    return Break(file, line, name, kind, cause, original, frame.tensors, code, is_refusal, caller)


def read_at(frames: Sequence[Frame], is_size: bool) -> Break | None:
    """The break that a read would be, were it not decided ahead. None at a rewritten site."""
    text = "Dynamic shape operator" if is_size else "Data dependent operator"
    return None if not frames or frames[-1].calls else break_at(frames, text)


def _is_resumed_loop(frames: Sequence[Frame], text: str) -> bool:
    """After another break, Dynamo may start at a loop whose iterator Python has already made."""
    return [frame.opname for frame in frames] == ["FOR_ITER"] and bool(_STALE_ITERATOR.match(text))


def names_unknown_number(error: BaseException) -> bool:
    """Whether Dynamo has needed the value of a symbol that has none."""
    return bool(re.search(r"data-dependent expression|SymNodeVariable|\bu\d+\b", str(error)))


def is_disabled_call(error: BaseException) -> bool:
    return any("torch.compiler.disable" in found.cause for found in breaks_from(error))


def headline(error: BaseException) -> str:
    """The first sentence of an error that says anything."""
    if type(error).__module__.startswith("torch.") and error_texts.is_known(error):
        return error_texts.of(error)
    lines = (line.strip() for line in str(error).splitlines())
    first = next((line for line in lines if line and not line.endswith(":")), type(error).__name__)
    return error_texts.without_reprs(_first_sentence(first))


def _first_sentence(text: str) -> str:
    return re.split(r"\.\s|\s\(unhinted", _ADVICE_BEFORE.sub("", text))[0]


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Outermost first. What the caller was handling when it called the model is no cause."""
    cause: BaseException | None = error
    while cause is not None and (isinstance(cause, BREAKS) or _is_data_dependent(cause)):
        yield cause
        inner = cause.__cause__ or cause.__context__
        if inner and cause.__context__ and not inner.__traceback__:  # strict export moves it
            inner.__traceback__ = cause.__context__.__traceback__
        cause = inner


def _is_data_dependent(error: BaseException) -> bool:
    return bool(re.search("DataDependent|DynamicOutputShape", type(error).__name__))


def _is_in_backend(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code.co_name.endswith("call_user_compiler") for frame in frames)


def _frames(error: BaseException) -> list[Frame]:
    if isinstance(error, BREAKS) or frames_of(error):
        return frames_of(error)
    # Real Python ran on fake tensors: a non-strict export, or a function of torch's own.
    return [
        Frame(
            frame.f_code,
            line,
            _opname(frame),
            frozenset(name for name, value in frame.f_locals.items() if torch.is_tensor(value)),
            False,
        )
        for frame, line in traceback.walk_tb(error.__traceback__)
        if "__name__" in frame.f_globals  # or torch has made it with `eval`
    ]


def _opname(frame: types.FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _text(error: BaseException) -> str:
    text = str(getattr(error, "msg", error))
    return text if isinstance(error, BREAKS) else f"{type(error).__name__}: {text}"


def _kind(frame: Frame, text: str) -> BreakKind:
    if _TEST.search(frame.opname):
        return BreakKind.BRANCH
    if frame.calls in _ENTRIES:
        return _ENTRIES[frame.calls]
    words = text.partition("Hint:")[0]
    for kind, pattern in _CAUSES.items():
        if re.search(pattern, words):
            return kind
    return BreakKind.STORE if frame.opname == "STORE_ATTR" else BreakKind.OTHER


def _summary(text: str, is_refusal: bool) -> str:
    title = text.strip().partition("\n")[0]
    explanation = text.partition("Explanation: ")[2].partition("\n")[0].strip()
    if is_refusal:
        return _capitalised(explanation)
    return _capitalised(f"{title}: {explanation}" if explanation else _first_sentence(title))


def _capitalised(sentence: str) -> str:
    """A name at the start, such as `torch.cat`, stays as it is."""
    return sentence[0].upper() + sentence[1:] if re.match(r"[a-z]+ ", sentence) else sentence
