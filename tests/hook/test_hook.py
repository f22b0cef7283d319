import importlib
import importlib.resources
import importlib.util
import inspect
import pickle
import runpy
import sys
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.projects import STEP, write

import transpile
import transpile.engine.module

pytestmark = pytest.mark.filterwarnings("error:transpile")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A directory on `sys.path`. Hooks, and modules named `demo...`, last for one test."""
    files = {"demo/__init__.py": "", "demo/model.py": STEP, "demo/data.txt": "payload"}
    write(tmp_path, {".git/HEAD": "", **files})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield tmp_path
    forget()


def forget():
    for name in [name for name in sys.modules if name.startswith("demo")]:
        del sys.modules[name]


def is_rewritten(name):
    """Compiles the module as an import would, without running it."""
    return "transpile" in importlib.util.find_spec(name).loader.get_code(name).co_names


def test_one_graph_with_the_same_results(site):
    import torch

    with transpile.install("demo"):
        from demo.model import step
    original = runpy.run_path(site / "demo/model.py")["step"]
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    y = torch.tensor([2.0, -3.0])
    for x in (torch.ones(2), -torch.ones(2)):
        assert torch.equal(compiled(x, y), original(x, y))
    assert (site / "demo/model.py").read_text() == STEP


def test_only_the_named_packages(site):
    write(site, dict.fromkeys(["demo_single.py", "demo_single2.py", "demo/other.py"], STEP))
    transpile.install("demo.model", "demo_single")
    names = ["demo.model", "demo.other", "demo_single", "demo_single2"]
    assert list(filter(is_rewritten, names)) == ["demo.model", "demo_single"]


def test_hooks_stack_and_uninstall_in_any_order():
    before = sys.meta_path.copy()
    first = transpile.install("demo")
    with transpile.install("demo"):
        assert is_rewritten("demo.model")
        first.uninstall()
        first.uninstall()
        assert is_rewritten("demo.model")
    assert not is_rewritten("demo.model")
    assert sys.meta_path == before


def test_namespace_packages(site, monkeypatch):
    write(site, {"demo_space/a.py": STEP, "elsewhere/demo_space/b.py": STEP})
    monkeypatch.syspath_prepend(site / "elsewhere")
    transpile.install("demo_space")
    assert is_rewritten("demo_space.a") and is_rewritten("demo_space.b")


def test_modules_that_only_another_finder_knows(site):
    class Editable:
        def find_spec(self, name, path, target=None):
            if name == "demo_editable":
                return importlib.util.spec_from_file_location(name, site / "demo/model.py")

    sys.meta_path.append(Editable())
    transpile.install("demo_editable")
    assert is_rewritten("demo_editable")


def test_a_missing_module_is_still_missing():
    transpile.install("demo")
    with pytest.raises(ModuleNotFoundError, match="demo.absent"):
        importlib.import_module("demo.absent")


def test_source_and_tracebacks_show_the_original(site):
    import torch

    tail = "def fail():\n    raise KeyError\n"
    write(site, {"demo/model.py": f"{STEP}\n\n{tail}"})
    transpile.install("demo")
    from demo import model

    assert is_rewritten("demo.model")
    assert inspect.getsource(model.step) == STEP[STEP.index("def") :]
    assert inspect.getsource(model.fail) == tail
    with pytest.raises(RuntimeError) as raised:
        model.step(-torch.ones(2), torch.ones(3))
    innermost = traceback.extract_tb(raised.tb)[-1]
    assert (innermost.filename, innermost.lineno) == (model.__file__, 8)


def test_torchscript_compiles_the_original_text():
    import torch

    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    transpile.install("demo")
    from demo.model import step

    assert torch.jit.script(step)(torch.ones(1), torch.ones(1)).item() == 2


def test_pickles_load_without_the_hook(site):
    write(site, {"demo/model.py": STEP + "class Net:\n    pass\n"})
    with transpile.install("demo"):
        from demo import model
    data = pickle.dumps((model.step, model.Net()))
    assert b"transpile" not in data
    forget()
    step, net = pickle.loads(data)
    assert step is not model.step and isinstance(net, sys.modules["demo.model"].Net)


def test_resources_reload_and_running_as_a_module(site):
    transpile.install("demo")
    assert importlib.resources.files("demo").joinpath("data.txt").read_text() == "payload"
    assert "_rt" in runpy.run_module("demo.model", run_name="__main__")
    from demo import model

    write(site, {"demo/model.py": STEP.replace("step", "leap")})
    assert "_rt" in importlib.reload(model).leap.__code__.co_names


def test_rewritten_code_never_reaches_a_pyc_and_a_pyc_never_hides_it(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for _ in range(2):
        with transpile.install("demo"):
            assert is_rewritten("demo.model")
        assert not is_rewritten("demo.model")


def test_threads(site):
    names = [f"demo.part{index}" for index in range(8)]
    write(site, {name.replace(".", "/") + ".py": STEP for name in names})
    transpile.install("demo")
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_rewritten, names * 2))


@pytest.mark.parametrize(
    "line", ["exclude = ['model.py']", "ignore = ['branch']", "keep = ['step']"]
)
def test_a_projects_settings_apply(site, line):
    with transpile.install("demo"):
        assert is_rewritten("demo.model")
    write(site, {"pyproject.toml": f"[tool.transpile]\n{line}"})
    with transpile.install("demo"):
        assert not is_rewritten("demo.model")


@pytest.mark.parametrize("line", ["plian = true", "ignore = ['plian']"])
def test_bad_settings_leave_the_module_unchanged(site, line):
    write(site, {"pyproject.toml": f"[tool.transpile]\n{line}"})
    transpile.install("demo")
    with pytest.warns(RuntimeWarning, match="demo.model unchanged.*plian"):
        assert not is_rewritten("demo.model")


@pytest.mark.parametrize("fault", [transpile.RewriteError("too deep", 3, 4), KeyError("too deep")])
def test_a_module_that_cannot_be_rewritten_loads_with_one_warning(monkeypatch, fault):
    def rewrite(source, *options):
        raise fault

    monkeypatch.setattr(transpile.engine.module, "rewrite_module", rewrite)
    transpile.install("demo")
    with pytest.warns(RuntimeWarning, match="demo.model unchanged.*too deep") as caught:
        assert not is_rewritten("demo.model")
    assert len(caught) == 1


def test_a_syntax_error_is_pythons_own(site):
    write(site, {"demo/model.py": "import torch\ndef (\n"})
    transpile.install("demo")
    with pytest.raises(SyntaxError) as raised:
        importlib.import_module("demo.model")
    assert (raised.value.lineno, raised.value.__context__) == (2, None)


def test_the_rewriters_own_imports_do_not_recurse(site, monkeypatch):
    real = transpile.engine.module.rewrite_module

    def rewrite(source, *options):
        importlib.import_module("demo.plugin")
        return real(source, *options)

    write(site, {"demo/plugin.py": "# A rule about torch."})
    monkeypatch.setattr(transpile.engine.module, "rewrite_module", rewrite)
    transpile.install("demo")
    with pytest.warns(RuntimeWarning, match="demo.plugin unchanged.*rewriter itself"):
        assert is_rewritten("demo.model")


def test_another_kind_of_loader_is_respected_and_reported_once(site, monkeypatch):
    with zipfile.ZipFile(site / "lib.zip", "w") as archive:
        archive.writestr("demo_zip/__init__.py", "")
        archive.writestr("demo_zip/model.py", STEP)
    monkeypatch.syspath_prepend(site / "lib.zip")
    transpile.install("demo_zip")
    with pytest.warns(RuntimeWarning, match="demo_zip unchanged.*zipimporter") as caught:
        assert not is_rewritten("demo_zip.model")
    assert len(caught) == 1


def test_modules_that_are_already_imported_are_reported():
    importlib.import_module("demo")
    with pytest.warns(RuntimeWarning, match=r"already imported: demo\. ") as caught:
        transpile.install("demo")
    assert caught[0].filename == __file__
    assert is_rewritten("demo.model")


def test_a_misspelt_package_is_reported():
    with pytest.warns(RuntimeWarning, match="cannot find .*'demmo'"):
        transpile.install("demmo")


@pytest.mark.parametrize(
    ("packages", "error", "complaint"),
    [
        ((), TypeError, "at least one"),
        ((["demo"],), TypeError, "not by list"),
        (("",), ValueError, "not a name"),
        (("src/demo",), ValueError, "not a name"),
        (("model.py",), ValueError, "not a name"),
        (("demo", "torch.nn"), ValueError, "torch cannot be rewritten"),
    ],
)
def test_bad_names_install_nothing(packages, error, complaint):
    with pytest.raises(error, match=complaint):
        transpile.install(*packages)
    assert not is_rewritten("demo.model")
