"""Specialises a non-strict export on its example, where no repair keeps a read symbolic.

A test of a size gets the example's outcome, and the size stays symbolic. Where Python needs the
value itself, the line that reads it from a tensor gives a constant in the next trace. The program
asserts both, so another input raises.
"""

from __future__ import annotations

import contextlib
import os
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from transpile.graph._private import trees
from transpile.live._dynamo import export_patches, export_symbols
from transpile.live._dynamo.export_symbols import Expr
from transpile.live._dynamo.unbacked import Symbol
from transpile.live.breaks import Place
from transpile.live.export import model_lines, squeezes
from transpile.live.export.example_values import Example, Sources
from transpile.live.export.identities import ComparedSymbol
from transpile.live.export.line_tracer import hooked
from transpile.live.export.shared_arrays import SharedArrays
from transpile.runtime._effects import assertion_text
from transpile.runtime._private import nodes, recording
from transpile.runtime._private.recorded_nodes import arguments_of, held_by, memory_of

_aten = torch.ops.aten
_CONVERSIONS = torch.Tensor.numpy, torch.Tensor.__array__
_MOST_COMPARISONS = 8
_MOST_SOURCES = 3


class Assumption(NamedTuple):
    place: Place
    claim: str
    sources: Sources

    def __str__(self) -> str:
        names = self.sources.inputs or [f"`{name}`" for name in self.sources.held]
        listed = ", ".join(names[:_MOST_SOURCES]) + ", ..." * (len(names) > _MOST_SOURCES)
        return f"{self.place[0]}:{self.place[1]}: {self.claim}, from {listed or 'constants'}"

    @property
    def message(self) -> str:
        short = self._replace(place=(os.path.basename(self.place[0]), self.place[1]))
        text = f"this call differs from the example that the program is specialised on: {short}"
        return assertion_text.quotable(text)


class Specializer:
    def __init__(self, model: torch.nn.Module, example: Example, takes_data: bool) -> None:
        """With `takes_data`, also what depends on float inputs or activations is fixed."""
        self._model, self._example, self._takes_data = model, example, takes_data
        self.tested: set[Place] = set()
        """The lines whose tests get the example's outcome."""
        self.fixed: set[Place] = set()
        """The lines whose reads give constants."""
        self._changing: set[str] = set()
        """The buffers that the model writes."""
        self._reset()

    def _reset(self) -> None:
        self._assumptions: list[Assumption] = []
        self._origins: dict[Symbol, Place] = {}
        self._conversions: set[Place] = set()
        """The lines that have asked for an array."""
        self._arrays = SharedArrays()
        self._sizes: dict[Symbol, int] = {}
        self._tests: dict[Expr, Assumption] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._reset()
        reads = export_patches.around_reads(self._item, self._with_static_sizes)
        with (
            hooked(self._model, self._example.begin, lambda *_: self._arrays.check()),
            export_patches.noting_symbols(self._note_symbol),
            reads if self.tested or self.fixed else contextlib.nullcontext(),
            export_patches.around_tolist(self._tolist),
            export_patches.substituting(dict.fromkeys(_CONVERSIONS, self._convert)),
            export_patches.substituting(dict.fromkeys(squeezes.FUNCTIONS, self._squeeze)),
            export_patches.answering(self._answer),
        ):
            yield

    # Between traces.

    def learn(self, error: BaseException) -> bool:
        """Whether the next trace may get past `error`."""
        if isinstance(error, ComparedSymbol):
            return self._fix(error.symbols)
        if isinstance(error, squeezes.UnknownRank):
            is_new = (error.file, error.line) not in self.tested
            self.tested.add((error.file, error.line))
            return is_new
        place, needed = model_lines.of_error(error), export_symbols.needed_by(error)
        if place is None or needed is None:
            return self._fix_suspects(error)
        is_new, symbols = place not in self.tested, export_symbols.unbacked_in(needed)
        self.tested.add(place)
        return (is_new and self._is_test_of_sizes(needed)) or self._fix(symbols)

    def obstacle_to(self, error: BaseException) -> str:
        """What the value that `error` lacks depends on, if that is why it is not fixed."""
        symbols = error.symbols if isinstance(error, ComparedSymbol) else set()
        if (needed := export_symbols.needed_by(error)) is not None:
            symbols = export_symbols.unbacked_in(needed)
        known = symbols & self._origins.keys()
        if not known or not (obstacle := self._obstacle(sources := self._sources_of(known))):
            return ""
        return obstacle + ", unless `specialize=True`" * (obstacle == sources.data)

    def note_writes(self) -> bool:
        """Whether a fixed value comes from a buffer that the program goes on to change."""
        written = set().union(*map(self._example.written_by, self._example.graph.nodes))
        self._changing |= self._example.held_among(written)
        return any(self._changing.intersection(one.sources.held) for one in self._assumptions)

    def report(self) -> list[str]:
        """One entry for each line, in the order of the trace."""
        by_place: dict[Place, list[Assumption]] = {}
        for one in self._assumptions:
            if one.sources.inputs or one.sources.held:  # or it holds on every call
                by_place.setdefault(one.place, []).append(one)
        more = {place: len({one.claim for one in group}) - 1 for place, group in by_place.items()}
        return [
            f"{group[0]}" + f" (and {more[place]} more)" * bool(more[place])
            for place, group in by_place.items()
        ]

    def label(self, program: ExportedProgram) -> None:
        """torch has asserted the tests, in words that name no line."""
        for node in nodes.of_all_graphs(program.graph_module):
            if node.target is _aten._assert_scalar.default and isinstance(node.args[0], Node):
                symbols = export_symbols.traced_symbols_in(held_by(node.args[0]))
                tests = (one for test, one in self._tests.items() if symbols & test.free_symbols)
                node.update_arg(1, "; ".join([str(node.args[1]), *(t.message for t in tests)]))
        for module in nodes.graph_modules(program.graph_module):
            module.recompile()

    def _fix(self, symbols: Iterable[Symbol]) -> bool:
        reads = (read for symbol in symbols for read in self._reads_behind(symbol))
        return self._add_fixed({self._origins[one] for one in reads if self._may_fix(one)})

    def _may_fix(self, symbol: Symbol) -> bool:
        """`bincount` gives `minlength` bins whatever its data, unless that has outgrown them."""
        steps = self._example.slice_of(symbols=[symbol])
        sources, binder = self._example.sources_of(steps), self._binder_of(symbol)
        if not self._obstacle(sources):
            return True
        if sources.is_random or not binder or binder.target is not _aten.bincount.default:
            return False
        return bool(self._example.run(steps)[1][symbol] == arguments_of(binder)["minlength"])

    def _add_fixed(self, places: set[Place]) -> bool:
        is_new = not places <= self.fixed
        self.fixed |= places
        return is_new

    def _fix_suspects(self, error: BaseException) -> bool:
        """Python fails on a symbol in many ways: as a key, as text, as an argument of C code."""
        place = model_lines.of_error(error)
        if self._add_fixed(self._conversions & {place}):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in filter(model_lines.is_of_model, reversed(frames)):
            if self._fix(export_symbols.traced_symbols_in(list(frame.f_locals.values()))):
                return True
        return self._add_fixed(self._conversions) or self._fix(self._origins)

    def _binder_of(self, symbol: Symbol) -> Node | None:
        steps = reversed(self._example.graph.nodes)
        return next((node for node in steps if symbol in export_symbols.bound_by(node)), None)

    def _reads_behind(self, symbol: Symbol) -> list[Symbol]:
        """The size of a view, as of `x[:n]`, follows from other symbols."""
        if symbol not in self._origins or not (binder := self._binder_of(symbol)):
            return []
        if not memory_of(binder) & memory_of(*binder.all_input_nodes):
            return [symbol]
        earlier = export_symbols.traced_symbols_in(list(map(held_by, binder.all_input_nodes)))
        return [read for one in earlier for read in self._reads_behind(one)]

    def _is_test_of_sizes(self, expr: Expr) -> bool:
        binders = list(map(self._binder_of, export_symbols.unbacked_in(expr)))
        return export_symbols.is_integer_test(expr) and all(
            binder and not isinstance(held_by(binder), torch.SymBool) for binder in binders
        )

    def _sources_of(self, symbols: Iterable[Symbol]) -> Sources:
        return self._example.sources_of(self._example.slice_of(symbols=symbols))

    def _obstacle(self, sources: Sources) -> str:
        if sources.is_random:
            return "a random draw"
        if changing := sorted(self._changing.intersection(sources.held)):
            return f"`{changing[0]}`, which the model changes"
        return "" if self._takes_data else sources.data

    # During a trace.

    def _note_symbol(self, symbol: Symbol) -> None:
        if place := model_lines.running():
            self._origins[symbol] = place

    def _is_recording(self) -> bool:
        """Whether anything is specialised yet, and this is no branch of a `torch.cond`."""
        is_on = bool(self.tested or self.fixed) and recording.is_recording()
        return is_on and recording.last_node().graph is self._example.graph

    def _item(self, tensor: torch.Tensor) -> Any:
        if not self._is_recording() or (value := self._constant(tensor)) is None:
            return None
        with recording.unrecorded():
            return value.item()

    def _tolist(self, run: Callable[[], Any], tensor: torch.Tensor) -> Any:
        is_static = not export_symbols.traced_symbols_in(tensor)
        if self._is_recording() and is_static and (value := self._constant(tensor)) is not None:
            with recording.unrecorded():
                return value.tolist()
        return run()

    def _convert(self, convert: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if place := model_lines.running():
            self._conversions.add(place)
        if place and self._is_recording() and (value := self._constant(tensor)) is not None:
            with recording.unrecorded():
                array = convert(value, *args, **kwargs)
            return self._arrays.standing_for(tensor, array, place)
        return convert(tensor, *args, **kwargs)

    def _squeeze(self, squeeze: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if model_lines.running() in self.tested:
            for size in squeezes.unknown_sizes(*args, **kwargs):
                bool(size == 1)  # gets the example's outcome
        return squeeze(*args, **kwargs)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The example's value of `tensor`, if it is to be fixed here. Records the assertion."""
        place, ends = model_lines.running(), recording.nodes_of([tensor])
        if not (place and ends):
            return None
        steps = self._example.slice_of(ends)
        sources = self._example.sources_of(steps)
        # Nothing is lost with a value that is the same on every call, such as a layer's padding.
        is_setting = not (sources.inputs or sources.is_learnt)
        if self._obstacle(sources) or not (place in self.fixed or is_setting):
            return None
        value: torch.Tensor = self._example.run(steps, ends[0])[0]
        with recording.unrecorded():
            listed, has_nan = value.tolist(), bool(value.isnan().any())
        if has_nan:
            return None
        assumption = Assumption(place, f"a value is {reprlib.repr(listed)}", sources)
        self._assert(_equals(tensor, listed, value.shape), assumption)
        return value

    def _with_static_sizes(self, result: Any, args: Any) -> Any:
        """torch never learns the count, or it would fold the assertion when it traces again."""
        made = export_symbols.traced_symbols_in(result) & self._origins.keys()
        is_view = nodes.storages_in(result) & nodes.storages_in(args)
        if not made or is_view or not self._is_recording():
            return result
        made -= export_symbols.traced_symbols_in(args)

        def static(tensor: torch.Tensor) -> torch.Tensor:
            for dim, size in enumerate(tensor.shape):
                symbol = export_symbols.as_traced(size)
                if symbol in made and (count := self._count(symbol, size)) is not None:
                    tensor = tensor.index_select(dim, torch.arange(count, device=tensor.device))
            return tensor

        return trees.map_tensors(static, result)

    def _count(self, symbol: Symbol, size: Any) -> int | None:
        if symbol not in self._sizes and (place := self._origins[symbol]) in self.fixed:
            steps = self._example.slice_of(symbols=[symbol])
            if self._may_fix(symbol):
                sources = self._example.sources_of(steps)
                count = self._sizes[symbol] = self._example.run(steps)[1][symbol]
                holds = torch.scalar_tensor(size, dtype=torch.int64, device="cpu") == count
                self._assert(holds, Assumption(place, f"a size is {count}", sources))
        return self._sizes.get(symbol)

    def _assert(self, holds: torch.Tensor, assumption: Assumption) -> None:
        self._assumptions.append(assumption)
        nodes.ASSERT_ASYNC(holds, assumption.message)

    def _answer(self, shape_env: Any, test: Expr) -> Expr | None:
        place = model_lines.running()
        if place is None or place not in self.tested or not self._is_test_of_sizes(test):
            return None
        symbols = export_symbols.unbacked_in(test)
        comparisons = [t for t, one in self._tests.items() if one.place == place and t.is_Equality]
        if len(comparisons) > _MOST_COMPARISONS:  # of a list's items, which one assertion covers
            return None
        steps = self._example.slice_of(symbols=symbols)
        sources = self._example.sources_of(steps)
        binders = filter(None, map(self._binder_of, symbols))
        are_sizes = all(nodes.tensors_in(held_by(binder)) for binder in binders)
        if sources.is_random or (self._obstacle(sources) and not are_sizes):
            return None
        outcome = export_symbols.evaluate(test, self._example.run(steps)[1])
        claim = test if outcome else ~test
        # A size that changes with every call is still seldom 0 or 1.
        if self._obstacle(sources) and not export_symbols.holds_for_large_sizes(claim):
            return None
        if claim.is_Equality and len(symbols) == 1:  # a constant serves later lines better
            return None
        export_symbols.assume(shape_env, claim)
        self._tests[claim] = Assumption(place, f"sizes satisfy `{claim}`", sources)
        self._assumptions.append(self._tests[claim])
        return None if any(export_symbols.is_pinned(shape_env, s) for s in symbols) else outcome


def _equals(tensor: torch.Tensor, listed: Any, shape: torch.Size) -> torch.Tensor:
    """A dynamic size must be the example's too, and export says so if it cannot be."""
    if not shape:
        return tensor == listed  # type: ignore[no-any-return]
    expected = torch.tensor(listed, dtype=tensor.dtype, device=tensor.device).view(shape)
    return (tensor.view(shape) == expected).all()
