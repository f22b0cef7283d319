"""Finds the state that an exported program would drop or corrupt."""

from __future__ import annotations

import contextlib
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from transpile.live._dynamo import export_patches, stores
from transpile.live.breaks import Place
from transpile.live.export.line_tracer import LineTracer, hooked
from transpile.live.files import is_internal
from transpile.live.state.holders import Fields, Holder, Members, named_arguments
from transpile.live.state.random_generators import RandomState, Seed, outlives_call
from transpile.live.state.scopes import MODEL
from transpile.live.state.snapshot import Change, Snapshot
from transpile.live.state.tensors import is_ordinary
from transpile.live.state.walk import Walk
from transpile.runtime._private import nodes, recorded_nodes, recording

DATA = "the `.data` of a tensor"
_CONVERSIONS = torch.Tensor.__array__, torch.Tensor.numpy, torch.Tensor.tolist
"""The reads of a real tensor that leave no node in the graph."""
_SEED = "the seed of a torch generator"
_DEFAULT = "torch.default_generator"
_NOT_SEEDED = "which an exported program would not set again. Seed it outside the model"
_ONE_DRAW = "so an exported program would repeat one draw on every call. Draw with torch"


class Dropped(NamedTuple):
    name: str
    place: Place | None
    why: str = "which an exported program would not keep"


class DroppedState(Exception):
    def __init__(self, found: list[Dropped]) -> None:
        super().__init__(found)
        self.found = found


def snapshot_of(model: torch.nn.Module) -> Snapshot:
    snapshot = Snapshot([("self", model)], MODEL)
    snapshot.save_global_generators()
    _save_real_tensors(snapshot)
    return snapshot


def _save_real_tensors(snapshot: Snapshot) -> None:
    """Export runs on fakes of the parameters and buffers, but on any other tensor itself."""
    tables = (holder for holder in snapshot.holders if isinstance(holder, Members))
    faked = {name for table in tables for name, _ in table.parts()}
    others = (tensor for name, tensor in snapshot.tensors.items() if name not in faked)
    snapshot.save_tensors(filter(is_ordinary, others))


@contextlib.contextmanager
def refusing_in_strict(model: torch.nn.Module) -> Iterator[None]:
    """Dynamo changes nothing for real, and knows of every store."""
    found: list[Dropped] = []

    def report(made: list[stores.Store]) -> None:
        own = (store for store in made if not _is_derived(store.owner, store.key))
        found[:] = [Dropped(store.name, _place_of(store)) for store in own]

    with hooked(model, *stores.hooks_for(report)):
        yield
    if found:
        raise DroppedState(found)


def _place_of(store: stores.Store) -> Place | None:
    places = []
    for stack in store.stacks:
        own = [(f.filename, f.lineno or 0) for f in stack if not is_internal(f.filename)]
        places += own[-1:]
    naming = (place for place in places if str(store.key) in linecache.getline(*place))
    return next(naming, places[0] if places else None)


def _is_derived(owner: object, key: object) -> bool:
    """torch's own layers store some attributes that they work out afresh on every call."""
    if issubclass(type(owner), torch.nn.RNNBase):
        return str(key).startswith("_flat_weight")
    hooks = vars(owner)["_forward_pre_hooks"] if isinstance(owner, torch.nn.Module) else {}
    own = [vars(hook) for hook in hooks.values() if type(hook).__module__.startswith("torch.nn.")]
    return any(key == fields.get("name", fields.get("_tensor_name", ())) for fields in own)


class NonStrictWatch:
    """Non-strict export runs the model for real. So this compares its state before and after."""

    def __init__(self, model: torch.nn.Module, real: Snapshot) -> None:
        self._model, self._real = model, real
        self._places: dict[str, Place] = {}
        self._suspects: set[str] = set()
        """The paths of the holders that an earlier run has changed."""
        self.notes: list[str] = []
        """The stores that the program leaves out, since it never reads them."""

    def run(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        try:
            return self._run(export, None)
        except DroppedState:
            self._real.restore()
        return self._run(export, self._look)  # line by line, to see where the stores are

    def _run(
        self, export: Callable[[], ExportedProgram], look: Callable[[Place], None] | None
    ) -> ExportedProgram:
        self._tracer = LineTracer(self._add_globals, look)
        self._state = self._inputs = self._outside = Snapshot([], MODEL)
        self._data_stores, self._converted = list[Dropped](), set[object]()
        try:
            with (
                self._tracer.ready(),
                export_patches.recording_data(self._tracer.is_of_model, self._note_data_store),
                export_patches.substituting(dict.fromkeys(_CONVERSIONS, self._convert)),
                hooked(self._model, self._before, self._after),
            ):
                program = export()
            self._check_generators(program)
            return program
        finally:
            self._outside.restore()
            for holder in self._inputs.holders:
                if isinstance(holder, Seed):
                    holder.restore()

    def _check_generators(self, program: ExportedProgram) -> None:
        """One that the model makes in each call would be made once, and then run on."""
        for constant in program.constants.values():
            if isinstance(constant, torch.Generator) and not outlives_call(constant):
                raise DroppedState([Dropped(_SEED, None, _NOT_SEEDED)])

    def _before(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._state = Snapshot([("self", model)], MODEL)
        self._inputs = Snapshot(named_arguments(args, kwargs), MODEL)
        self._outside = Snapshot([(_DEFAULT, torch.default_generator)], MODEL, self._state.objects)
        holders = self._state.holders + self._inputs.holders + self._outside.holders
        self._watched: list[Holder] = []
        self._watch(holders)
        self._tracer.start()

    def _add_globals(self, frame: types.FrameType) -> None:
        known = len(self._outside.holders)
        self._outside.add_globals(frame.f_globals, frame.f_code)
        _save_real_tensors(self._outside)
        self._watch(self._outside.holders[known:])

    def _note_data_store(self, frame: types.FrameType) -> None:
        self._data_stores.append(Dropped(DATA, (frame.f_code.co_filename, frame.f_lineno)))

    def _convert(self, convert: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._converted.add(nodes.storage(tensor))
        return convert(tensor, *args, **kwargs)

    def _watch(self, holders: list[Holder]) -> None:
        for holder in holders:
            if isinstance(holder, Seed):
                holder.perturb()
            if holder.path in self._suspects:
                self._watched.append(holder)

    def _look(self, place: Place) -> None:
        if recording.is_recording():
            recording.place_new_nodes(*place)
        for holder in self._watched:
            for key in holder.changed_keys():
                self._places.setdefault(holder.name_of(key), place)

    def _after(self, model: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self._tracer.stop()
        if unnoticed := self._tracer.unnoticed():
            raise unnoticed
        returned = Walk([("result", result)], MODEL)
        changes = self._state.changes() + self._outside.changes()
        changes += [
            change
            for change in self._inputs.changes()
            if returned.objects.keys().isdisjoint(
                [id(change.holder.target), id(change.holder.owner)]
            )
        ]
        found = {dropped.name: dropped for dropped in self._data_stores}
        for place in self._tracer.seedings:
            found[_SEED] = Dropped(_SEED, place, _NOT_SEEDED)
            changes = [change for change in changes if change.holder.path != _DEFAULT]
        unread = list(filter(self._is_unread, changes))
        self.notes = [
            f"`{one.name}` is not stored, since the program never reads it"
            for one in unread
            if not _is_derived(one.holder.owner, one.key)
        ]
        for change in unread:  # or torch would complain
            change.holder.target[change.key] = change.holder.held[change.key]
        for change in (change for change in changes if change not in unread):
            holder, name = change.holder, change.name
            if not self._is_kept(change, returned) and not _is_derived(holder.owner, change.key):
                self._suspects.add(holder.path)
                found[name] = Dropped(f"`{name}`", self._places.get(name), *self._alias_of(change))
                if isinstance(holder, Seed):
                    found[name] = Dropped(f"the seed of `{name}`", found[name].place, _NOT_SEEDED)
                elif isinstance(holder, RandomState):
                    found[name] = Dropped(f"the state of `{name}`", found[name].place, _ONE_DRAW)
        if found:
            raise DroppedState(list(found.values()))

    def _is_kept(self, change: Change, returned: Walk) -> bool:
        """Export turns a store into a buffer of the model itself into a copy at the end."""
        if change.holder.target is not vars(self._model)["_buffers"]:
            return False
        old, new = change.holder.held.get(change.key), change.holder.target.get(change.key)
        if old is None or new is None or (old.dtype, old.dim()) != (new.dtype, new.dim()):
            return False
        return (
            all(map(nodes.is_same_size, old.shape, new.shape))
            and not self._alias_of(change)
            and not _sharing(old, returned)
            and not _sharing(new, self._state)
            and not _sharing(new, self._inputs)
        )

    def _is_unread(self, change: Change) -> bool:
        """Whether it only replaces a module's tensor, on whose old value no call depends."""
        holder = change.holder
        is_attribute = isinstance(holder, Fields) and isinstance(holder.owner, torch.nn.Module)
        if not is_attribute or holder.target is vars(self._model)["_buffers"]:
            return False
        pair: list[Any] = [holder.held.get(change.key), holder.target.get(change.key)]
        if not all(map(torch.is_tensor, pair)) or isinstance(pair[0], torch.nn.Parameter):
            return False
        old, new = ((t.dtype, t.device, *map(nodes.likely_size, t.shape)) for t in pair)
        return old == new and nodes.storage(pair[0]) not in self._converted | _memory_in_use()

    def _alias_of(self, change: Change) -> list[str]:
        old = self._real.tensors.get(change.name)
        others = [] if old is None else [n for n in _sharing(old, self._real) if n != change.name]
        return [f"which shares its memory with `{name}`" for name in others[:1]]


def _memory_in_use() -> set[object]:
    """That of the inputs and constants which the recorded graph reads."""
    used = [node for node in recording.last_node().graph.nodes if node.users]
    constants = [recorded_nodes.fetched_by(node) for node in used if node.op == "get_attr"]
    inputs = (node for node in used if node.op == "placeholder")
    return nodes.storages_in(constants) | recorded_nodes.memory_of(*inputs)


def _sharing(tensor: torch.Tensor, state: Walk) -> list[str]:
    memory = nodes.storage(tensor)
    return [name for name, other in state.tensors.items() if nodes.storage(other) == memory]
