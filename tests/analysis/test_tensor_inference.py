"""Where the source does not say what is a tensor, the rules guess. These are the limits of that."""

import textwrap

import pytest

import transpile

ARMS = "\n    y = x + 1\nelse:\n    y = x * 2\nreturn y"


def repaired(source):
    """The rules that edit `source`. A second run must find nothing more."""
    result = transpile.rewrite("import torch\n" + textwrap.dedent(source))
    assert transpile.rewrite(result.code).code == result.code
    return {finding.rule for finding in result.findings if finding.fixed}


def function(signature, body):
    return f"def {signature}:\n{textwrap.indent(body, '    ')}\n"


@pytest.mark.parametrize(
    "signature, test",
    [
        ("f(x, gain)", "gain > 0.5"),
        ("f(x, gain)", "not gain"),
        ("f(x, gain)", "0 < gain < 1"),
        ("f(x, gain)", "bool(gain)"),
        ("f(x: torch.Tensor, limit=1)", "has_nan(x)"),
    ],
)
def test_argument_is_taken_for_a_tensor(signature, test):
    assert "branch" in repaired(function(signature, f"if {test}:{ARMS}"))


@pytest.mark.parametrize(
    "signature, body",
    [
        ("f(x, gain=1)", "if gain > 0.5:"),
        ("f(x: torch.Tensor, gain)", "if gain > 0.5:"),
        ("f(x, gain)", '"""gain (float): how much."""\nif gain > 0.5:'),
        ("f(x, use_gain)", "if use_gain:"),
        ("f(x, centered)", "if centered:"),
        ("f(x, num_parts)", "if num_parts > 1:"),
        ("f(x, gain)", "x = x[:gain]\nif gain > 1:"),
        ("f(x, gain)", "x = x.repeat(gain + 1)\nif gain > 1:"),
        ("f(x, gain)", "if gain is not None and gain > 1:"),
        ("f(x, box)", "if isinstance(box, torch.Tensor):\n    return box\nif 0 in box:"),
        ("f(x: torch.Tensor)", "if is_supported(x):"),
        ("f(x: torch.Tensor | Mode)", "if x == Mode.FAST:"),
    ],
)
def test_argument_is_taken_for_python(signature, body):
    assert repaired(function(signature, body + ARMS)) == set()


def test_arms_that_run_other_code_are_no_evidence():
    assert (
        repaired(function("f(x, gain)", "if gain > 1:\n    x = resize(x) + 1\nreturn x")) == set()
    )


def test_docstring_may_name_a_tensor():
    body = f'"""Scales.\n\nlevel (`torch.Tensor`): how much.\n"""\nif level == 2:{ARMS}'
    assert repaired(function("f(x, level=None)", body)) == {"branch"}


@pytest.mark.parametrize(
    "name, argument, expected",
    [("gain", "x.shape[0]", set()), ("gain", "2", set()), ("level", "x.max()", {"branch"})],
)
def test_calls_in_the_module_decide(name, argument, expected):
    caller = function("g(x)", f"return f(x, {argument})")
    assert repaired(function(f"f(x, {name})", f"if {name} > 1:{ARMS}") + caller) == expected


def test_helper_rewritten_for_one_caller_stays_static_for_another():
    source = """
        def pick(level):
            return 1 if level > 2 else 0

        def with_tensor(x):
            return x * pick(x.max())

        def with_size(x):
            return x.relu() if pick(len(x)) else x
    """
    assert repaired(source) == {"ternary"}


@pytest.mark.parametrize(
    "index, expected", [("t - 1", {"ternary"}), ("len(self.table) - 3", set())]
)
def test_guarded_lookup_by_an_argument(index, expected):
    source = f"""
        class Schedule:
            def __init__(self):
                self.table = torch.linspace(0, 1, 9)

            def before(self, t: int):
                i = {index}
                return self.table[i] if i >= 0 else self.first
    """
    assert repaired(source) == expected


@pytest.mark.parametrize(
    "base, name, extra, expected",
    [
        ("object", "scale", "x", {"scalar"}),
        ("object", "post_process", "x", set()),
        ("object", "scale", "x.numpy()", set()),
        ("torch.utils.data.Dataset", "scale", "x", set()),
        ("object", "forward", "x.numpy()", {"scalar"}),
    ],
)
def test_only_code_that_may_be_compiled_is_lifted(base, name, extra, expected):
    source = f"""
        class Subject({base}):
            def {name}(self, x: torch.Tensor):
                return x / x.max().item(), {extra}
    """
    assert repaired(source) == expected


@pytest.mark.parametrize(
    "use, expected", [("x / peak(x)", {"scalar"}), ("x[: peak(x)]", {"ahead"})]
)
def test_returned_number_is_followed_into_callers(use, expected):
    helper = function("peak(x)", "return x.max().item()")
    assert repaired(helper + function("f(x: torch.Tensor)", f"return {use}")) == expected


def test_count_of_positions_is_no_mask():
    body = "part = slice(-to_keep, None) if isinstance(to_keep, int) else to_keep\n"
    assert (
        repaired(function("f(x: torch.Tensor, to_keep)", body + "return x[:, part].sum()")) == set()
    )


@pytest.mark.parametrize(
    "maker, expected", [("torch.nn.Linear(4, 1)", {"ternary"}), ("make_gate()", set())]
)
def test_layer_of_torch_gives_a_tensor(maker, expected):
    source = f"""
        class Gated(torch.nn.Module):
            def __init__(self):
                self.gate = {maker}

            def forward(self, x):
                return x + 1 if self.gate(x) else x
    """
    assert repaired(source) == expected


def test_stub_says_nothing_about_its_result():
    source = """
        class Base:
            def score(self, x):
                raise NotImplementedError

            def forward(self, x):
                return x + 1 if self.score(x) > 0 else x
    """
    assert repaired(source) == {"ternary"}


@pytest.mark.parametrize(
    "index, expected",
    [
        ("t", {"as-number"}),
        ("k - 1", {"as-number"}),
        ("ends[0] - 1", {"as-number"}),
        ("ends - 1", set()),
        ("k", set()),
    ],
)
def test_index_that_may_be_one_position(index, expected):
    signature = "f(x: torch.Tensor, t: torch.Tensor, k: torch.Tensor, ends: torch.Tensor)"
    assert repaired(function(signature, f"return x[{index}]")) == expected


def test_test_that_compiling_settles_is_no_site():
    body = "is_bad = not torch.compiler.is_compiling() and x.isnan().any() and x.any()\n"
    body += "if strict and (torch.compiler.is_compiling() or x.any()):" + ARMS
    assert repaired(function("f(x: torch.Tensor, strict: bool)", body)) == set()


@pytest.mark.parametrize(
    "loop, test, expected",
    [
        ("i in range(x.shape[0])", "gains[i] > 0", {"ternary"}),
        ("i in range(3)", "gains[i] > 0", set()),
        ("row, gain in zip(x, gains)", "gain > 0", {"ternary"}),
        ("row, stride in zip(x, gains)", "stride > 1", set()),
    ],
)
def test_item_that_a_loop_over_the_batch_tests(loop, test, expected):
    body = f"for {loop}:\n    y = y + row.sum() if {test} else y\nreturn y"
    assert repaired(function("f(x, y, gains)", body)) == expected


@pytest.mark.parametrize("key, expected", [("step", {"branch"}), ("limit", set())])
def test_entry_is_known_by_its_own_use(key, expected):
    body = f"x = x + state['step'].float()\nif state['{key}'] > 1:{ARMS}"
    assert repaired(function("f(x, state)", body)) == expected


@pytest.mark.parametrize(
    "value, expected",
    [("torch.ones(1).to(given) / 2", {"ternary"}), ("given.to(1) / 2", set())],
)
def test_attribute_that_is_computed_from_a_tensor(value, expected):
    source = f"""
        class Scaled(torch.nn.Module):
            def __init__(self, given):
                self.gain = {value}

            def forward(self, x):
                return x + 1 if self.gain else x
    """
    assert repaired(source) == expected


def test_static_method_is_followed():
    source = """
        class Checked:
            @staticmethod
            def overflows(x):
                return x.isinf().any().item()

            def forward(self, x):
                return x * 0 if Checked.overflows(x) else x
    """
    assert repaired(source) == {"scalar", "ternary"}
