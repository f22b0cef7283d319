"""Rules that are off by default: the ways to turn one on, and what each costs."""

import pytest
from support.programs import NEGATIVE, POSITIVE, load, run
from support.projects import python, write

import transpile

MODEL = """\
import torch


def step(x):
    if (x < 0).any():
        raise ValueError("negative")
    print(f"mean {x.mean():.1f}")
    if x.max() > 2:
        print("large")
    return torch.relu(x)
"""
BOTH = ["device-assert", "drop-log"]
# Compiles `model` under the hook without running it, which would import torch.
REPORT = """
import importlib.util, marshal
def report():
    code = importlib.util.find_spec("model").loader.get_code("model")
    print(*(word in marshal.dumps(code) for word in (b"on_device", b"is_dynamo_compiling")))
"""


def rules_applied(source, **options):
    return {found.rule for found in transpile.rewrite(source, **options).findings if found.fixed}


def step_of(source):
    return load("opted_in", compile(source, "opted_in.py", "exec")).step


def test_an_opt_in_is_off_until_it_is_named_and_not_ignored():
    assert rules_applied(MODEL).isdisjoint(BOTH)
    assert rules_applied(MODEL, enable=["drop-log"]) == {"guard", "drop-log"}
    assert rules_applied(MODEL, enable=BOTH, ignore=["drop-log"]) & {*BOTH} == {"device-assert"}


def test_each_finding_of_an_opt_in_states_the_cost():
    findings = transpile.rewrite(MODEL, enable=BOTH).findings
    assert {finding.rule for finding in findings if "(cost: " in finding.message} == {*BOTH}


@pytest.mark.parametrize("call", [transpile.rewrite, transpile.install])
def test_wrong_names(call):
    with pytest.raises(ValueError, match="'drop-logs' is not an opt-in.*did you mean 'drop-log'"):
        call("model", enable=["drop-logs"])
    with pytest.raises(ValueError, match="'branch' is not an opt-in"):
        call("model", enable=["branch"])
    with pytest.raises(TypeError, match="a list of names"):
        call("model", enable="drop-log")


@pytest.mark.parametrize("source", [MODEL, transpile.rewrite(MODEL).code], ids=["new", "fixed"])
def test_only_compiled_code_pays_and_it_calls_nothing_on_the_host(source):
    code = transpile.rewrite(source, enable=BOTH).code
    assert transpile.rewrite(code, enable=BOTH).code == transpile.rewrite(code).code == code
    calls = [(POSITIVE,), (NEGATIVE,)]
    good, bad = run(step_of(code), calls).calls
    assert (good["output"], bad["error"]) == ("mean 2.0\nlarge\n", ("ValueError", "negative"))
    compiled = run(step_of(code), calls, "aot_eager")
    good, bad = compiled.calls
    assert (good["output"], bad["error"][0], compiled.breaks) == ("", "RuntimeError", 0)
    assert len(compiled.graphs[0].graph.output_node().args[0]) == 1, "no flag leaves the graph"


@pytest.mark.parametrize("setup", ["", "reason = 'negative'\n        "])
def test_a_comment_declines_an_opt_in_and_keeps_the_ordinary_repair(setup):
    source = MODEL.replace(".any():", ".any():  # transpile: ignore[device-assert]")
    source = source.replace("raise", f"{setup}raise")
    source = source.replace('.1f}")', '.1f}")  # transpile: ignore[drop-log]')
    code = transpile.rewrite(source, enable=BOTH).code
    assert "_rt.guard(" in code and "on_device" not in code
    assert '\n    _rt.defer(print)(_rt.late(lambda: f"mean' in code
    assert transpile.rewrite(code, enable=BOTH).code == code


def test_a_message_that_cannot_take_an_if_is_deferred_instead():
    source = "import torch\ndef forward(x, verbose):\n    if verbose: print(x)\n    return x\n"
    assert rules_applied(source, enable=["drop-log"]) == {"log"}


def test_a_message_on_the_way_to_a_raise_does_not_cost_the_guard():
    source = MODEL.replace("raise", "print('bad input')\n        raise")
    code = transpile.rewrite(source, enable=["drop-log"]).code
    assert "def _error():\n        _rt.defer(print)('bad input')" in code


def test_the_hook_takes_names_and_settings_and_its_cache_tells_them_apart(tmp_path):
    def report(enable):
        script = f"import transpile; transpile.install('model', enable={enable}){REPORT}report()"
        return python("-c", script, cwd=tmp_path).stdout

    write(tmp_path, {".git/HEAD": "", "model.py": MODEL})
    assert [report([]), report(["drop-log"]), report([])] == [
        "False False\n",
        "False True\n",
        "False False\n",
    ]
    write(tmp_path, {"pyproject.toml": "[tool.transpile]\nenable = ['device-assert']"})
    assert report(["drop-log"]) == "True True\n"


def test_a_spawned_child_gets_them_from_the_top_of_its_script(tmp_path):
    script = (
        f"import multiprocessing, transpile\ntranspile.install('model', enable={BOTH}){REPORT}"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=report).start()\n"
    )
    write(tmp_path, {"model.py": MODEL, "main.py": script})
    assert python("main.py", cwd=tmp_path).stdout == "True True\n"


def test_run_passes_them_to_the_program_and_its_packages(tmp_path):
    main = f"{MODEL}{REPORT}report()\nprint('compiler' in step.__code__.co_names)"
    write(tmp_path, {"model.py": MODEL, "main.py": main})
    command = ["-m", "transpile", "run", "--enable", ",".join(BOTH), "--package", "model"]
    assert python(*command, "main.py", cwd=tmp_path).stdout == "True True\nTrue\n"


def test_pytest_passes_them_on(tmp_path):
    write(tmp_path, {"model.py": MODEL, "conftest.py": f"{REPORT}report()"})
    command = ["-m", "pytest", "-s", "--transpile=model", "--transpile-enable=drop-log"]
    assert "False True\n" in python(*command, cwd=tmp_path).stdout


def test_compiled_code_does_not_spare_an_idle_expert():
    source = (
        "import torch\n"
        "def mix(x: torch.Tensor, experts):\n"
        "    for e, expert in enumerate(experts):\n"
        "        mine = x.argmax(-1) == e\n"
        "        if not mine.any():\n"
        "            continue\n"
        "        x[mine] = expert(x[mine])\n"
    )
    code = transpile.rewrite(source, enable=["dense-experts"]).code
    assert "if not torch.compiler.is_dynamo_compiling() and not mine.any():" in code
    declined = source.replace("(experts):", "(experts):  # transpile: ignore[dense-experts]")
    assert transpile.rewrite(declined, enable=["dense-experts"]).code == declined


@pytest.mark.parametrize("part", ["torch.where(routed[e])", "experts[e.item()](x[rows])"])
def test_a_loop_goes_over_every_expert_only_if_its_whole_body_is_ready(part):
    source = (
        "import torch\n"
        "def mix(x, routed, experts):\n"
        "    for e in routed.sum(1).nonzero().flatten():\n"
        "        (rows,) = torch.where(routed[e])\n"
        "        x[rows] = experts[e.item()](x[rows])\n"
    )
    assert "range(len(" in transpile.rewrite(source, enable=["dense-experts"]).code
    declined = source.replace(part, f"{part}  # transpile: ignore[dense-experts]")
    assert "range(len(" not in transpile.rewrite(declined, enable=["dense-experts"]).code
