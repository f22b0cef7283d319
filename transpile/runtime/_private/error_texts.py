"""Dynamo's errors as one plain clause, without its hints, its symbols or any object's repr."""

from __future__ import annotations

import re

REFUSAL = "transpile kept a graph break"
"""The title of the graph breaks that the runtime itself makes."""

_CLAUSES = {
    r"\bData-dependent (branching|assertion)": "Python branches on a tensor",
    r"Tensor\.(item|tolist)\(\)": r"`\1` reads a tensor's values",
    r"_local_scalar_dense": "a tensor is read as a number",
    r"(Data dependent operator|DataDependentOutput).*?aten\.(\w+)": r"`\2` reads a tensor's values",
    r"Backend compiler exception.*?aten\.nonzero": "the backend needs the size of a mask's rows",
    r"(Dynamic shape operator|DynamicOutputShape).*?\b(?:aten\.)?(\w+)\.(default|Tensor)": (
        r"the size of what `\2` gives depends on the data"
    ),
    r"Dynamic slicing": "a bound of a slice depends on the data",
    r"data-dependent expression|SymNodeVariable\(\) is not a constant": (
        "Python needs a number or a size that depends on the data"
    ),
    r"torch\._dynamo\.graph_break\(\)": "it calls `graph_break`",
    r"torch\.compiler\.disable": "it calls a function under `torch.compiler.disable`",
    r"numpy function.*?<(?:built-in )?function (\w+)": r"Dynamo cannot trace NumPy's `\1`",
    r"inplace view on a graph input": "it changes the shape of an argument or a buffer in place",
    r"RNN, GRU, or LSTM": "Dynamo does not trace recurrent layers",
    r"marked as skipped.*?(?:builtin|function) `([\w.<>]*\w)\.?`": r"Dynamo does not trace `\1`",
    r"trace builtin operator `(\w+)`": r"Dynamo cannot trace this call of `\1`",
    r"trace method `(\w+)` of class `(\w+)`": r"Dynamo cannot trace `\2.\1`",
    r"Observed exception.*?raised exception (\w+)": r"the program raises `\1`",
    r"with fake tensors.*?got (\w+)\(['\"](.*?)(?:\\n|\. |['\"]\))": r"`\1`: \2",
}
_NOISE = re.compile(r"Consider annotating your code using \S+\s|\s\(unhinted.*")
_REPR = re.compile(r"<[^<>]*>|\b\w*(Variable|FakeTensor|Source)\w*\(")


def clause(text: str) -> str:
    """For the text of a graph break, or that of another error after the name of its type."""
    title, _, rest = text.strip().partition("\n")
    if title == REFUSAL:
        return rest.partition("Explanation: ")[2].partition("\n")[0].strip()
    words = re.sub(r"(?m)^\s*Hint:.*", "", text)
    for pattern, plain in _CLAUSES.items():
        if match := re.search(pattern, words, re.DOTALL):
            return without_reprs(match.expand(plain))
    if "Explanation: " in rest:
        is_name = not re.match(r"[A-Z][a-z]+[ -]", title)
        return f"Dynamo cannot trace it ({title if is_name else title[0].lower() + title[1:]})"
    return without_reprs(re.split(r"\.\s", _NOISE.sub("", title))[0].rstrip("."))


def of(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    text = str(getattr(error, "msg", error)).strip()
    return clause(text if "Explanation: " in text else f"{type(error).__name__}: {text}")


def is_known(error: BaseException) -> bool:
    return any(re.search(pattern, str(error), re.DOTALL) for pattern in _CLAUSES)


def without_reprs(text: str) -> str:
    """Up to the first, since what follows one is about it."""
    match = _REPR.search(text)
    return (f"{text[: match.start()].rstrip()} ..." if match else text).rstrip(": ")
