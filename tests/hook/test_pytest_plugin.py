from support.projects import STEP, python, write

# conftest.py loads the code under test, as many do. It stops short of running it, to spare torch.
PROJECT = {
    "lib/__init__.py": "",
    "lib/model.py": STEP,
    "conftest.py": """
        import importlib.util, sys
        code = importlib.util.find_spec("lib.model").loader.get_code("lib.model")
        print("rewritten:", "transpile" in code.co_names)
        print("hook loaded:", "transpile.hook.finder" in sys.modules)
    """,
    "lib/test_inside.py": """
        def test_asserts_are_still_pytests():
            assert "@pytest_ar" in globals()
    """,
}


def run_pytest(root, *arguments):
    write(root, PROJECT)
    return python("-m", "pytest", "-s", "-W", "error", *arguments, cwd=root)


def test_the_option_installs_the_hook_before_conftest(tmp_path):
    done = run_pytest(tmp_path, "--transpile=lib,lbi")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rewritten: True" in done.stdout
    assert "lbi was never imported" in done.stdout and "lib was never" not in done.stdout


def test_without_the_option_nothing_is_loaded(tmp_path):
    done = run_pytest(tmp_path)
    assert done.returncode == 0
    assert "rewritten: False\nhook loaded: False" in done.stdout


def test_a_bad_name_is_a_usage_error(tmp_path):
    done = run_pytest(tmp_path, "--transpile=src/lib")
    assert done.returncode == 4
    assert "--transpile: 'src/lib' is not a name" in done.stderr
