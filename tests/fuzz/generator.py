"""Turns a seed into a file with a `program`, which is a function or an nn.Module.

`CALLS` are its arguments, and `USE` is what the caller does after each call.
"""

import math
import random
import re
import textwrap
from dataclasses import dataclass

from fuzz.expansion import Expander, grammar
from fuzz.rehearsal import is_sound, telling_calls

_DTYPES = {"float32": 12, "float64": 5, "bfloat16": 1, "int64": 2}
_SHAPES = {(): 2, (3,): 5, (2, 3): 3}
_HABITS = {"plain": 8, "trains": 4, "picks": 3, "repeats": 3, "writes": 3}
_POOLS = [
    [0.25, 0.5, 1.0, 2.0, 3.0],
    [-0.25, -0.5, -1.0, -2.0],
    [-2.0, -0.75, 0.0, 0.25, 1.0, 1.5, 4.0],
    [-1.0, 0.0, 0.0, 0.25, 1.0],
    [0.0],
]
_CANDIDATES = 12
# Of a program that reads ahead. With the most, a graph for each call would pass Dynamo's limit.
_CALL_COUNTS = {4: 8, 6: 3, _CANDIDATES: 1}
_REST = ", ..."
_MAIN = """\
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
"""


@dataclass(frozen=True)
class _Setting:
    dtype: str
    shape: tuple[int, ...]
    module: bool
    annotated: bool
    tracked: str  # the arguments that need gradients
    nonfinite: bool
    ragged: bool  # the number of rows differs between calls
    habit: str  # the caller's, and a trait in the grammar
    ahead: bool  # its reads are those of grammar/ahead.txt


def reads_ahead(seed: int) -> bool:
    return seed % 3 == 2


def generate(seed: int) -> str:
    rng = random.Random(seed)
    (habit,) = rng.choices(list(_HABITS), list(_HABITS.values()))
    while True:
        setting = _setting(rng, habit, reads_ahead(seed))
        definitions, parameters = _definitions(rng, setting)
        if habit == "trains" and not re.search(r"nn\.(Parameter|Linear)", definitions):
            continue
        use = _expander(rng, setting).expand("use").split(", ")
        candidates = [_call(rng, setting, parameters) for _ in range(_CANDIDATES)]
        count = rng.choice([3, 4]) + (habit == "trains")
        if setting.ahead:
            (count,) = rng.choices(list(_CALL_COUNTS), list(_CALL_COUNTS.values()))
            use += ["refill arguments"] * (rng.random() < 0.3)
        chosen = telling_calls(_file(definitions, candidates, use), count)
        source = _file(definitions, [candidates[index] for index in chosen], use)
        if chosen and is_sound(source):
            return source


def _setting(rng: random.Random, habit: str, ahead: bool) -> _Setting:
    (dtype,) = rng.choices(list(_DTYPES), list(_DTYPES.values()))
    (shape,) = rng.choices(list(_SHAPES), list(_SHAPES.values()))
    differentiates = habit in ("trains", "picks", "repeats")
    if differentiates and dtype == "int64":
        dtype = "float32"
    real, module = dtype != "int64", habit == "trains" or rng.random() < 0.35
    tracked = ["x", "xy"] if differentiates and habit != "trains" else ["", "", "x", "xy"]
    return _Setting(
        dtype,
        shape,
        module,
        annotated=rng.random() < 0.8,
        tracked=rng.choice(tracked) if real else "",
        nonfinite=real and rng.random() < 0.4,
        ragged=len(shape) == 2 and not module and rng.random() < (0.4 if ahead else 0.1),
        habit=habit,
        ahead=ahead,
    )


def _expander(rng: random.Random, setting: _Setting) -> Expander:
    traits = {
        "whole" if setting.dtype == "int64" else "real",
        ("point", "vector", "matrix")[len(setting.shape)],
        setting.habit,
    }
    optional = {"rows": setting.shape, "module": setting.module}
    optional["constant_y"] = "y" not in setting.tracked
    fixed = {
        "shape": str(setting.shape),
        "dtype": f"torch.{setting.dtype}",
        "annotation": ": torch.Tensor" if setting.annotated else "",
        "rest": _REST,
    }
    return Expander(rng, traits | {name for name, held in optional.items() if held}, fixed)


def _definitions(rng: random.Random, setting: _Setting) -> tuple[str, list[str]]:
    expander = _expander(rng, setting)

    def declarations(prefix: str, text: str) -> list[str]:
        names = re.findall(r"self\.(\w+)" if prefix == "self" else r"(?<![.%\w])\w+", text)
        symbols = sorted({f"{prefix}.{name}" for name in names} & grammar().keys())
        return [expander.expand(symbol) for symbol in symbols]

    body = f"{expander.expand('plan' if setting.ahead else 'body')}\nreturn a{_REST}"
    results = sorted(set(re.findall(r"\b([bnps])\b(?:\[\w+\])?(?: \+?= |\.\w+_\()", body)))
    body = body.replace(_REST, "".join(f", {name}" for name in results) + expander.expand("extras"))
    # A declaration may use `a`, which every body declares and which sorts first.
    body = "\n".join([*declarations("local", body), body])
    parameters = [name for name in "xykm" if re.search(rf"\b{name}\b", body)]
    signature = ", ".join(name + expander.fixed["annotation"] for name in parameters)
    if setting.module:
        setup = "\n".join(["super().__init__()", *declarations("self", body)])
        methods = [_suite("def __init__(self)", setup)]
        methods.append(_suite(f"def forward(self, {signature})", body))
        program = _suite("class program(torch.nn.Module)", "\n\n".join(methods))
    else:
        program = _suite(f"def program({signature})", body)
    return "\n\n\n".join([*declarations("global", body), program]), parameters


def _suite(header: str, body: str) -> str:
    return f"{header}:\n{textwrap.indent(body, '    ')}"


def _call(rng: random.Random, setting: _Setting, parameters: list[str]) -> str:
    shape = (rng.choice([2, 4]), 3) if setting.ragged else setting.shape

    def values(pool: list[object], shape: tuple[int, ...]) -> object:
        return [values(pool, shape[1:]) for _ in range(shape[0])] if shape else rng.choice(pool)

    def numbers() -> object:
        pool = rng.choice(_POOLS)
        if setting.dtype == "int64":
            pool = [math.ceil(value) for value in pool]
        elif setting.nonfinite and rng.random() < 0.3:
            pool = pool + [rng.choice([math.nan, math.nan, math.inf, -math.inf])] * 2
        return values(pool, shape)

    data = {"x": numbers()}
    data["y"] = data["x"] if rng.random() < 0.25 else numbers()
    data["k"] = rng.choice([-1, 0, 0, 1, 2, 2, 5] + [3, 4] * setting.ahead)
    data["m"] = values(rng.choice([[True, False], [True, False], [True], [False]]), shape)

    def argument(name: str) -> str:
        text = re.sub("nan|inf", r"math.\g<0>", str(data[name]))
        if name in "xy" and setting.dtype not in ("float32", "int64"):
            text += f", dtype=torch.{setting.dtype}"
        return f"torch.tensor({text}{', requires_grad=True' * (name in setting.tracked)})"

    arguments = list(map(argument, parameters))
    may_share = setting.ahead and not setting.tracked and parameters[:2] == ["x", "y"]
    if may_share and rng.random() < 0.15:
        arguments[:2] = f"(shared := {arguments[0]})", "shared.view_as(shared)"
    return f"({', '.join(arguments)}{',' * (len(parameters) == 1)})"


def _file(definitions: str, calls: list[str], use: list[str]) -> str:
    rows = "".join(f"    {call},\n" for call in calls)
    text = f"{definitions}\n\n\nCALLS = [\n{rows}]\nUSE = {use}\n\n{_MAIN}"
    modules = "logging", "math", "numpy", "random", "warnings"
    imports = [f"import {name}\n" for name in modules if f"{name}." in text]
    return f"{''.join(imports)}\nimport torch\n\n\n{text}".lstrip()
