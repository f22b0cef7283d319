"""An edit must be at a break that could happen, in code that someone could compile."""

import textwrap

import pytest
import torch

import transpile

BODY = "print('scaling')\nif x.max() > 1:\n    x = x / x.max().item()\nreturn x"
PLACING = "if self.table.max() > 1:\n    raise ValueError"
ALL = {"branch", "log", "scalar"}


def findings(source, ignore=()):
    result = transpile.rewrite("import time, torch\n" + textwrap.dedent(source), ignore=ignore)
    assert transpile.rewrite(result.code, ignore=ignore).code == result.code
    return result.findings


def repaired(source, ignore=()):
    return {finding.rule for finding in findings(source, ignore) if finding.fixed}


def function(name, body=BODY, parameters="x: torch.Tensor"):
    return f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}\n"


def method(head, *functions):
    return f"class {head}:\n{textwrap.indent(''.join(functions), '    ')}"


@pytest.mark.parametrize(
    "source",
    [
        function("load_scale"),
        function("scale_for_export"),
        function("set_scale"),
        "@torch.compiler.disable\n" + function("scale"),
        function("scale", parameters="x: torch.Tensor, state_dict"),
        function("scale", f"start = time.time()\n{BODY}"),
        function("scale", f"net.eval()\n{BODY}"),
        function("scale", f"for part in x:\n    part.backward()\n{BODY}"),
        function("save", function("scale")),
        function("_scale") + function("save", "return _scale(x)"),
        method("Scans(Dataset[int])", function("scale")),
        method("ScanReader", function("scale")),
        function("scale") + method("ScanReader", function("read", "return scale(x)")),
        method("Net(torch.nn.Module)", function("generate")),
        method("Scans(ImagePipeline)", function("__call__")),
        method("Descent", function("__init__"), function("step", "pass")),
        method("Limit", function("__init__"), function("__call__", "pass")),
        method("Net", function("place", PLACING, "self, device: torch.device")),
        function("fuse", f"layer.weight.data = x\n{BODY}"),
        function("answer", f"net.generate(**inputs)\n{BODY}"),
        function("beam_search"),
        "import random\n" + function("crop", f"top = random.randint(0, 4)\n{BODY}"),
        function("crop", parameters="x: torch.Tensor, random_state"),
        "@implements(aten.add.Tensor)\n" + function("add"),
        method("DebugHook", function("scale")),
        function("load_scale", "torch._check_tensor_all(x > 0)"),
    ],
)
def test_code_that_seems_never_to_be_compiled_gets_no_edit(source):
    assert all(finding.is_skipped and not finding.fixed for finding in findings(source))


@pytest.mark.parametrize(
    "source, sign",
    [
        (function("set_scale"), "it is named `set_scale`"),
        (function("test_time_scale"), "it is part of `test_time_scale`"),
        (function("scale", parameters="x: torch.Tensor, path"), "it takes `path`"),
        (method("Cat(Dataset)", function("scale")), "it belongs to a `Dataset`"),
        (function("scale", f"time.time()\n{BODY}"), "it calls `time.time`"),
        (function("_scale") + function("save", "_scale(x)"), "none of its callers"),
    ],
)
def test_a_guess_names_its_sign_at_each_site_that_it_skips(source, sign):
    found = findings(source)
    assert {finding.rule for finding in found} == ALL
    assert all(sign in finding.message and "--from" in finding.advice for finding in found)


@pytest.mark.parametrize(
    "source",
    [
        "@torch.compiler.disable\n" + function("scale"),
        function("test_scale", f"assert x.any()\n{BODY}"),
        method("Net(torch.nn.Module)", function("__init__")),
    ],
)
def test_code_that_is_sure_not_to_be_compiled_has_no_findings(source):
    assert findings(source) == ()


@pytest.mark.parametrize(
    "source",
    [
        function("scale"),
        function("load_balancing_term"),
        function("fool", f"net.generate(x)\n{BODY}"),
        "@torch.compile\n" + function("load_scale"),
        function("scale") + function("save", "return scale(x)"),
        function("_scale") + function("save", "_scale(x)") + function("f", "return _scale(x)"),
        function("load_net", method("Net", function("forward"))),
        method("Trainer", function("train_step")),
        method("Schedule(ConfigMixin)", function("scale")),
        method("Extractor(torch.nn.Module)", function("scale")),
    ],
)
def test_code_that_only_looks_like_it_is_repaired(source):
    assert repaired(source) == ALL


def test_method_that_forward_uses_is_repaired_whatever_its_name():
    body = "return x / 2 if x.max() > 1 else x"
    source = method("Net", function("load", body), function("forward", "return self.load(x)"))
    assert repaired(source) == {"ternary"}


def test_constructor_of_a_value_keeps_its_repairs():
    check = function("__init__", "if x.min() < 0:\n    raise ValueError", "self, x: torch.Tensor")
    assert repaired(method("Normal", check)) == {"guard"}
    assert repaired(method("Normal", check, function("step", "pass"))) == set()


@pytest.mark.parametrize(
    "parameters, body",
    [
        ("flag: torch.Tensor | None = False", "if flag:\n    x = x + 1"),
        ("*, flag: torch.Tensor = True", "if flag:\n    x = x + 1"),
        ("taps", "w = torch.hann_window(taps)\nif taps % 2 == 0:\n    x = x + w"),
        ("size: torch.Tensor", "if isinstance(size, list) and size[0] < 0:\n    x = x + 1"),
        ("sizes: torch.Tensor", "for i, width in enumerate(sizes):\n    x = x.clamp(0, width - 1)"),
    ],
)
def test_python_value_that_looks_like_a_tensor(parameters, body):
    assert findings(function("f", f"{body}\nreturn x", f"x: torch.Tensor, {parameters}")) == ()


@pytest.mark.parametrize(
    "parameters, body, rule",
    [
        ("flag: torch.Tensor | bool = False", "if flag:\n    x = x + 1", "branch"),
        ("y", "width = x.max()\nx = x.clamp(0, width - 1)", "as-number"),
    ],
)
def test_tensor_that_looks_like_a_python_value(parameters, body, rule):
    assert repaired(function("f", f"{body}\nreturn x", f"x: torch.Tensor, {parameters}")) == {rule}


@pytest.mark.parametrize(
    "caught, expected",
    [("RuntimeError", set()), ("KeyError", {"log"}), ("(RuntimeError, KeyError)", {"log"})],
)
def test_no_trace_enters_a_handler_for_a_kernel(caught, expected):
    body = f"try:\n    x = solve(x)\nexcept {caught}:\n    print('failed')\nreturn x"
    assert repaired(function("f", body)) == expected


def test_a_batch_of_timesteps_is_no_single_index():
    parameters = "x: torch.Tensor, t: torch.Tensor"
    assert repaired(function("variance", "return x[t]", parameters)) == {"as-number"}
    assert repaired(function("batch_variance", "return x[t]", parameters)) == set()


def test_work_on_the_host_looks_like_set_up():
    assert repaired(function("stitch", "x = x.to('cpu')\nreturn x / x.max().item()")) == set()
    assert repaired(function("stitch", "x = x.to('cuda')\nreturn x / x.max().item()")) == {"scalar"}


@pytest.mark.parametrize(
    "arm, expected",
    [
        ("x = x[:, 1:]", {"ahead"}),
        ("x = x[:, :]", {"branch"}),
        ("x = pad(x)\n    x = x[1:]", {"branch"}),
    ],
)
def test_branch_that_cuts_a_tensor_is_not_selected(arm, expected):
    assert repaired(function("f", f"if x.max() > 1:\n    {arm}\nreturn x")) == expected


@pytest.mark.parametrize(
    "body",
    [
        "parts = [x]\nif x.max() > 1:\n    parts += [x]\nreturn torch.stack(parts)",
        "for i in range(1 if x.max() > 1 else 0, 3):\n    x = x + i\nreturn x",
        "best = x.argmax()\nreturn {f'best_{best}': x[best]}",
        "low, high = x.min(), x.max()\nreturn float(low), float(high)",
        "if y:\n    return x.sum().item()\nreturn x + 1",
        "if x.max() > 1:\n    x = root(x)\nreturn x",
        "return torch.full((2,), x.max(), dtype=x.dtype)",
        "return torch.full((2,), x[0], dtype=x.dtype)",
        "key = name_of(y)\nreturn x[key] if key in x else 0",
        "return boxes_of(x).clamp(0, x.max(), inplace=True)",
        "if x.max() > 1:\n    x = x + randn_tensor(x.shape)\nreturn x",
        "if x.max() > 1:\n    x = x + noise(x, generator=None)\nreturn x",
        "return x.clone().add_(x, alpha=x.max()).addcmul_(x, x, value=x.min())",
        "if not is_torch_available():\n    return x * x.max().item()\nreturn x",
    ],
)
def test_an_edit_that_would_remove_no_break_is_not_made(body):
    root = "import cv2\n" + function("root", "return torch.tensor(cv2.sqrt(x))")
    source = root + function("f", body, "x: torch.Tensor, y: bool")
    assert repaired(source, ignore=["ahead"]) == set()
    assert repaired(source) == ({"ahead"} if "if x.max() > 1" in body else set())


@pytest.mark.parametrize(
    "body, rule",
    [
        ("p = [x]\nif x.max() > 1:\n    p += [x]\nelse:\n    p = [x, x]\nreturn p", "branch"),
        ("return float(x.min()), float(x.max())", "scalar"),
        ("low = x.min().item()\nif y:\n    x = x + 1\nreturn x, low", "scalar"),
        ("if x.max() > 1:\n    x = root(x)\nreturn x", "branch"),
        ("return torch.full((2,), x.argmax())", "as-number"),
        ("key = name_of(y)\nfound = key in x\nreturn x[0] * found", "scalar"),
        ("return x.clamp(0, max=x.max())", "as-number"),
        ("if x.max() > 1:\n    x = x + operand_of(x)\nreturn x", "branch"),
        ("try:\n    return x.max().item()\nfinally:\n    x.mul_(2)", "scalar"),
    ],
)
def test_a_similar_edit_that_removes_one_is_made(body, rule):
    root = "import cv2\n" + function("root", "return cv2.sqrt(x) if SLOW else x")
    assert repaired(root + function("f", body, "x: torch.Tensor, y: bool")) == {rule}


@pytest.mark.parametrize(
    "expression",
    [
        "torch.full((2,), x.max(), dtype=x.dtype)",
        "torch.full((2,), x[0], dtype=torch.long)",
        "x.clone().add_(x, alpha=x.max()).addcmul_(x, x, value=x.min()).addcdiv_(x, x, value=x[0])",
    ],
)
def test_dynamo_takes_these_tensors_for_numbers_itself(expression):
    step, x = eval(f"lambda x: {expression}"), torch.arange(1.0, 4.0)
    torch.compiler.reset()
    assert torch._dynamo.explain(step)(x).graph_break_count == 0
    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(x), step(x))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ("if not torch.compiler.is_compiling():\n    x = self._scale(x)", set()),
        ("if torch.compiler.is_compiling():\n    return x\nx = self._scale(x)", set()),
        ("if x.sum() > 0:\n    x = x if is_compiling() else self._scale(x)", {"branch"}),
        ("if torch.compiler.is_compiling():\n    x = self._scale(x)", ALL),
        ("if not is_compiling():\n    x = self._scale(x)\nx = self._scale(x)", ALL),
    ],
)
def test_a_helper_that_tests_keep_from_the_compiler_is_left(forward, expected):
    parameters = "self, x: torch.Tensor"
    methods = function("forward", f"{forward}\nreturn x", parameters)
    source = method("Net(torch.nn.Module)", methods, function("_scale", BODY, parameters))
    assert repaired(source) == expected


def test_a_fill_value_that_may_be_a_parameter_is_lifted():
    init = function("__init__", "self.fill = torch.nn.Parameter(torch.ones(()))", "self")
    body = "fill = self.fill\nreturn x + torch.full((2,), fill, dtype=x.dtype)"
    source = method("Net(torch.nn.Module)", init, function("forward", body, "self, x"))
    assert repaired(source) == {"as-number"}


def test_cut_tensor_may_still_be_reduced():
    body = "if x.max() > 1:\n    x = x[:, 1:]\nreturn x.sum()"
    assert repaired(function("f", body)) == {"branch"}


def test_set_up_keeps_only_its_branches_and_their_messages():
    body = "print('start')\nif x.max() > 1:\n    print('large')\nreturn x * x.max().item()"
    assert [(f.line, f.rule, f.fixed) for f in findings(function("preprocess", body))] == [
        (3, "log", False),
        (4, "branch", True),
        (5, "log", True),
        (6, "scalar", False),
    ]


@pytest.mark.parametrize(
    "parameters, body, expected",
    [
        ("x", "return torch.all(x > 0), 1", {"log"}),
        ("size: int", "return torch.ones(size)", {"log"}),
        ("size: int", "table = torch.ones(size)", set()),
        ("net", "net.to('cpu')\nnet.train()\nreturn list(net.parameters())", set()),
    ],
)
def test_message_needs_tensors_to_flow_through(parameters, body, expected):
    assert repaired(function("f", f"print('here')\n{body}", parameters)) == expected


@pytest.mark.parametrize(
    "head",
    [
        "if not is_compiling() and x.any():",
        "if x is not None and not compat.is_dynamo_compiling() and x.any():",
        "if torch.jit.is_tracing() and x.any():",
        "compiling = torch.compiler.is_compiling()\nif not compiling and x.any():",
        "if torch.compiler.is_compiling():\n    return x\nif x.any():",
        "if isinstance(x, torch.Tensor):\n    pass\nelif x > 0:",
        "if not isinstance(x, float) or x != 1:",
        "if Part.HEAD.value in x:",
        "if strict and not is_compiling() and x.any():",
        "if 0 and x.any():",
        "model = build()\nmodel.to('cpu')\nif model.ready():",
        "def peaks(x) -> list[int]:\n    return search(x) > 0\nif peaks(x):",
        "parts = []\nif parts:\n    x = x + (parts := torch.stack(parts)).sum() + parts.max()",
        "def pad(x):\n    ends = (0, more)\n    return x, ends\nx, ends = pad(x)\nif ends[1] > 0:",
        "if x.padded_shape() != (2, 2):",
        "sizes = sizes_of()\nif isinstance(sizes, list) and any(size < 0 for size in sizes):",
    ],
)
def test_test_that_asks_no_tensor_when_compiled(head):
    assert findings(function("f", f"{head}\n    x = x + 1\nreturn x")) == ()


@pytest.mark.parametrize(
    "head",
    [
        "if x.any() and not is_compiling():",
        "if not torch.jit.is_tracing() and x.any():",
        "compiling = is_compiling()\ncompiling = False\nif not compiling and x.any():",
        "if isinstance(x, SparseTensor):\n    pass\nelif x > 0:",
    ],
)
def test_test_that_still_asks_a_tensor(head):
    assert repaired(function("f", f"{head}\n    x = x + 1\nreturn x")) == {"branch"}


@pytest.mark.parametrize(
    "index", ["at + shift", "(at + 1).clamp(max=3)", "torch.floor(at).long() + 1"]
)
def test_grid_of_positions_is_no_single_index(index):
    parameters = "x: torch.Tensor, at: torch.Tensor, shift: torch.Tensor"
    assert findings(function("f", f"return x[{index}]", parameters)) == ()


@pytest.mark.parametrize(
    "statement, reason",
    [
        ("x = x[x > 0]", "selects rows that leave the graph"),
        ("x = x.nonzero()", "makes a tensor whose size depends on the data"),
        ("x = x[: x.argmax().item()]", "reads a number that leaves the graph"),
        ("x = x + ids.index(1)", "searches a list that was read from a tensor"),
        ("x = cv2.exp(x)", "calls `cv2`"),
        ("warn_on_first_rank('large')", "writes a message through another function"),
    ],
)
def test_branch_stays_around_a_break_that_stays(statement, reason):
    body = f"ids = x.tolist()\nif x.max() > 1:\n    {statement}\nreturn x"
    source = "import cv2\n" + function("f", body)
    assert repaired(source, ignore=["ahead"]) == set()
    assert f"an arm {reason}" in [finding.message for finding in findings(source, ["ahead"])]


@pytest.mark.parametrize("count, expected", [(20, {"branch"}), (21, {"ahead"})])
def test_long_arm_stays_where_it_is(count, expected):
    body = "if x.max() > 1:\n" + "    x = x / 2\n" * count + "return x"
    assert repaired(function("f", body)) == expected


@pytest.mark.parametrize("count, expected", [(17, 2), (18, 1)])
def test_an_arm_is_as_long_as_the_arms_in_it(count, expected):
    inner = "    if x.min() > 1:\n" + "        x = x / 2\n" * count
    found = findings(function("f", f"if x.max() > 1:\n    x = -x\n{inner}return x"))
    assert sum(finding.fixed and finding.rule == "branch" for finding in found) == expected


@pytest.mark.parametrize(
    "body",
    [
        "if x.any():\n    return x\ny = torch.add(x + x + x + x, x + x + x + x, alpha=2)\nreturn y",
        'print(f"the greatest of the values is {x.max()} now")',
        "if x.any():\n    y = super().scale(x + x + x + x + x + x, x + x)\n    x = y * y\nreturn x",
        "y = x if x.any() else -x  # the sign does not matter when all are zero\nreturn y",
    ],
)
def test_lines_that_fitted_still_fit(body):
    source = "import torch\n" + method("Net(Base)", function("f", body, "self, x: torch.Tensor"))
    width = max(map(len, source.splitlines()))
    code = transpile.rewrite(source, line_length=width).code
    assert "_rt." in code and max(map(len, code.splitlines())) <= width


@pytest.mark.parametrize("pragma", ["# type: ignore[index]", "# noqa: SIM300"])
@pytest.mark.parametrize(
    "body",
    [
        "if x[where] > 0:  {}\n    x = x + 1\n    x = x * 2\nreturn x",
        "if x[where] > 0:  {}\n    raise ValueError('the value is much too great')\nreturn x",
        "return x * x * x * x * x * x if x[where] > 0 else -x  {}",
    ],
)
def test_pragma_stays_beside_its_code(body, pragma):
    code = transpile.rewrite(
        "import torch\n" + function("f", body.format(pragma)), line_length=60
    ).code
    (line,) = (line for line in code.splitlines() if pragma in line)
    assert "_rt." in code and "x[where]" in line


@pytest.mark.parametrize(
    "first, expected", [("LIMIT = 1", True), ("__all__ = []", False), ("'A.'", False)]
)
def test_late_import_is_excused(first, expected):
    source = f"{first}\nif available():\n    import torch\n" + function("f")
    assert ("as _rt  # noqa: E402" in transpile.rewrite(source).code) == expected


def test_comment_on_else_stays_with_that_arm():
    body = "if x.any():\n    y = x + 1\n    y = y * 2\n# all zero\nelse:\n    y = x - 1\n    y = -y"
    code = transpile.rewrite("import torch\n" + function("f", f"{body}\nreturn y")).code
    assert "    # all zero\n    def _else():" in code


def test_guard_keeps_the_test_that_its_message_needs():
    body = "if y is not None and x.any():\n    raise ValueError(y.shape)"
    code = transpile.rewrite("import torch\n" + function("f", body, "x: torch.Tensor, y")).code
    assert "    if y is not None:\n        _rt.guard(x.any(), lambda: ValueError(y.shape))" in code


@pytest.mark.parametrize("made, expected", [("self.table = None", {"buffer"}), ("pass", set())])
def test_only_assignment_of_a_buffer_stays(made, expected):
    store = function("forward", "self.table = torch.nn.Buffer(x)", "self, x")
    assert repaired(method("Net", function("__init__", made, "self"), store)) == expected


def test_branch_keeps_the_test_that_its_arm_needs():
    body = "if y is not None and x.any():\n    x = x + y.sum()\nreturn x"
    source = function("f", body, "x: torch.Tensor, y")
    assert repaired(source) == {"branch"}
    expected = "if y is not None:\n        x = _rt.where(x.any(), lambda: x + y.sum(), lambda: x)"
    assert expected in transpile.rewrite("import torch\n" + source).code
