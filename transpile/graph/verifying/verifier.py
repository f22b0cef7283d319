"""Differential testing of a graph against itself before the passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from transpile.closeness import ROUNDING, finite_magnitudes, mismatch
from transpile.graph._private import fakes
from transpile.graph._private.schemas import CONTROL_FLOW, aten_name, higher_order_name, schema_of
from transpile.graph.editing import purity
from transpile.graph.editing.editor import Editor
from transpile.graph.verifying.samples import copy_of, made_up, samples_for
from transpile.runtime._private import device_asserts
from transpile.runtime._private.nodes import storages_in

_Outcome = dict[str, Any]
_SAMPLES = "the example inputs", "positive inputs", "negative inputs", "NaN, infinities and zeros"


class Verifier:
    """Effects are recorded, not carried out. The random generators are left as they were."""

    def __init__(self, editor: Editor, given: Mapping[str, Any]) -> None:
        self._module, self._is_exact = editor.module, not editor.fast_math
        inputs = editor.graph.find_nodes(op="placeholder")
        fixed = {node.name for node in inputs if editor.constant(node) is not None}
        self._trials: list[tuple[str, list[Any], _Outcome]] = []
        errors = []
        with fakes.really():
            samples = samples_for(
                self._module, {**editor.goal.held, **given}, fixed, self._is_exact
            )
            for name, sample in zip(_SAMPLES, samples, strict=False):
                try:
                    self._trials.append((name, sample, _outcome(self._module, sample)))
                except Exception as error:
                    errors.append(error)
        if not self._trials:
            problem = f"cannot verify a graph that fails before any pass: {_brief(errors[0])}"
            raise RuntimeError(problem) from errors[0]

    def difference(self) -> str | None:
        tolerance = None if self._is_exact else _fast_math_tolerance
        with fakes.really():
            for name, sample, expected in self._trials:
                try:
                    outcome = _outcome(self._module, sample)
                except Exception as error:
                    return f"on {name}, the graph raises {_brief(error)}"
                for part in {**expected, **outcome}:
                    if part not in expected or part not in outcome:
                        return f"on {name}, {part} has {'gone' if part in expected else 'appeared'}"
                    if mismatch(
                        outcome[part],
                        expected[part],
                        tolerance,
                        only_where_finite=not self._is_exact,
                    ):
                        return f"on {name}, {part} differs"
        return None


def _fast_math_tolerance(expected: torch.Tensor) -> tuple[float, float]:
    rtol = ROUNDING.get(expected.dtype.to_real(), ROUNDING[torch.float64])
    sizes = finite_magnitudes(expected)
    return rtol, rtol * float(sizes.max()) if len(sizes) else 0.0


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _outcome(module: GraphModule, sample: list[Any]) -> _Outcome:
    inputs, run = list(map(copy_of, sample)), _Run(module)
    nodes = module.graph.find_nodes(op="placeholder")
    written = {source for node in module.graph.nodes for source in purity.written_by(node)}
    devices = {t.device.index or 0 for t in fakes.tensors_in(inputs) if t.device.type == "cuda"}
    values = [fakes.value_of(node) for node in module.graph.nodes]
    with torch.random.fork_rng(devices), device_asserts.raised_on_cpu(values):
        torch.default_generator.manual_seed(0)
        for index in devices:
            torch.cuda.default_generators[index].manual_seed(0)
        results = fakes.leaves(run.run(*inputs, enable_io_processing=False))
        generator = torch.get_rng_state()
    named = {f"result {index}": value for index, value in enumerate(results)}
    inputs_by_name = {f"input `{n.name}`": value for n, value in zip(nodes, inputs, strict=True)}
    blocks: dict[object, list[str]] = {}
    for name, value in (inputs_by_name | named).items():
        for block in storages_in(value):
            blocks.setdefault(block, []).append(name)
    sharing = {f"memory shared by {' and '.join(n)}": True for n in blocks.values() if n[1:]}
    kept = inputs_by_name if written else {}
    checks = {"the first assertion to fail": run.first_failure}
    return {**named, **kept, **run.effects, **checks, **sharing, "the random state": generator}


class _Run(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.effects: _Outcome = {}
        self.first_failure: list[object] | None = None
        self._generator = torch.Generator().manual_seed(0)

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target in purity.ASSERTIONS:
            if self.first_failure is None and not args[0]:  # Passes drop those that repeat it.
                self.first_failure = [*args[1:], len(self.effects)]
            return None
        if _is_effect(node):
            operands = [_recorded(operand) for operand in fakes.leaves((args, kwargs))]
            self.effects[f"effect {len(self.effects)}"] = [str(node.target), *operands]
            return made_up(fakes.value_of(node), self._generator)
        value = super().run_node(node)
        is_uninitialised = purity.is_removable(node) and not purity.is_pure(node)
        return value.zero_() if is_uninitialised else value


def _recorded(operand: object) -> object:
    return "a subgraph" if isinstance(operand, torch.nn.Module) else copy_of(operand)


def _is_effect(node: Node) -> bool:
    """Whether running it could reach outside the graph."""
    if name := higher_order_name(node.target):
        return name not in CONTROL_FLOW
    if schema_of(node.target) is None or purity.is_pure(node):
        return False
    name = aten_name(node)
    return not name or "token" in name or "print" in name
