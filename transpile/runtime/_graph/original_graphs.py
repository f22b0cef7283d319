"""How `torch.compile` alone would have run a graph's nodes: in which graphs, and which as Python.

It shows what a repaired graph must make up for, and spares the others that cost.
"""

from __future__ import annotations

import bisect
import operator
import re
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch.fx import Graph, Node

from transpile.runtime._graph import node_tags
from transpile.runtime._private import broken_frames, frame_graphs, nodes
from transpile.runtime._private.broken_frames import DEFAULT_DEVICE_FILE, BrokenFrame
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace

_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_UNSEEN = (RUNTIME_FOLDER, DEFAULT_DEVICE_FILE)


@dataclass
class OriginalGraphs:
    ends: list[Node] = field(default_factory=list)
    """The last node before each break, in order."""
    before_operators: list[Node] = field(default_factory=list)
    """The node before each operator that would have been a break."""
    frames: dict[CodeType, BrokenFrame] = field(default_factory=dict)
    """Those that were running at a site. The break would have split each of them."""

    @property
    def are_unknown(self) -> bool:
        """Whether the graph lost its breaks in a way that leaves no site to go by."""
        return not self.frames

    @property
    def has_eager_frames(self) -> bool:
        return any(frame.is_eager for frame in self.frames.values())

    def is_eager_frame(self, trace: Trace) -> bool:
        """Whether Dynamo would have given up on the very frame that it is compiling."""
        frame = self.frames.get(trace.output.root_tx.f_code)
        return frame is not None and frame.is_eager

    def is_eager(self, node: Node) -> bool:
        """Whether Dynamo would have given up on the frame that runs `node`."""
        eager = (frame for frame in self.frames.values() if frame.is_eager)
        stack = _stack_of(node)
        return bool(stack) and any(frame.holds(*stack[-1]) for frame in eager)

    def is_under_eager_frame(self, node: Node) -> bool:
        """Whether Dynamo would have given up on that frame, or on one of its callers."""
        eager = (frame for frame in self.frames.values() if frame.is_eager)
        return any(frame.holds(*place) for frame in eager for place in _stack_of(node))

    def catching(self, node: Node) -> list[BrokenFrame]:
        """The frames in which `node` runs under an `except`."""
        return [
            frame
            for frame in self.frames.values()
            if frame.lines_under_except
            and any(f == frame.file and n in frame.lines_under_except for f, n in _stack_of(node))
        ]

    def graph_of(self, node: Node) -> object:
        """Equal for nodes that would have been in one graph."""
        if self.is_eager(node):
            return node
        places = _stack_of(node)
        running = [any(f.holds(*place) for place in places) for f in self.frames.values()]
        passed = sum(before.next < node for before in self.before_operators)
        return bisect.bisect_left(self.ends, node), passed, *running


def of(trace: Trace) -> OriginalGraphs:
    return trace.shared("segments", OriginalGraphs)


def note_site(trace: Trace) -> None:
    segments = of(trace)
    # A lifted call would have run by itself, between two graphs.
    after = trace.newest_node() if trace.entry == "apply" else None
    for end in filter(None, (trace.last_node, after)):
        bisect.insort(segments.ends, end)
    for code, frame in broken_frames.around(trace, segments.frames):
        segments.frames[code] = frame


def note_operator(trace: Trace) -> None:
    """For one that is about to be added, and that would have run by itself between two graphs."""
    of(trace).before_operators.extend(filter(None, [trace.newest_node()]))


def may_fail_backend(node: Node) -> bool:
    """Whether `node` indexes by a 0-d tensor. AOTAutograd fails on that, and the frame is eager."""
    indices = node.all_input_nodes[1:] if node.target is operator.getitem else []
    tensors = nodes.tensors_of(indices)
    return node_tags.is_item(node) or any(t.dim() == 0 and t.dtype != torch.bool for t in tensors)


def may_be_skipped(trace: Trace, graph: Graph) -> bool:
    """Whether torch would fail on `graph`, or has given up on its frame for earlier inputs.

    It notes this graph for the frame's later ones, since torch does not try again.
    """
    earlier = frame_graphs.state(trace)
    is_skipped = any(map(may_fail_backend, graph.nodes)) or bool(earlier.get("is eager"))
    earlier["is eager"] = is_skipped or of(trace).is_eager_frame(trace)
    return is_skipped


def _stack_of(node: Node) -> list[tuple[str, int]]:
    """Outermost first. A node that the runtime added belongs with the one before it."""
    while not node.stack_trace and node.op != "root":
        node = node.prev
    places = _FRAME.findall(node.stack_trace or "")
    return [(file, int(line)) for file, line in places if not file.startswith(_UNSEEN)]
