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
