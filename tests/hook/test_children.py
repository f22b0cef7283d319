"""The hook in child processes. Their modules only mention torch, since importing it is slow."""

import multiprocessing.spawn
import sys

import pytest
from support.projects import STEP, python, write

import transpile

MODEL = STEP.replace("import torch", "if False:\n    import torch")

REPORT = """
import multiprocessing, subprocess, sys, transpile

class Report(list):
    pass

def report():
    import named, other
    steps = {"main": step, "named": named.step, "other": other.step}
    found = Report(name for name, f in steps.items() if "where" in f.__code__.co_names)
    return found.extend({"libcst", "black"} & set(sys.modules)) or found

def nested():
    return ask("spawn")

def ask(method, function=report):
    from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function).result(60)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    # Rewritten code also runs without torch, which keeps these processes quick.
    files = {".git/HEAD": "", "torch.py": "raise ImportError", "named.py": MODEL, "other.py": MODEL}
    write(tmp_path, files)
    monkeypatch.setenv("TRANSPILE_CACHE_DIR", str(tmp_path / "cache"))


def lines(root, program, *command):
    write(root, {"main.py": MODEL + REPORT + program})
    done = python(*(command or ["main.py"]), cwd=root)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_children_inherit_the_hook_and_the_cache_until_it_is_uninstalled(tmp_path):
    program = """
if __name__ == "__main__":
    with transpile.install("named"):
        print(*ask("spawn"))
        print(*ask("forkserver"))
        print(*ask("spawn", nested))
        probe = "import named; print('where' in named.step.__code__.co_names)"
        print(subprocess.check_output([sys.executable, "-c", probe], text=True), end="")
    print(ask("spawn"), ask("forkserver"))
"""
    assert lines(tmp_path, program) == ["named libcst", "named", "named", "False", "[] []"]


def test_a_hook_that_the_child_installs_again_is_the_childs_to_uninstall(tmp_path):
    program = """
hook = transpile.install("named")

def uninstalled():
    hook.uninstall()
    return report()

if __name__ == "__main__":
    print(ask("spawn", uninstalled))
"""
    assert lines(tmp_path, program) == ["[]"]


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_run_rewrites_the_program_in_children_too(tmp_path, target):
    program = """
def surroundings():
    main = sys.modules["__main__"]
    return __name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path[0], main.step is step

if __name__ == "__main__":
    print(ask("spawn", surroundings))
    import named
    print(*ask("forkserver"), "/", *ask("spawn", nested))
"""
    expected = lines(tmp_path, program, *target, "--flag")
    run = ["-m", "transpile", "run", "--package", "named", *target, "--flag"]
    assert lines(tmp_path, program, *run) == [expected[0], "main named / main named"]


def test_a_packages_main_module_is_not_run_again(tmp_path):
    program = """
        import multiprocessing
        print("started", flush=True)
        child = multiprocessing.get_context("spawn").Process(target=print, args=["child"])
        child.start()
        child.join()
    """
    write(tmp_path, {"app/__main__.py": program})
    assert lines(tmp_path, "", "-m", "transpile", "run", "-m", "app") == ["started", "child"]


def test_opt_in_rules_are_inherited(tmp_path):
    write(tmp_path, {"named.py": MODEL + "def talk(x):\n    print('seen', torch.sum(x))\n"})
    program = """
def defers():
    import named
    return "defer" in named.talk.__code__.co_names

if __name__ == "__main__":
    for enable in ([], ["drop-log"]):
        with transpile.install("named", enable=enable):
            print(ask("spawn", defers))
"""
    assert lines(tmp_path, program) == ["True", "False"]


def test_a_child_reports_what_the_fork_server_imported_before_it(tmp_path):
    program = """
if __name__ == "__main__":
    transpile.install("named")
    multiprocessing.set_forkserver_preload(["named"])
    print(ask("forkserver"))
"""
    write(tmp_path, {"main.py": MODEL + REPORT + program})
    done = python("main.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.stdout == "[]\n" and "already imported: named" in done.stderr


def test_simultaneous_cold_starts_leave_one_whole_entry_for_each_module(tmp_path):
    program = """
def together(barrier):
    import transpile.engine.registry, libcst
    barrier.wait(60)
    assert "named" in report()

if __name__ == "__main__":
    transpile.install("named", "other")
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    ranks = [context.Process(target=together, args=[barrier]) for _ in range(3)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    print(*(rank.exitcode for rank in ranks), *ask("spawn"))
"""
    assert lines(tmp_path, program) == ["0 0 0 named other"]
    assert len(list((tmp_path / "cache/modules").iterdir())) == 2


def test_the_last_uninstall_restores_multiprocessing(monkeypatch):
    finders = [f for f in sys.meta_path if not type(f).__module__.startswith("transpile")]
    monkeypatch.setattr(sys, "meta_path", finders)
    with transpile.install("projects.first"):
        transpile.install("projects.second").uninstall()
        assert type(multiprocessing.spawn.get_preparation_data("child")) is not dict
    assert multiprocessing.spawn.get_preparation_data.__module__ == "multiprocessing.spawn"


PATCHED = """
def is_patched():
    import torch
    return hasattr(torch.compile, "__wrapped__")
"""


@pytest.fixture
def torch_with_compile(tmp_path):
    write(tmp_path, {"torch.py": "def compile(model=None): pass"})


def test_children_inherit_patch_torch_which_does_not_import_it(tmp_path, torch_with_compile):
    program = """
import warnings
warnings.simplefilter("ignore")  # This torch is not one that transpile knows.

if __name__ == "__main__":
    with transpile.patch_torch():
        print("torch" in sys.modules, is_patched(), ask("spawn", is_patched))
    print(is_patched(), ask("spawn", is_patched))
"""
    assert lines(tmp_path, PATCHED + program) == ["False True True", "False False"]


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_a_program_that_runs_itself_again_passes_run_on(tmp_path, torch_with_compile, target):
    write(tmp_path, {"else.py": PATCHED + "print(is_patched())"})
    program = f"""
print(is_patched(), *sys.argv[1:], flush=True)
if len(sys.argv) == 1:
    subprocess.run([sys.executable, *{target}, "rank 1"])
    subprocess.run(args=[sys.executable, "else.py"])
"""
    write(tmp_path, {"main.py": "import subprocess, sys, transpile.runtime" + PATCHED + program})
    done = python("-m", "transpile", "run", "--patch-torch", *target, cwd=tmp_path)
    assert done.stdout.splitlines() == ["True", "True rank 1", "False"], done.stderr
