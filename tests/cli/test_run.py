import subprocess
import sys

import pytest
from support.projects import STEP, python, write

SURROUNDINGS = """
import atexit, pickle, sys
class Point: pass
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print(type(__builtins__).__name__, sorted(globals()))
atexit.register(lambda: print(len(pickle.dumps(Point()))))
sys.exit(7)
"""


def run(root, *arguments):
    return python("-m", "transpile", "run", *arguments, cwd=root)


@pytest.mark.parametrize("target", [["./app/main.py"], ["-m", "app.main"], ["-m", "app"]])
def test_the_program_sees_what_python_would_show_it(tmp_path, target):
    files = {"app/__init__.py": "", "app/main.py": SURROUNDINGS, "app/__main__.py": SURROUNDINGS}
    write(tmp_path, files)
    command = [*target, "--package", "x", "-m", "--help", "--", "last"]
    expected, actual = python(*command, cwd=tmp_path), run(tmp_path, *command)
    assert (actual.returncode, actual.stdout, actual.stderr) == (7, expected.stdout, "")


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_the_program_and_the_named_packages_are_rewritten(tmp_path, target):
    report = (
        "import named, other\n"
        "print(*('where' in f.__code__.co_names for f in (step, named.step, other.step)))"
    )
    write(tmp_path, {"main.py": STEP + report, "named.py": STEP, "other.py": STEP})
    done = run(tmp_path, "--package", "named", *target)
    assert (done.returncode, done.stdout) == (0, "True True False\n"), done.stderr


def test_a_path_that_goes_up_from_a_link(tmp_path):
    write(tmp_path, {"main.py": "print('wrong')", "far/main.py": "print('right')", "far/in/a": ""})
    (tmp_path / "link").symlink_to("far/in")
    assert run(tmp_path, "link/../main.py").stdout == "right\n"


def test_the_programs_exceptions_pass_through(tmp_path):
    write(tmp_path, {"main.py": "\nraise BrokenPipeError('mine')"})
    done = run(tmp_path, "main.py")
    assert done.returncode == 1
    assert 'main.py", line 2' in done.stderr and done.stderr.endswith("BrokenPipeError: mine\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.py"], "cannot run absent.py: No such file or directory"),
        (["-m", "absent.main"], "no module named 'absent.main'"),
        (["-m", "app"], "no module named 'app.__main__'"),
        (["-m", "__main__"], "cannot run the module '__main__'"),
        (["-m", "sys"], "sys has no Python code to run"),
        (["--package", "app/", "-m", "app"], "'app/' is not a name that can be imported"),
    ],
)
def test_a_program_that_cannot_start(tmp_path, arguments, complaint):
    write(tmp_path, {"app/__init__.py": ""})
    done = run(tmp_path, *arguments)
    assert done.returncode == 2
    assert done.stderr.startswith(f"transpile: {complaint}")


@pytest.mark.parametrize("arguments", [["run", "main.py"], ["run", "-m", "app"], ["check"]])
def test_a_deleted_working_directory_gives_no_traceback(tmp_path, arguments):
    (gone := tmp_path / "gone").mkdir()
    command = ["sh", "-c", 'rmdir ../gone && exec "$@"', "sh", sys.executable, "-m", "transpile"]
    done = subprocess.run([*command, *arguments], cwd=gone, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("transpile: ") and "Traceback" not in done.stderr
