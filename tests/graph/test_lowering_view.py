"""Slots, instructions and extents of the read-only view."""

import dataclasses
import pickle

import pytest
import torch
from stablehlo_support import exported, line_of
from torch import nn
from torch.export import Dim

from transpile.graph import DecompositionTable, LoweringError, OperatorModule, lower
from transpile.graph.lowering import errors
from transpile.graph.lowering.program import Slot

ours = OperatorModule("lowering_view")


@ours.operator(kernel=lambda x: {"a": x, "b": x}, pure=False, differentiable=False)
def noisy(x, *, level: int = 2, label: str = "n"):
    return {"a": x + level, "b": x - level}


@ours.operator(kernel=lambda x: x, pure=True, differentiable=False, decomposition=lambda x: x.neg())
def negated(x):
    return -x.numpy()


@torch.library.custom_op("lowering_view_foreign::fill", mutates_args=["x"])
def fill(x: torch.Tensor) -> None:
    x.fill_(1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x, scale):
        self.calls += 1
        values, places = self.linear(x).max(1)  # max
        with torch.no_grad():
            x = x.cos()
            x = x.sin()  # block
        return None, torch.cat([values, places]) * scale, x


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Counting(), (torch.ones(4, 3), 2))


@pytest.fixture(scope="module")
def view(program):
    return lower(program)


def find(view, name):
    return next(each for each in view.instructions if each.name == name)


def test_each_slot_is_written_once_before_it_is_read(view):
    written = list(view.input_slots)
    for instruction in view.instructions:
        assert set(instruction.input_slots) <= set(written)
        written += instruction.output_slots
    assert written == list(range(view.slot_count))
    assert [(port.kind, port.name) for port in (*view.inputs, *view.outputs)] == [
        ("parameter", "linear.weight"),
        ("parameter", "linear.bias"),
        ("buffer", "calls"),
        ("argument", "x"),
        ("buffer", "calls"),
        ("result", "1"),
        ("result", "2"),
    ]
    assert [str(view.slot_types[slot]) for slot in view.output_slots] == [
        "float32[]",
        "float32[8]",
        "float32[4, 3]",
    ]
    assert list(view.state) == ["linear.weight", "linear.bias", "calls"]


def test_an_instruction(view):
    best = find(view, "aten.max.dim")
    assert (best.kind, best.attributes) == ("known", {"dim": 1, "keepdim": False})
    assert isinstance(best.arguments["self"], Slot)
    assert [kind.dtype for kind in best.output_types] == [torch.float32, torch.int64]
    assert best.static_shape(1) == (4,)
    assert best.location == line_of(Counting, "max")
    assert find(view, "aten.sin.default").location == line_of(Counting, "block")
    assert find(view, "aten.cat.default").input_slots == best.output_slots
    assert "%7: float32[4], %8: int64[4] = aten.max.dim(self=%6, dim=1, keepdim=False)" in str(view)


def test_it_is_read_only_and_leaves_the_program_alone(program, view):
    with pytest.raises(dataclasses.FrozenInstanceError):
        view.instructions = ()
    with pytest.raises(TypeError):
        view.instructions[0].arguments["alpha"] = 2
    assert find(view, "aten.permute.default").attributes == {"dims": (1, 0)}
    assert "aten.linear" in str(program.graph)


def test_the_table_decides_what_stays_whole(program):
    assert find(lower(program, {}), "aten.linear.default").kind == "unsupported"


def test_extensions_and_unsupported_operators():
    def model(x):
        y = noisy(negated(x), label="m")["b"]
        fill(y)
        return torch.linalg.qr(y)[1]

    program = exported(model, torch.ones(2, 2))
    view = lower(program)
    unknown = [(each.name, each.kind) for each in view.instructions if each.kind != "known"]
    assert unknown == [
        ("lowering_view.noisy", "extension"),
        ("lowering_view_foreign.fill.default", "unsupported"),
        ("aten.linalg_qr.default", "unsupported"),
    ]
    call = find(view, "lowering_view.noisy")
    assert call.attributes == {"level": 2, "label": "m"}
    assert (len(call.input_slots), len(call.output_slots)) == (1, 2)
    assert find(view, "aten.neg.default").kind == "known"
    assert call.output_slots[1] in find(view, unknown[1][0]).input_slots
    whole = lower(program, DecompositionTable("core"))
    assert find(whole, "lowering_view.negated").kind == "extension"


def test_regions():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    branch = find(lower(exported(model, torch.ones(2))), "cond")
    names = [[each.name for each in arm.instructions] for arm in branch.regions]
    assert names == [["aten.sin.default"], ["aten.cos.default"]]
    assert list(branch.arguments) == ["predicate", "operands"]


@pytest.fixture(scope="module")
def dynamic():
    def model(x, y, count):
        return torch.cat([x, y, x]), x[0].nonzero(), torch.zeros(count.item()), y.sum(0)

    rows = Dim("rows", max=50)
    shapes = (({0: rows}, {0: 2 * rows + 1}, None),)
    example = torch.ones(4, 3), torch.ones(9, 3), torch.tensor(5)
    return lower(exported(model, *example, dynamic_shapes=shapes))


def test_extents(dynamic):
    extents = [dynamic.slot_types[slot].extents[0] for slot in dynamic.output_slots]
    assert [(each.kind, each.size, each.expression) for each in extents] == [
        ("exact", None, "4*args_0.shape[0] + 1"),
        ("upper_bound", 3, None),
        ("unknown", None, None),
        ("exact", 3, None),
    ]
    assert str(dynamic.slot_types[1]) == "float32[args_1.shape[0], 3]"
    joined = find(dynamic, "aten.cat.default")
    assert joined.static_shape(0, {"args_0": (10, 3)}) == (41, 3)
    assert joined.static_shape(0, {"args_1": torch.Size([21, 3])}) == (41, 3)


@pytest.mark.parametrize(
    ("name", "output", "kind", "axis", "message"),
    [
        ("cat", 1, errors.MissingOutputError, None, "output 1: the instruction has 1 output"),
        ("cat", -1, errors.MissingOutputError, None, "output -1"),
        ("cat", 0, errors.UnevaluableExtentError, 0, r"output 0, axis 0: the extent is 4\*args_0"),
        ("nonzero", 0, errors.NonStaticExtentError, 0, "output 0, axis 0: .* at most 3"),
        ("full", 0, errors.NonStaticExtentError, 0, "output 0, axis 0: .* no known bound"),
    ],
)
def test_a_shape_that_is_not_static(dynamic, name, output, kind, axis, message):
    name = f"aten.{name}.default"
    with pytest.raises(kind, match=f"{name}, {message}") as raised:
        find(dynamic, name).static_shape(output)
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, LoweringError)
    assert (error.operator, error.output, error.axis) == (name, output, axis)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (4, 3)}, "no input is named 'x'"),
        ({"args_0": (4,)}, "has 2 axes"),
        ({"args_0": (4, 5)}, r"args_0.shape\[1\] == 5"),
        ({"args_0": (51, 3)}, r"args_0.shape\[0\] == 51"),
        ({"args_1": (8, 3)}, r"args_1.shape\[0\] == 8"),
        ({"args_0": (4, 3), "args_1": (11, 3)}, r"args_1.shape\[0\] == 11"),
    ],
)
def test_shapes_that_the_program_does_not_take(dynamic, shapes, message):
    with pytest.raises(ValueError, match=message):
        find(dynamic, "aten.cat.default").static_shape(0, shapes)


def test_only_an_exported_program_is_taken():
    with pytest.raises(TypeError, match="expected an ExportedProgram.* not Linear"):
        lower(nn.Linear(1, 1))
