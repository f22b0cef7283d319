"""Registered operators under torch.compile, autograd and export."""

import collections
import dataclasses
import io
import math

import numpy as np
import pytest
import scipy.special
import torch
from operator_helpers import OPAQUE, Calling, fresh_module, same, whole
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import transpile
from transpile.graph import Operator, OperatorModule, TensorType
from transpile.graph._private.schemas import arguments_of
from transpile.graph.operators.extensions import extension_decompositions, extension_of

module = pytest.fixture(fresh_module, name="module")
special = OperatorModule("compile_tests")


def bessel_types(x):
    return {"value": x, "parts": (None, TensorType(x.shape, torch.bool))}


def bessel_backward(gradient, x, *, order, scale):
    assert gradient["parts"] == (None, None)
    return gradient["value"].numpy() * scale * scipy.special.ivp(order, x.numpy())


@special.operator(kernel=bessel_types, backward=bessel_backward, pure=True)
def bessel(x, *, order: int = 0, scale=1.0):
    value = scale * scipy.special.iv(order, x.numpy())
    return {"parts": (None, value > 1), "value": value}


def model(x):
    found = bessel(x.t() * 2, 1, scale=3)
    return torch.where(found["parts"][1], found["value"], -found["value"]) + bessel(x.t())["value"]


def expected(x):
    value = 3 * torch.special.i1(x.t() * 2)
    return torch.where(value > 1, value, -value) + torch.special.i0(x.t())


def sample(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(*shape, dtype=torch.float64, generator=generator).requires_grad_()


def assert_same_with_gradients(function, reference, x):
    found, wanted = function(x), reference(x)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_scipy_compiles_whole_for_every_size(backend):
    torch.compiler.reset()
    compiled = whole(model, backend, dynamic=True)
    assert_same_with_gradients(compiled, expected, sample(3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(compiled, expected, sample(7, 5))


def test_opcheck_and_gradcheck():
    report = torch.library.opcheck(bessel.overload, (sample(3, 2),), {"order": 1, "scale": 2.0})
    assert set(report.values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda x: bessel(x, 2, scale=0.5)["value"], sample(4))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("export", [torch.export.export, transpile.export])
def test_export_save_and_load(export, strict):
    shapes = {"x": {0: torch.export.Dim("rows")}}
    program = export(Calling(model), (sample(3, 4).detach(),), dynamic_shapes=shapes, strict=strict)
    program = reloaded(program)
    found = [(extension_of(node.target), arguments_of(node)) for node in program.graph.nodes]
    assert [(op.name, op.is_pure, {n: by[n] for n in op.attributes}) for op, by in found if op] == [
        ("compile_tests.bessel", True, {"order": 1, "scale": 3.0}),
        ("compile_tests.bessel", True, {"order": 0, "scale": 1.0}),
    ]
    assert_same_with_gradients(program.module(), expected, sample(6, 4))


def test_every_kind_of_attribute_arrives_as_given(module):
    seen = []

    @module.operator(kernel=lambda x, weight: x, pure=False, differentiable=False)
    def note(
        x,
        weight=None,
        *,
        mode="a'\"\n",
        kernel=(1, 2),
        op=0.0,
        token: float | None = None,
        flags: list[bool] = (),
        names=("a", "b"),
        limits=(math.inf, 1.5),
        empty: tuple[int, ...] = (),
        dtype=torch.int8,
        device: torch.device = "cpu",
    ):
        seen.append(
            repr([weight, mode, kernel, op, token, flags, names, limits, empty, dtype, device])
        )
        return x

    def call(x):
        return note(x, op=-0.0, kernel=[len(x), 3], flags=[True], token=math.nan)

    x = torch.ones(4)
    call(x)
    whole(call, "inductor", dynamic=True)(x)
    reloaded(torch.export.export(Calling(call), (x,))).module()(x)
    wanted = [None, "a'\"\n", (4, 3), -0.0, math.nan, (True,), ("a", "b"), (math.inf, 1.5), ()]
    assert seen == [repr([*wanted, torch.int8, torch.device("cpu")])] * 3


def test_a_size_stays_symbolic_and_a_float_is_guarded(module):
    @module.operator(kernel=lambda x, n: TensorType([n + 1], x.dtype), **OPAQUE)
    def fill(x, *, n: int, value: float):
        return torch.full([n + 1], value)

    counter = CompileCounter()
    compiled = whole(lambda x, value: fill(x, len(x), value), counter, dynamic=True)
    for size in (2, 5):
        assert compiled(torch.ones(size), 0.5).tolist() == [0.5] * (size + 1)
    assert counter.frame_count == 1
    compiled = whole(lambda x, value: fill(x, 1, value), dynamic=True)
    for value in (0.5, 1.5, 2.5):
        assert compiled(torch.ones(2), value).tolist() == [value] * 2


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    item: object


torch.export.register_dataclass(Box)


@pytest.mark.parametrize(
    "pack",
    [lambda x: [x], lambda x: Pair(x, {"a": x}), lambda x: Box(x), lambda x: None, lambda x: ()],
    ids=["list", "namedtuple", "dataclass", "none", "empty"],
)
def test_results_keep_their_structure(module, pack):
    packed = module.operator(kernel=pack, name="packed", **OPAQUE)(lambda x: pack(x))
    x = torch.ones(())
    assert repr(packed(x)) == repr(whole(lambda x: packed(x))(x)) == repr(pack(x))


def test_an_operator_without_inputs(module):
    @module.operator(kernel=lambda n: TensorType([n], torch.int64), **OPAQUE)
    def count(*, n: int):
        return np.arange(n, dtype=np.int64)[::-1]

    assert whole(lambda x: x + count(len(x)))(torch.ones(3)).tolist() == [3, 2, 1]


def test_inductor_cannot_overwrite_an_input_or_a_kept_buffer(module):
    table = np.arange(17, dtype=np.float32)

    @module.operator(kernel=lambda x: (x, x, x), **OPAQUE)
    def views(x):
        return torch.from_numpy(x.numpy()), x.t(), torch.from_numpy(table[1:].reshape(4, 4))

    def use(x):
        return [one + 1 for one in views(x)]

    x = torch.arange(16.0).reshape(4, 4)
    before = x.clone()
    assert_close(whole(use, "inductor")(x), [before + 1, before.t() + 1, before + 2])
    assert_close(x, before)
    assert table.tolist() == list(range(17))
    torch.library.opcheck(views.overload, (x,))


@pytest.mark.parametrize("dynamic", [False, True])
def test_data_dependent_sizes(module, dynamic):
    def types(x):
        count = TensorType.data_dependent(at_most=x.shape[0])
        return TensorType([count], x.dtype), TensorType([count], torch.int64)

    def backward(gradient, x, *, result):
        return torch.zeros_like(x).index_add(0, result[1], gradient[0])

    @module.operator(kernel=types, backward=backward, pure=True)
    def distinct(x):
        return np.unique(x.numpy(), return_index=True)

    def use(x):
        values, places = distinct(x)
        assert values.shape == places.shape and values.shape[0] <= x.shape[0]
        return values * places

    x = torch.tensor([3.0, 1, 3, 2], requires_grad=True)
    places = torch.tensor([1, 3, 0])
    assert_same_with_gradients(whole(use, dynamic=dynamic), lambda x: x[places] * places, x)
    program = reloaded(torch.export.export(Calling(use), (x.detach(),), strict=dynamic))
    assert program.module()(torch.tensor([5.0, 5, 5, 4])).tolist() == [12, 0]
    if not dynamic:
        assert [one.upper for one in program.range_constraints.values()] == [4]


def test_gradients_go_only_where_they_are_needed(module):
    def backward(gradient, x, y, z):
        return gradient * y, None, gradient

    @module.operator(kernel=lambda x, y, z: x, backward=backward, pure=True)
    def product(x, y, z=None):
        return x * y

    for call in (product, whole(lambda x, y: product(x, y))):
        x, y = torch.ones(2, requires_grad=True), torch.full([2], 3.0, requires_grad=True)
        call(x, y).mul_(2).sum().backward()
        assert (x.grad.tolist(), y.grad.tolist()) == ([6, 6], [0, 0])


def test_a_non_differentiable_operator_detaches(module):
    ranks = module.operator(kernel=same, name="ranks", **OPAQUE)(lambda x: np.sort(x.numpy()))
    x = sample(4)
    assert not ranks(x).requires_grad
    assert_same_with_gradients(whole(lambda x: x * ranks(x)), lambda x: x * x.detach().sort()[0], x)


def test_derivatives_that_it_lacks_raise():
    x = sample(2)
    (gradient,) = torch.autograd.grad(bessel(x)["value"].sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="bessel has no second derivative"):
        (gradient + x).sum().backward()
    with pytest.raises(NotImplementedError, match="bessel has no forward derivative"):
        torch.func.jvp(lambda x: bessel(x)["value"], (x.detach(),), (x.detach(),))
    with pytest.raises(NotImplementedError, match="bessel has no derivative under torch.func"):
        torch.func.grad(lambda x: bessel(x)["value"].sum())(x)


def test_autocast_inference_mode_and_meta_tensors(module):
    square = module.operator(kernel=same, name="square", **OPAQUE)(lambda x: x @ x)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(square(torch.eye(2)), torch.eye(2))
    assert square(torch.empty(3, 3, device="meta")).is_meta


def test_an_inline_operator_leaves_only_torch_operations(module):
    @module.inline
    def scaled(x, bias=None, *, by=2.0, axes=(0,)):
        return {"y": (x * by).sum(axes) + (0 if bias is None else bias)}

    def use(x):
        return module["scaled"](x, None, 3, axes=[1])["y"] + scaled(x, x[0])["y"]

    def reference(x):
        return (x * 3).sum(1) + (x * 2).sum(0) + x[0]

    assert_same_with_gradients(whole(use), reference, sample(2, 2))
    program = torch.export.export(Calling(use), (sample(2, 2),))
    assert {n.target.namespace for n in program.graph.nodes if n.op == "call_function"} == {"aten"}


def test_a_subclass_with_state_and_a_decomposition(module):
    class Shifted(Operator):
        pure = True
        differentiable = False

        def __init__(self, shift):
            self.shift = shift

        def kernel(self, x):
            return [x]

        def implementation(self, x, *, by=1.0):
            return [scipy.special.erf(x.numpy() * by) + self.shift]

        def decomposition(self, x, *, by):
            return [(x.t() * by).erf().t() + self.shift]

    shifted, x = module.register("shifted", Shifted(2)), sample(2, 3)
    wanted = (x.detach() * 3).erf() + 2
    assert_close(whole(shifted)(x, by=3), [wanted])
    program = torch.export.export(Calling(lambda x: shifted(x, 3)[0].view(-1)), (x,))
    program = program.run_decompositions(extension_decompositions())
    assert not any(extension_of(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), wanted.view(-1))
    assert not program.module()(x).requires_grad


def test_a_wrong_call_raises_the_same_when_compiled():
    def wrong(x):
        return bessel(x + 1, order=0.5)

    message = "operator compile_tests.bessel: attribute 'order' must be int, not float"
    with pytest.raises(TypeError, match=message):
        torch.compile(wrong, backend="eager")(torch.ones(2))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        whole(wrong)(torch.ones(2))


def test_an_implementation_is_never_compiled(module):
    double = module.operator(kernel=same, name="double", **OPAQUE)(lambda x: x.sin() * 2)
    counter = CompileCounter()

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return double(x)

    x = torch.ones(2)
    assert_close(torch.compile(lambda x: uncompiled(x), backend=counter)(x), x.sin() * 2)
    assert counter.frame_count == 0
