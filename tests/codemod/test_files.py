import errno
import os

import pytest

from transpile import RewriteError
from transpile.codemod.files import source_io


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.py"
    path.write_bytes(b"old")
    return path


def test_replace_keeps_mode_and_links(file):
    file.chmod(0o750)
    link = file.with_name("link.py")
    link.symlink_to(file.name)
    source_io.replace(link, b"old", b"new")
    assert link.is_symlink()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o750)
    assert sorted(os.listdir(file.parent)) == ["link.py", "model.py"]


def test_replace_keeps_extended_attributes(file):
    try:
        os.setxattr(file, "user.origin", b"lab")
    except (AttributeError, OSError):
        pytest.skip("this system has no extended attributes")
    source_io.replace(file, b"old", b"new")
    assert (file.read_bytes(), os.getxattr(file, "user.origin")) == (b"new", b"lab")


def test_an_edit_made_meanwhile_survives(file):
    with pytest.raises(source_io.WriteRefused, match="changed during"):
        source_io.replace(file, b"older", b"new")
    assert file.read_bytes() == b"old"
    assert os.listdir(file.parent) == ["model.py"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_litter(file, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        source_io.replace(file, b"old", b"new")
    assert file.read_bytes() == b"old"
    assert os.listdir(file.parent) == ["model.py"]


@pytest.mark.parametrize(
    ("data", "position"),
    [
        (b"a = 1\r\nb = 2\r\n\xc3\xa9 = '\xff'\r\n", (3, 6)),
        (b"\xef\xbb\xbfa = 1\nb = 2\n\xff", (3, 1)),
        (b"# coding: klingon\n", (1, 1)),
        (b"# coding: hex\n", (1, 1)),
        ("a = 1\n".encode("utf-16"), (1, 1)),
    ],
)
def test_undecodable_bytes_are_located(data, position):
    with pytest.raises(RewriteError, match="cannot decode") as raised:
        source_io.decode(data)
    assert (raised.value.line, raised.value.column) == position
