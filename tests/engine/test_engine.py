"""`transpile.rewrite`: what it leaves alone, where things land, and how it fails."""

import ast
import os
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings

import pytest

import transpile

BRANCH = "if {test}:\n    x = x + 1\nreturn x"


def module(body, signature="x", before=""):
    return f"import torch\n{before}\n\ndef step({signature}):\n{textwrap.indent(body, '    ')}\n"


def is_rewritten(source, **options):
    result = transpile.rewrite(textwrap.dedent(source), **options)
    return any(finding.fixed for finding in result.findings)


@pytest.mark.parametrize(
    "signature, setup, test",
    [
        ("x, flag: torch.Tensor", "", "flag"),
        ("x, flag: 'torch.BoolTensor | None'", "", "flag is not None and flag"),
        ("x", "flag = torch.isnan(x).any()", "flag"),
        ("x, flag", "x = x * flag.float()", "flag"),
        ("x, net", "score = net(x.relu())", "score > 0.5"),
        ("x", "peak, _ = x.max(0)", "peak == 1"),
        ("x, n", "if n:\n    n = x.sum()", "n > 0"),
    ],
)
def test_possible_tensor(signature, setup, test):
    assert is_rewritten(module(f"{setup}\n{BRANCH.format(test=test)}", signature))


@pytest.mark.parametrize(
    "signature, setup, test",
    [
        ("x, flag", "x = x.relu()", "flag"),
        ("x, config", "x = x.relu()", "config.use_cache and not config.training"),
        ("x: torch.Tensor", "", "x.shape[0] > 1 or x.dim() == 2 or len(x) > x.size(1)"),
        ("x: torch.Tensor", "", "x.dtype == torch.half and x is not None"),
        ("x: torch.Tensor", "", "isinstance(x, float) and x > 0"),
        ("x: torch.Tensor", "", "torch.is_grad_enabled() or x.is_sparse_layout()"),
        ("x, rate: float", "x = x.relu()", "rate > 0"),
        ("x, parts", "x = torch.cat(parts)", "parts"),
        ("x", "x = numpy.asarray(x)", "x.sum() > 0"),
        ("x: torch.Tensor, sizes", "height, width = sizes(x)", "height > width"),
        ("x: torch.Tensor", "n = x.sum()\nn = len(x)", "n > 0"),
    ],
)
def test_plainly_static(signature, setup, test):
    source = module(f"{setup}\n{BRANCH.format(test=test)}", signature, "import numpy")
    assert transpile.rewrite(source).findings == ()


@pytest.mark.parametrize(
    "head",
    [
        "class Net(torch.nn.Module):\n  def __init__(self, x):",
        "class Net(Base):\n  def forward(self): ...\n  def __init__(self, x):",
        "if True:\n  @torch.jit.script\n  def step(x):",
        "import triton\nif True:\n  @triton.jit\n  def step(x):",
        "from numba import njit\nif True:\n  @njit(cache=True)\n  def step(x):",
        "@torch.jit.script\ndef user(x): return step(x)\nif True:\n  def step(x):",
        "if True:\n  def test_step_result(x):",
        "if True:\n  def step(x):  # transpile: ignore",
        "if True:\n  @cache  # transpile: ignore[log, branch]\n  def step(x):",
    ],
)
def test_function_left_alone(head):
    body = textwrap.indent(BRANCH.format(test="x.sum() > 0"), "    ")
    assert is_rewritten(f"import torch\nif True:\n  def step(x):\n{body}")
    assert not is_rewritten(f"import torch\n{head}\n{body}")


def test_code_without_torch_or_tensors_is_left_alone():
    assert not is_rewritten("def step(x):\n    return x + 1 if x.sum() > 0 else x  # not torch")
    assert not is_rewritten(module("print('hello', x)"))
    assert not is_rewritten(module("print(torch.compile(x)(torch.ones(1)))"))


def test_suppression_names_its_rule():
    body = "if x.sum() > 0:  # transpile: ignore[{}]\n    x = x + 1\nreturn x"
    assert not is_rewritten(module(body.format("branch")))
    assert is_rewritten(module(body.format("guard")))


def test_options():
    source = module(BRANCH.format(test="x.sum() > 0"))
    assert not is_rewritten(source, ignore=["branch"])
    assert not is_rewritten(source, keep=["st*"])
    with pytest.raises(ValueError, match="unknown rule 'brunch'"):
        transpile.rewrite(source, ignore=["brunch"])


def test_findings_have_original_positions():
    body = (
        "é = 'é'; y = -x if x.sum() > 0 else x\nif x.max() > 1:\n    print(y)\n    y = x\nreturn y"
    )
    found = [(f.line, f.column, f.rule) for f in transpile.rewrite(module(body)).findings]
    assert found == [(5, 18, "ternary"), (6, 5, "branch"), (7, 9, "log")]


SAMPLE = '''\
"""A docstring."""
from __future__ import annotations
import torch
odd   =  [1,2]  # kept
def step( x ):
    z  =  x+1
    if x.sum()>0:  # header
        # inside
        text = """a
  b"""
        for _ in text:
            z = z  *  2
    # between
    else: z = z-1 ; x = x+1
    print( 'é' , z ) ; return z+x   # tail
'''


def behaviour(code):
    """Runs `step` on numbers, which have enough of a tensor's methods."""

    class Number(int):
        def sum(self):
            return self

    namespace, printed = {}, []
    exec(code.lstrip("\ufeff").replace("import torch", "pass"), namespace)
    namespace["print"] = lambda *args: printed.append(args)
    return [namespace["step"](Number(n)) for n in (1, -1)], printed


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("    ", "  "),
        lambda text: text.replace("def ", "\f\ndef "),
        lambda text: text.rstrip("\n"),
    ],
    ids=["plain", "bom", "crlf", "cr", "tabs", "two spaces", "form feed", "no final newline"],
)
def test_form_is_kept(save):
    source = save(SAMPLE)
    result = transpile.rewrite(source)
    assert [(f.rule, f.fixed) for f in result.findings] == [("branch", True), ("log", True)]
    assert result.code == save(transpile.rewrite(SAMPLE).code).replace("\f\ndef _", "def _")
    assert behaviour(result.code) == behaviour(source)
    assert transpile.rewrite(result.code).code == result.code
    for kept in (
        "odd   =  [1,2]  # kept",
        "def step( x ):",
        "z = z  *  2",
        "; return z+x   # tail",
    ):
        assert save(kept).lstrip("\ufeff").removeprefix("\f\n") in result.code
    assert all(comment in result.code for comment in ("# header", "# inside", "# between"))


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ndef step(x): return x + 1 if x.sum() > 0 else x - 1",
        "import torch\ndef step(x):\n    return(x + 1) if x.sum() > 0 else x - 1",
        "import torch\ndef step(x):\n    return 2 * (x if \\\n x.sum() > 0 else -x) ** 2",
        "import torch\ndef step(x):\n    return [x + 1  # one\n if x.sum() > 0  # two\n else x]",
        "import torch; import os\ndef step(x):\n    if x.sum() > 0: x = x + 1\n    return x",
        "def step(x): import torch; return x + 1 if x.sum() > 0 else x",
        "def step(x):\n  'doc'\n  y = x + 1 if x.sum() > 0 else x\n  import torch\n  return y",
        "import torch\n_rt = 3\ndef step(x):\n    return x + _rt if x.sum() > 0 else x",
        "import torch\ndef step(x):\n    return x + 1 if x.sum() > 0 else x\nstep2 = 1\n"
        "from transpile import runtime as rt",
    ],
)
def test_cramped_code(source):
    result = transpile.rewrite(source)
    assert [finding.fixed for finding in result.findings] == [True]
    assert behaviour(result.code) == behaviour(source)
    assert result.code.count("#") == source.count("#")
    assert ast.dump(result._tree()) == ast.dump(ast.parse(result.code))
    assert transpile.rewrite(result.code).findings == ()


@pytest.mark.parametrize(
    "head, expected",
    [
        (
            "import os\nos.nice(1)\nimport torch\nfrom torch import nn\nfrom zoo import z\n",
            "from torch import nn\nfrom transpile import runtime as _rt  # noqa: E402\nfrom zoo",
        ),
        (
            "import os\nos.nice(1)\ntry:\n    import torch\nexcept ImportError:\n    pass\n",
            "    pass\n\nfrom transpile import runtime as _rt  # noqa: E402\n",
        ),
        (
            "if OK:\n    import torch\n\n\nSCALE = 2\n",
            "    import torch\n\nfrom transpile import runtime as _rt\n\nSCALE",
        ),
        ("if OK:\n    import torch\n\n\n", "\n\nfrom transpile import runtime as _rt\n\n\ndef"),
        (
            "if TYPE_CHECKING:\n    import torch\n",
            "def step(x):\n    from transpile import runtime as _rt\n",
        ),
        ("import torch\nfrom transpile import runtime as rt\n", "    return rt.where("),
    ],
)
def test_the_import_never_loads_torch_earlier(head, expected):
    code = transpile.rewrite(head + "def step(x):\n    return -x if x.sum() > 0 else x\n").code
    assert expected in code
    assert code.count("import runtime") == 1


def test_black_formats_only_new_statements_and_obeys_fmt_comments():
    line = "y = x + 1111111111  +  2222222222 if x.sum() > 0 else x * 3333333333"
    narrow = transpile.rewrite(module(f"{line}\nreturn  y"), line_length=50).code
    assert max(map(len, narrow.splitlines())) <= 50
    assert "return  y" in narrow
    for body in (f"# fmt: off\n{line}", f"{line}  # fmt: skip"):
        assert "1  +  2" in transpile.rewrite(module(body), line_length=50).code


def test_the_tree_for_the_hook_has_the_original_lines():
    body = "if x.sum() > 0:\n    y = x\n    y = y.missing\nelse:\n    y = x\nreturn y.absent"
    namespace = {}
    tree = transpile.rewrite(module(body))._tree()
    del tree.body[0]  # the import of torch
    exec(compile(tree, "<test>", "exec"), namespace)

    def line_of_error(value):
        with pytest.raises(AttributeError) as raised:
            namespace["step"](type("Number", (), {"sum": lambda _: value})())
        return traceback.extract_tb(raised.tb)[-1].lineno

    assert [line_of_error(1), line_of_error(-1)] == [7, 10]


@pytest.mark.parametrize(
    "source, line, cause",
    [("import torch\ndef f(:\n", 2, "syntax"), ("x = 1\ny = '\0'", 2, "null byte")],
)
def test_invalid_source(source, line, cause):
    with pytest.raises(transpile.RewriteError, match=cause) as raised:
        transpile.rewrite(source)
    assert raised.value.line == line


@pytest.mark.slow
def test_a_chain_that_is_too_long_is_refused_whole():
    arms = "".join(f"elif x.sum() > {n}:\n    x = x + {n}\n" for n in range(60))
    source = module(f"if x.sum() < 0:\n    x = -x\n{arms}return x")
    result = transpile.rewrite(source, line_length=None)
    assert result.code == source
    assert result.findings[-1].message == "the function is nested too deeply to rewrite"


def test_the_parser_stays_quiet_without_silencing_others():
    source = module("print('\\d', x.sum())")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        threads = [threading.Thread(target=transpile.rewrite, args=[source]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        warnings.warn("still heard", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["still heard"]


# The rule that the first release's manual showed.
PLUGIN = """
import ast

from transpile.rule import Code, Fix, Rule


def pattern(site):
    return site.resolve(site.node.func) == "pow" and site.is_tensor(site.node)


def has_no_modulus(site):
    return None if len(site.node.args) == 2 else "it has a modulus"


def replacement(site):
    base, exponent = site.node.args
    return Fix(Code("{base}**{exponent}", base=base, exponent=exponent))


RULE = Rule(
    name="builtin-pow",
    message="`pow` on a tensor can be `**`",
    node=ast.Call,
    pattern=pattern,
    conditions=[has_no_modulus],
    replacement=replacement,
)
"""


def run_with_plugin(folder, plugin, *arguments):
    (folder / "extra_rule.py").write_text(plugin)
    info = folder / "extra_rule-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra-rule\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[transpile.rules]\npow = extra_rule\n")
    source = module("return pow(x.abs() + 1, 2) if x.sum() > 0 else pow(x, 2, 3)")
    command = [sys.executable, "-m", "transpile", *arguments]
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths}
    return subprocess.run(
        command, cwd=folder, env=environment, input=source, capture_output=True, text=True
    )


def test_another_package_adds_a_rule(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.transpile]\nignore = ["as-number"]\n')
    done = run_with_plugin(tmp_path, PLUGIN, "fix", "--show-refused", "-")
    assert "lambda: (x.abs() + 1)**2, lambda: pow(x, 2, 3))" in done.stdout
    assert "builtin-pow refused: it has a modulus" in done.stderr


def test_a_broken_rule_is_named(tmp_path):
    done = run_with_plugin(tmp_path, "RULE = None", "rules")
    assert done.returncode == 2
    assert "cannot load a rule from extra_rule" in done.stderr


def test_long_headers_that_a_rule_writes_are_wrapped():
    names = [f"a_rather_long_name_{n}" for n in range(4)]
    static = "".join(f"    {name} is not None and\n" for name in names)
    arm = "".join(f"    {name} = {name} + x\n" for name in names)
    body = f"if (\n{static}    x.sum() > 0\n):\n{arm}return (\n" + ",\n".join(names) + ")"
    code = transpile.rewrite(module(body, ",\n".join(["x", *names]))).code
    assert "_rt.when(" in code and max(map(len, code.splitlines())) <= 88
