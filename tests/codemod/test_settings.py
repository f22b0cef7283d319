import pytest
from support.projects import write

from transpile.settings import Settings, SettingsError, SettingsFinder


def settings_for(root, files, path="model.py"):
    write(root, {".git/HEAD": "", **files})
    return SettingsFinder().for_path(root / path)


def test_defaults(tmp_path):
    settings = settings_for(tmp_path, {})
    assert (settings.line_length, settings.plain, settings.ignore) == (88, False, ())
    assert not settings.excludes(tmp_path / "model.py")


def test_every_key(tmp_path):
    text = """
        [tool.transpile]
        exclude = ["vendor/", "./old/*.py", "*_pb2.py", "!ours_pb2.py"]
        ignore = ["log"]
        keep = ["Scripted*", "ops/*.py::fused"]
        line-length = 120
        plain = true
    """
    settings = settings_for(tmp_path, {"pyproject.toml": text})
    assert (settings.line_length, settings.plain, settings.ignore) == (120, True, ("log",))
    assert settings.kept(tmp_path / "model.py") == ("Scripted*",)
    assert settings.kept(tmp_path / "ops/a.py") == ("Scripted*", "fused")
    names = ["a/vendor/b/c.py", "old/a.py", "a/old/a.py", "a_pb2.py", "ours_pb2.py", "vendor.py"]
    excluded = [name for name in names if settings.excludes(tmp_path / name)]
    assert excluded == ["a/vendor/b/c.py", "old/a.py", "a_pb2.py"]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[tool.black]\nline-length = 99\n[tool.ruff]\nline-length = 70"},
        {"pyproject.toml": "[tool.black]\nline_length = '99'"},
        {"pyproject.toml": "[tool.ruff]\nline-length = 99\n[tool.transpile]"},
        {"pyproject.toml": "[tool.black]\nline-length = 70\n[tool.transpile]\nline-length = 99"},
        {"pyproject.toml": "\ufeff[tool.transpile]\r\nline-length = 99\r\n"},
        {"ruff.toml": "line-length = 99"},
    ],
)
def test_line_length(tmp_path, files):
    assert settings_for(tmp_path, files, "src/model.py").line_length == 99


def test_the_nearest_table_wins_whole(tmp_path):
    files = {
        "pyproject.toml": "[tool.transpile]\nplain = true",
        "own/pyproject.toml": "[tool.transpile]\nignore = ['log']",
        "silent/pyproject.toml": "[tool.black]\nline-length = 70",
    }
    own = settings_for(tmp_path, files, "own/model.py")
    silent = settings_for(tmp_path, files, "silent/model.py")
    assert (own.plain, own.ignore) == (False, ("log",))
    assert (silent.plain, silent.line_length) == (True, 70)


@pytest.mark.parametrize("path", ["clone/model.py", ".venv/lib/site-packages/lib/model.py"])
def test_the_search_ends_at_a_repository_or_environment(tmp_path, path):
    files = {"pyproject.toml": "[tool.transpile]\nplain = true", "clone/.git/HEAD": ""}
    assert settings_for(tmp_path, files, path) == Settings()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tool.transpile]\nexclued = []", "'exclued'.*did you mean 'exclude'"),
        ("[tool.transpile]\nline_length = 80", "'line_length'.*did you mean 'line-length'"),
        ("[tool.transpile]\nzzz = 1", "'zzz'.*choose from enable, exclude"),
        ("[tool.transpile]\nexclude = 'vendor'", "exclude must be a list of strings"),
        ("[tool.transpile]\nignore = [1]", "ignore must be a list of strings"),
        ("[tool.transpile]\nplain = 'yes'", "plain must be true or false"),
        ("[tool.transpile]\nline-length = true", "line-length must be a positive integer"),
        ("[tool.transpile]\nline-length = 0", "line-length must be a positive integer"),
        ("[tool.transpile]\nkeep = ['ops/a.py']", "keep must be .*'ops/a.py'"),
        ("[tool.transpile]\nkeep = ['a.py:f']", "keep must be .*'a.py:f'"),
        ("[tool.transpile]\nexclude = ['a\\']", "tool.transpile.exclude"),
        ("[tool.transpile]\nexclude = ['[z-a]']", "tool.transpile.exclude: bad character range"),
        ("[tool.transpile]\nkeep = ['[z-a]::f']", "tool.transpile.keep: bad character range"),
        pytest.param("a = " + "[" * 3000 + "]" * 3000, "", id="deep"),
        ("[tool]\ntranspile = 1", "must be a table"),
        ("[tool.transpile\n", "not valid TOML.*line 1"),
        ("# é".encode("latin-1"), "not UTF-8"),
    ],
)
def test_faults_name_the_file_and_the_cause(tmp_path, text, complaint):
    with pytest.raises(SettingsError, match=f"pyproject.toml: .*{complaint}"):
        settings_for(tmp_path, {"pyproject.toml": text})
