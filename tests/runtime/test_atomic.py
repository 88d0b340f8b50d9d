import os

import pytest

from voxloom.runtime.atomic import atomic_path


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    path, link = tmp_path / "private", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_path(link) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


@pytest.mark.parametrize(("make", "word"), [(os.mkfifo, "pipe"), (os.mkdir, "folder")])
def test_only_files_are_replaced(tmp_path, make, word):
    make(path := tmp_path / "a")
    with pytest.raises(OSError, match=f"This is a {word}"), atomic_path(path) as scratch:
        scratch.touch()
    assert list(tmp_path.iterdir()) == [path] and not path.is_file()


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, atomic_path(tmp_path / "absent/a") as scratch:
        scratch.touch()
    assert caught.value.filename == str(tmp_path / "absent/a")
    with pytest.raises(FileNotFoundError, match="other"), atomic_path(tmp_path / "a"):
        (tmp_path / "other").read_bytes()


def test_no_one_else_can_reach_the_scratch_file(tmp_path):
    with atomic_path(tmp_path / "a") as scratch:
        scratch.write_text("secret")
        assert scratch.parent.stat().st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_a_group_that_cannot_be_kept_hands_its_rights_to_no_other(tmp_path, monkeypatch):
    (path := tmp_path / "a").touch()
    path.chmod(0o640)
    try:
        os.chown(path, -1, os.getgid() + 1)
    except PermissionError:
        pytest.skip("needs a second group")
    for expected in (os.getgid() + 1, 0o640), (os.getgid(), 0o600):
        with atomic_path(path) as scratch:
            scratch.touch()
        assert (path.stat().st_gid, path.stat().st_mode & 0o777) == expected
        monkeypatch.delattr(os, "chown", raising=False)
