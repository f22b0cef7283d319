"""Measures the passes against Inductor alone, the FX backend against eager mode, and pass time."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

import torch
import transformers

import transpile
from benchmarks import models, tables
from benchmarks.figures import Figure
from benchmarks.graph_stage import branches, growth
from benchmarks.graph_stage.rounds import Inputs, Times, milliseconds, side_by_side, speed
from transpile.graph import Pipeline

_BRANCHES = {
    "Shared weight, 128 rows": (branches.SharedWeight, 128, False),
    "Common product, 128 rows": (branches.CommonProduct, 128, False),
    "Shared weight, 1 row": (branches.SharedWeight, 1, False),
    "Shared weight, 256 rows": (branches.SharedWeight, 256, False),
    "Shared weight, 128 rows, training": (branches.SharedWeight, 128, True),
    "Two weights, 128 rows": (branches.TwoWeights, 128, False),
    "Two weights, 1 row": (branches.TwoWeights, 1, False),
    "No product, 128 rows": (branches.NoProduct, 128, False),
}
_MODELS = {"Llama": False, "XLM": False, "OPT": True}
_TINY = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 256}


def main() -> None:
    parts = {"inductor": _under_inductor, "fx": _as_plain_fx, "growth": _pass_time}
    parser = argparse.ArgumentParser("python -m benchmarks.graph_stage", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)
    for part in options.parts:
        parts[part](options.rounds)


def _cases() -> Iterator[tuple[str, torch.nn.Module, Sequence[Inputs]]]:
    for name, (kind, rows, trains) in _BRANCHES.items():
        torch.manual_seed(0)
        x = torch.randn(rows, branches.WIDTH)
        yield name, kind().train(trains), [{"x": x}, {"x": -x}]
    for name, trains in _MODELS.items():
        model, inputs = models.build(name, 2, trains, "cpu"), models.inputs_for(
            name, 1, trains, "cpu"
        )
        yield f"{name}{', training' * trains}", model, [inputs]


def _under_inductor(rounds: int) -> None:
    found: dict[str, Times] = {}
    for name, model, inputs in _cases():
        torch.compiler.reset()
        variants = {
            "Inductor": transpile.compile(model, backend="inductor"),
            "Passes": transpile.compile(model, backend="transpile"),
        }
        found[name] = side_by_side(model, {"Eager": model, **variants}, inputs, rounds)
        for variant in variants.values():
            transpile.undo(variant)
    _show("Times as fast as Inductor alone", found, "Inductor", ("Eager", "Passes"))


def _as_plain_fx(rounds: int) -> None:
    found: dict[str, Times] = {}
    for name in ("Bert", "Llama"):
        torch.manual_seed(0)
        settings = {**_TINY, "intermediate_size": 128, "use_cache": False}
        config = getattr(transformers, f"{name}Config")(**settings)
        model = getattr(transformers, f"{name}Model")(config).eval()
        frozen = {"pipeline": Pipeline(freeze=True)}
        torch.compiler.reset()
        variants = {
            "Eager": model,
            "aot_eager": torch.compile(model, backend="aot_eager"),
            "Passes": torch.compile(model, backend="transpile_fx"),
            "Frozen": torch.compile(model, backend="transpile_fx", options=frozen),
        }
        inputs = [{"input_ids": ids} for ids in torch.randint(256, (2, 1, 32))]
        found[name] = side_by_side(model, variants, inputs, rounds)
    _show("Plain FX: times as fast as eager mode", found, "Eager", list(variants)[1:])


def _pass_time(_: int) -> None:
    times = growth.microseconds_per_node((1_000, 3_000, 10_000), rounds=3)
    body = [[nodes, Figure.of(each)] for nodes, each in times.items()]
    print(tables.table("Pass time", ["Nodes", "µs for each node"], body), end="\n\n", flush=True)


def _show(title: str, found: dict[str, Times], base: str, variants: Sequence[str]) -> None:
    body = [
        [name, f"{milliseconds(times, base):.2f}"]
        + [speed(times, variant, base) for variant in variants]
        for name, times in found.items()
    ]
    print(tables.table(title, ["Case", f"{base}, ms", *variants], body), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
