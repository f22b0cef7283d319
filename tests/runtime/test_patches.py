"""Every monkey-patch of torch is a row of a table, and is applied through it."""

import ast
import contextlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
from support.programs import POSITIVE
from torch._dynamo.comptime import comptime

import transpile
from transpile.live._dynamo import patches as live_patches
from transpile.runtime._private import backend_chain, patches, selftest
from transpile.runtime._private.backend_chain import Stage
from transpile.runtime._private.trace import Trace

ROOT = Path(transpile.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("runtime", "live/_dynamo")
    for path in (ROOT / folder).rglob("*.py")
}
TABLES = [vars(patches), vars(live_patches)]
TORCH_METHODS = {
    name
    for module_name, module in list(sys.modules.items())
    if module_name.startswith(("torch._dynamo.", "torch._functorch.", "torch.fx."))
    for kind in vars(module).values()
    if inspect.isclass(kind) and kind.__module__ == module_name
    for name, member in vars(kind).items()
    if inspect.isfunction(member)
}
PATCHED = {patch.attribute for table in TABLES for patch in patches.listed_in(table)}
# Methods elsewhere have these names, but here they are data: of nodes, tensors and our own objects.
DATA = {
    "__name__",
    "args",
    "call",
    "data",
    "forward",
    "is_modified",
    "items",
    "kwargs",
    "op",
    "stack_trace",
    "target",
    "values",
}


def direct_patches(source):
    """The code in `source` that replaces a part of torch without a table."""
    tree, imported = ast.parse(source), {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            imported.update(alias.asname or alias.name for alias in node.names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            root, *path = ast.unparse(node).split(".")
            is_global = root in imported and "config" not in (root, *path)
            is_method = root != "self" and node.attr in (TORCH_METHODS | PATCHED) - DATA
            if is_global or is_method:
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            callee, owner = ast.unparse(node.func), ast.unparse(node.args[0]) if node.args else ""
            is_own = f"class {owner}:" in source or callee.startswith("vars(wrapper)")
            if re.fullmatch(r"(set|del)attr|mock\..*|vars\(.*\)\.update", callee):
                yield from () if is_own else [callee]


def test_nothing_patches_torch_but_the_tables():
    found = {
        (name, patch)
        for name, source in SOURCES.items()
        if name != "runtime/_private/patches.py"
        for patch in direct_patches(source)
    }
    assert not found


@pytest.mark.parametrize(
    "line",
    [
        "trace.output.push_tx = f",
        "tx.step = f",
        "del graph.create_node",
        "torch.nn.functional.relu = f",
        "from torch._dynamo import utils; utils.counters = f",
        "setattr(tx, name, f)",
        "mock.patch.object(tx, name, f)",
        "vars(tx).update(methods)",
    ],
)
def test_a_direct_patch_is_found(line):
    assert list(direct_patches(line))


def test_every_row_is_used():
    others = "".join(text for name, text in SOURCES.items() if not name.endswith("/patches.py"))
    names = [name for table in TABLES for name in table if patches.listed_in({name: table[name]})]
    assert [name for name in names if not re.search(rf"\b{name}\b", others)] == []


def test_no_frame_of_dynamo_has_its_variables_read():
    readers = [name for name, source in SOURCES.items() if "f_locals" in source]
    # These read the model's own frames.
    assert sorted(readers) == ["live/_dynamo/compile_log.py", "runtime/_non_strict_export.py"]


def test_the_self_test_checks_the_rows_of_this_release():
    missing = patches.ENTER_FRAME._replace(attribute="gone")
    with pytest.raises(RuntimeError, match="OutputGraph has no gone"):
        selftest.require_patches({"ROWS": [patches.ENTER_FRAME, missing]})
    selftest.require_patches({"ROW": missing._replace(releases=((2, 0), (2, 10)))})


def test_the_self_test_checks_a_slow_module_once_it_is_imported():
    assert all(patch.target for patch in patches.listed_in(vars(patches)))
    selftest.require_patches(vars(patches))
    with pytest.raises(RuntimeError, match="torch._inductor.graph has no gone"):
        selftest.require_patches({"ROW": patches.SUBGRAPH_LOWERING._replace(attribute="gone")})


def test_the_backend_chain_nests_by_stage_and_not_by_arrival():
    seen = []

    def add_links(context):
        trace = Trace(context._i_will_not_complain_if_bc_breaks_InstructionTranslator(), False)
        for stage in (Stage.SETTINGS, Stage.WATCH, Stage.RETRY):
            enter = lambda stage=stage: contextlib.nullcontext(seen.append(stage))  # noqa: E731
            backend_chain.compile_under(trace, enter, stage)
        for stage in (Stage.EAGER_FALLBACK, Stage.ROLLBACK):
            backend_chain.wrap(
                trace, stage, lambda _, inner, s=stage: lambda *a: seen.append(s) or inner(*a)
            )

    def program(x):
        comptime(add_links)
        return x + 1

    assert torch.equal(torch.compile(program, backend="eager")(POSITIVE), POSITIVE + 1)
    assert seen == [Stage.SETTINGS, Stage.RETRY, Stage.WATCH, Stage.EAGER_FALLBACK, Stage.ROLLBACK]
