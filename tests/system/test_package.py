import pytest
from support.projects import python

import transpile


@pytest.mark.parametrize(
    ("module", "expected"), [("transpile", []), ("transpile.runtime", ["torch"])]
)
def test_importing_loads_no_more_than_it_must(tmp_path, module, expected):
    script = f"import sys, {module}; print(*{{'libcst', 'black', 'torch'}} & set(sys.modules))"
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) <= set(expected)


def test_public_names():
    for name in transpile.__all__:
        assert getattr(transpile, name).__name__ == name
        assert name in dir(transpile)
    assert not hasattr(transpile, "absent")
