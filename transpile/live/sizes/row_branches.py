"""If-conversion of tests for an empty selection. An arm that is not taken runs on no rows.

It works on the bytecode, since only a trace shows which sizes a test is about.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from transpile.live._dynamo import capture_flags, frame_paths, unbacked
from transpile.live.sizes import selections
from transpile.live.sizes.empty_work import EmptyWork
from transpile.runtime._autograd import conditional_edges
from transpile.runtime._branches import alias_checks, lazy_modules
from transpile.runtime._branches.loops import MOST_ITERATIONS, TOO_LONG
from transpile.runtime._branches.merging import Merger
from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import aliasing, deferred_stores, node_tags, predication
from transpile.runtime._graph.truth_values import truth_of
from transpile.runtime._operators import audit, costs
from transpile.runtime._private import breaks, hooks, nodes, replays, surroundings, values
from transpile.runtime._private.arms import Arm, tracing_arm
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_in
from transpile.runtime._symbolic import dispatch, mask_indexing, metadata_queries

Start = Callable[[], object]
_MOST_COPIED_ELEMENTS = 1 << 20
_MOST_IDLE = 4
"""How many more iterations than rows a loop may have."""
_SELECTS = "unless", "when", "where"
_COUNTS = "any", "count_nonzero", "sum"
_COMPARISONS = audit.names("eq ge gt le logical_not lt ne invert")


def begin(trace: Trace) -> None:
    frame_paths.around(trace, frame_paths.TESTS, _test)


def _test(trace: Trace, jump: Callable[[], None]) -> None:
    frame = trace.tx
    condition = frame.stack[-1].realize()
    if not _may_ask_for_rows(condition) or not may_convert(site := Trace(frame)):
        return jump()
    if frame.f_code.co_filename.startswith(RUNTIME_FOLDER) and frame.f_code.co_name not in _SELECTS:
        hooks.break_graph("a test of a size is converted as it was written")

    def start(outcome: bool) -> None:
        frame.push(values.constant(outcome))
        jump()

    frame.pop()
    starts = [functools.partial(start, outcome) for outcome in (True, False)]
    convert(site, frame_paths.Fork(frame), condition, starts)


def _may_ask_for_rows(condition: Value) -> bool:
    if carried_in(condition):
        return False
    if values.is_symbol(condition):
        test = values.example(condition)
        if isinstance(test, torch.SymFloat) or not unbacked.symbols_in(test):
            return False
        truth = test if isinstance(test, torch.SymBool) else test != 0
        return not (unbacked.is_known(truth) or unbacked.is_known(torch.sym_not(truth)))
    if not values.is_plain_tensor(condition) or values.example(condition).dim():
        return False
    node = values.node_of(condition)
    while nodes.name_of(node) in _COMPARISONS and len(node.all_input_nodes) == 1:
        (node,) = node.all_input_nodes
    counted = nodes.tensors_of(node.all_input_nodes[:1])
    return nodes.name_of(node) in _COUNTS and [one.dtype for one in counted] == [torch.bool]


def may_convert(site: Trace) -> bool:
    is_shut_in = surroundings.is_in_transform(site) or surroundings.is_inside_except(site)
    return breaks.may_repair(site) and not (is_shut_in or breaks.is_refused(site))


def convert(site: Trace, fork: frame_paths.Fork, condition: Value, starts: Sequence[Start]) -> None:
    """`starts` lead into the arm for a true condition, and into the other."""
    try:
        _convert(site, fork, condition, starts)
    except Exception as error:
        if isinstance(error, breaks.RESTART) or frame_paths.is_graph_break(error):
            raise  # The search may have a repair for what the arm holds.
        # A test of a size need not break yet: the graph may assume its outcome.
        own = breaks.site_of(site)._replace(logs_itself=values.is_symbol(condition))
        breaks.take_back(site, [own], error)


def _convert(
    site: Trace, fork: frame_paths.Fork, condition: Value, starts: Sequence[Start]
) -> None:
    hooks.allow_buffer_assignment(site)
    lazy_modules.watch(site)
    dispatch.begin(site)  # A merged number is a traced one.
    eager_fallback.require(site)  # An operator may raise for lack of rows.
    breaks.serve(site)
    predicate = truth_of(site, condition)
    flags = predicate, site.emit(torch.logical_not, predicate)
    taken = values.node_of(flags[0]), values.node_of(flags[1])
    first, second = (
        _Side(site, functools.partial(fork.follow, start), flag, condition, flag is predicate)
        for start, flag in zip(starts, flags, strict=True)
    )
    _check_cost(site, first.work, second.work)
    earlier = map(nodes.tensors_of, (first.arm.nodes, audit.inputs_of(first.arm.nodes)))
    if second.work.writes and (obstacle := nodes.backward_obstacle(*earlier)):
        raise Refusal(f"an arm {obstacle}")
    arms, written = (first.arm, second.arm), dict[Node, Node]()
    if first.writes_in_vain or second.writes_in_vain:
        written = predication.redirect_writes(site, arms, taken)
    for side in () if written else (first, second):
        for node in side.work.writes:
            _mark_write(node, side.reached)
    merger = _RowMerger(site, flags, list(written), (first.work, second.work))
    fork.join(merger.merge)
    merger.merge_stores(*arms)
    deferred_stores.schedule(site)
    selects = [*written.values(), *merger.selects]
    metadata_queries.watch(site, selects)
    alias_checks.watch(site, merger.selects, arms)
    for select in selects:
        conditional_edges.mark_select(select, taken)


def _mark_write(node: Node, taken: Node) -> None:
    conditional_edges.mark_write(node, taken)
    if (target := aliasing.owner_of(node.all_input_nodes[0])).op == "placeholder":
        if nodes.likely_size(nodes.example(target).numel()) > _MOST_COPIED_ELEMENTS:
            raise Refusal("an arm writes rows of a large input, of which the graph needs a copy")
        node_tags.mark_as_written_if(node, node_tags.condition_of_write(node) or taken)


def _check_cost(site: Trace, first: EmptyWork, second: EmptyWork) -> None:
    iterations = site.shared("iterations on rows", collections.Counter[object])
    iterations[loop := surroundings.loop_of(site)] += 1
    in_vain = map(replays.replay_of, [*first.others, *second.others])
    if costs.share_of_limit(in_vain) * iterations[loop] ** 2 > 1:  # to bound a loop's total too
        raise Refusal("an arm is too heavy to run when not taken")
    if iterations[loop] > MOST_ITERATIONS:
        hooks.break_graph(TOO_LONG)
    # With fewer rows than experts, as in decoding, the original skips most of its loop.
    sizes, least = first.zeros | second.zeros, iterations[loop] - _MOST_IDLE
    searches = filter(capture_flags.is_capture, reversed(site.graph.nodes)) if sizes else ()
    own = (node for node in searches if unbacked.symbols_in(nodes.example(node)) & sizes)
    for mask in nodes.tensors_of(node.all_input_nodes[0] for node in itertools.islice(own, 1)):
        if least > 0 and mask.dim() and not unbacked.symbols_in(mask) and mask.numel() < least:
            hooks.break_graph("most iterations of a loop would have no rows, and run in vain")


class _Side:
    """An arm, once it is traced and harmless."""

    def __init__(
        self, site: Trace, run: Callable[[], None], flag: Value, condition: Value, outcome: bool
    ) -> None:
        taken, earlier_stores = values.node_of(flag), len(deferred_stores.waiting(site))
        with (
            selections.only_if(site, site.term(flag)) as selected,
            mask_indexing.own_masks(site),
            tracing_arm(site) as arm,
            unbacked.uncounted_assertions(site),
        ):
            run()
        unbacked.count_assertions(site)
        zeros = set()
        if values.is_symbol(condition):
            zeros = unbacked.zero_unless(site, values.example(condition), outcome)
        self.arm: Arm = arm
        self.reached: Node = selected.taken.node
        self.work = work = EmptyWork(arm.nodes, zeros)
        if unbacked.rules_out(site, work.zeros):
            raise Refusal("an arm needs at least one row")
        for node, harmless in audit.check_arm(work.others).items():
            predication.make_total(arm, node, harmless, taken)
        predication.restrict_effects(arm, taken)
        deferred_stores.restrict(site, earlier_stores, flag)
        for node in work.on_rows:
            conditional_edges.mark_as_on_rows(node)
        outer = audit.storages_of(audit.inputs_of(arm.nodes))
        self.writes_in_vain = bool(outer & audit.outer_writes(work.others))


class _RowMerger(Merger):
    """Rows, or their count, need no select if the other arm gives what they are when empty."""

    def __init__(
        self,
        trace: Trace,
        taken: tuple[Value, Value],
        written: list[Node],
        work: tuple[EmptyWork, EmptyWork],
    ) -> None:
        super().__init__(trace, taken, written)
        self._work = work

    def _merge(self, first: Value, second: Value, what: str) -> Value:
        pair = [first, second]
        for side, work in enumerate(self._work):
            own, other = pair[side], pair[1 - side]
            if _is_count(own) and _is_count(other):
                counts = (unbacked.given(work.zeros, _count_in(one)) for one in pair)
                if operator.eq(*counts):
                    return own
            elif values.is_tensor(own) and values.is_tensor(other):
                pair[1 - side] = self._sized_like(own, other, work)
        return super()._merge(pair[0], pair[1], what)

    def _sized_like(self, rows: Value, other: Value, work: EmptyWork) -> Value:
        ours, theirs = values.example(rows), values.example(other)
        shapes = [[unbacked.given(work.zeros, n) for n in one.shape] for one in (ours, theirs)]
        is_alike = shapes[0] == shapes[1] and (ours.dtype, ours.device) == (
            theirs.dtype,
            theirs.device,
        )
        if not (is_alike and work.is_empty(ours)) or unbacked.is_known(
            ours.numel() == theirs.numel()
        ):
            return other
        # The sum of no elements keeps the other arm's edges.
        trace = self._trace
        nothing = trace.emit("sum", other, dtype=theirs.dtype)
        return trace.emit(torch.add, trace.emit(torch.zeros_like, rows), nothing)


def _is_count(value: Value) -> bool:
    return values.type_of(value) is int and not carried_in(value)


def _count_in(value: Value) -> object:
    return values.example(value) if values.is_symbol(value) else values.as_immutable(value)
