"""A wrong definition, call or result is named, and changes nothing."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from operator_helpers import OPAQUE, Calling, fresh_module, same

from transpile.graph import Operator, OperatorModule, TensorType
from transpile.graph.operators.extensions import extension_decompositions, extension_of

module = pytest.fixture(fresh_module, name="module")
X = torch.ones(2)


def raises(module, text, kind=TypeError):
    return pytest.raises(kind, match=f"operator {module.name}.op: .*{re.escape(text)}")


def define(module, implementation=same, **options):
    return module.operator(**{"kernel": same, "name": "op", **OPAQUE, **options})(implementation)


@pytest.mark.parametrize(
    "parameters, text",
    [
        ("x, *rest", "takes '*rest', but must name each"),
        ("x, **rest", "takes '**rest', but must name each"),
        ("x, n=1", "'n' is not a tensor, so it must be keyword-only"),
        ("x, n: 'int'", "'n' is not a tensor"),
        ("x: list[torch.Tensor]", "'x' must be one tensor"),
        ("x, *, n", "attribute 'n' needs an annotation"),
        ("x, *, n=None", "attribute 'n' needs an annotation"),
        ("x, *, n=(1, 2.0)", "attribute 'n' needs an annotation"),
        ("x, *, n=object()", "attribute 'n' needs an annotation"),
        ("x, *, n=X", "attribute 'n' defaults to a tensor"),
        ("x, *, n: torch.Tensor", "attribute 'n' is annotated as Tensor"),
        ("x, *, n: int | str", "attribute 'n' is annotated as int | str"),
        ("x, *, n: 'Unknown'", "attribute 'n' is annotated as Unknown"),
        ("x, *, n: int = 0.5", "attribute 'n' must be int, not float"),
        ("x, *, result=1", "rename parameter 'result'"),
        ("_x", "rename parameter '_x'"),
        ("x, y", "the kernel must take (x, y) by position"),
    ],
)
def test_a_wrong_signature(module, parameters, text):
    scope = dict(globals())
    exec(f"def op({parameters}): pass", scope)
    with raises(module, text):
        define(module, scope["op"])
    assert module.operators() == {}


@pytest.mark.parametrize(
    "options, text",
    [
        ({"pure": None}, "set `pure`"),
        ({"differentiable": True}, "give it a `backward`, or set `differentiable` to False"),
        ({"backward": lambda g, x: g}, "has a `backward`, but `differentiable` is False"),
        ({"backward": same, "differentiable": True}, "must take (gradient, x) by position"),
        ({"kernel": lambda x, n: x}, "the kernel takes 'n' after (x), but the operator has no"),
        ({"kernel": 3}, "the kernel must be a function, not int"),
        ({"decomposition": same, "pure": False}, "would drop its effects"),
        ({"implementation": torch.sin}, "has no signature"),
    ],
)
def test_a_failed_replacement_keeps_the_old_definition(module, options, text):
    old = define(module, lambda x: x + 1)
    with raises(module, text):
        define(module, replace=True, **options)
    assert module["op"] is old and old(X).tolist() == [2, 2]


@pytest.mark.parametrize(
    "args, kwargs, text",
    [
        ((), {"n": 1}, "'x' is missing"),
        ((X,), {}, "'n' is missing"),
        ((1.0, 1), {}, "'x' must be a tensor, not float"),
        ((None, 1), {}, "'x' must be a tensor, not None"),
        ((X.to_sparse(), 1), {}, "'x' must be a dense tensor"),
        ((X, 1, (), 3), {}, "got 4 arguments, but takes at most 3 (x, n, axes)"),
        ((X, 1), {"n": 1}, "got two values for 'n'"),
        ((X, 1), {"m": 1}, "has no attribute 'm'; it has n, axes"),
        ((X, True), {}, "'n' must be int, not bool"),
        ((X, X), {}, "'n' must be int, not a tensor"),
        ((X, object()), {}, "'n' must be int, not object"),
        ((X, 2**63), {}, "'n' must be int, not a number beyond 64 bits"),
        ((X, 1, [0, X]), {}, "'axes' must be a sequence of int, not one that holds a tensor"),
    ],
)
def test_a_wrong_call(module, args, kwargs, text):
    def op(x, *, n: int, axes=(0,)):
        return x

    with raises(module, text):
        define(module, op)(*args, **kwargs)
    with raises(module, text):
        module.inline(op, replace=True)(*args, **kwargs)


def shared(x):
    return [TensorType([TensorType.data_dependent(at_most=2)], x.dtype)] * 2


@pytest.mark.parametrize(
    "kernel, result, text",
    [
        (same, X.double(), "gave float64[2] for the result, but the kernel says float32[2]"),
        (same, X[:1], "gave float32[1] for the result"),
        (same, X[None], "gave float32[1, 2] for the result"),
        (same, X.to("meta"), "gave a tensor on meta for the result, but the kernel says cpu"),
        (same, X.to_sparse(), "gave a sparse or nested tensor"),
        (same, np.ones(2), "gave float64[2] for the result"),
        (same, np.array(["a", "b"]), "gave an array of <U1"),
        (same, None, "gave None for the result"),
        (lambda x: None, X, "gave a tensor for the result, but the kernel says None"),
        (lambda x: {"a": [x]}, {"a": [1.0]}, "gave float for result['a'][0]"),
        (lambda x: {"a": x}, {"b": X}, "is not laid out as the kernel's, {'a': float32[2]}"),
        (lambda x: (x, x), (X,), "is not laid out as the kernel's"),
        (lambda x: (x, X), None, "the kernel gave a tensor for result[1]"),
        (lambda x: x.dtype, None, "the kernel gave dtype for the result"),
        (shared, [torch.ones(3)] * 2, "gave float32[3] for result[0], but the kernel says"),
        (shared, [X, X[:1]], "says float32[<=2], sharing a size that is 2"),
    ],
)
def test_a_wrong_result(module, kernel, result, text):
    with raises(module, text):
        define(module, lambda x: result, kernel=kernel)(X)


def test_awkward_arrays_are_read_right(module):
    def arrays(x):
        line = np.arange(2, dtype=np.float32)
        return (
            line.astype(">f4"),
            line[::-1],
            np.broadcast_to(line[1], [2]),
            line.sum(),
            line[:1][::-1],
        )

    small = TensorType([], X.dtype), TensorType([1], X.dtype)
    op = define(module, arrays, kernel=lambda x: (x, x, x, *small))
    assert [one.tolist() for one in op(X)] == [[0, 1], [1, 0], [1, 1], 1, [0]]


def test_numpy_scalars_count_as_plain_values(module):
    def op(x, *, n=0, on=False):
        assert (type(n), type(on)) == (int, bool)
        return x * n * on

    assert define(module, op)(X, np.array(3), np.True_).tolist() == [3, 3]


def test_other_wrong_functions(module):
    with raises(module, "the implementation wrote to 'x'", RuntimeError):
        define(module, lambda x: x.add_(1))(X.clone())
    wrong = define(module, decomposition=lambda x: x.sum(), replace=True)
    with raises(module, "the decomposition gave float32[] for the result"):
        extension_decompositions()[wrong.overload](X)
    define(module, replace=True)
    assert extension_of(wrong.overload).decomposition is None
    with raises(module, "must give tensors, but gave int"):
        module.inline(lambda x: (x, 1), name="op", replace=True)(X)


@pytest.mark.parametrize(
    "backward, text",
    [
        (lambda g, x: g.sum(), "the backward gave float32[] for 'x', which needs float32[2]"),
        (lambda g, x: (g, g), "one gradient for each of (x), but gave 2"),
    ],
)
def test_a_wrong_gradient(module, backward, text):
    op = define(module, backward=backward, differentiable=True)
    with raises(module, text):
        op(X.clone().requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    "shape, dtype, text",
    [
        (2, torch.int8, "shape must be a sequence"),
        ([2, 1.5], torch.int8, "axis 1 of shape must be an int, not 1.5"),
        ([-1], torch.int8, "use TensorType.data_dependent()"),
        ([1], float, "dtype must be a torch.dtype"),
    ],
)
def test_a_wrong_type(shape, dtype, text):
    with pytest.raises((TypeError, ValueError), match=re.escape(text)):
        TensorType(shape, dtype)


def test_names(module):
    op = define(module)
    with pytest.raises(ValueError, match=f"{module.name}.op exists; pass replace=True"):
        define(module)
    with pytest.raises(ValueError, match=f"module {module.name} exists"):
        OperatorModule(module.name)
    with pytest.raises(ValueError, match="'<lambda>' cannot name an operator"):
        module.inline(lambda x: x)
    with pytest.raises(ValueError, match="'a.b' cannot name an operator module"):
        OperatorModule("a.b")
    with pytest.raises(TypeError, match="torch keeps this name for itself"):
        define(module, name="name")
    with pytest.raises(KeyError, match="no operator .*other; the module has: op"):
        module["other"]
    with pytest.raises(KeyError, match="no operator module other"):
        OperatorModule.named("other")
    with pytest.raises(ValueError, match="this instance is already .*op"):
        module.register("again", op)
    with raises(module, "expected an instance of Operator"):
        module.register("op", Operator, replace=True)
    with pytest.raises(TypeError, match="this Operator is not registered"):
        Operator()(X)
    module.operators().clear(), OperatorModule.modules().clear()
    assert OperatorModule.named(module.name).operators() == {"op": op}
    assert ("op" in module, "other" in module) == (True, False)


def test_a_copied_or_pickled_model_shares_its_operator(module):
    model = Calling(define(module))
    assert copy.deepcopy(model).function is model.function
    assert pickle.loads(pickle.dumps(model)).function is model.function


def test_masked_elements_are_no_values(module):
    op = module.operator(kernel=same, name="op", **OPAQUE)(lambda x: np.ma.log(x.numpy()))
    assert op(X).tolist() == [0, 0]
    with raises(module, "gave an array with masked elements"):
        op(-X)
