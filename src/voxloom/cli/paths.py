"""The files that a command is given, and the checks that it makes of them before any slow work."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path

from voxloom.runtime.atomic import guarding


def is_cloud_name(path: Path) -> bool:
    from voxloom.io.formats import FORMATS

    return path.name.lower().endswith(tuple(FORMATS))


def expand(inputs: Iterable[Path]) -> list[Path]:
    """Replace each folder by the clouds in it, in order of name."""
    paths = []
    for given in inputs:
        if not given.is_dir():
            paths.append(given)
            continue
        found = [path for path in given.iterdir() if is_cloud_name(path) and path.name[0] != "." and not path.is_dir()]
        if not found:
            raise ValueError(f"{given}: this folder holds no point cloud files.")
        paths += sorted(found)
    return paths


def identities(paths: Iterable[Path | None]) -> set[tuple[int, int]]:
    """Identify those files that exist, whatever links or spellings lead to them."""
    found = (os.stat(path) for path in paths if path is not None and os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in found}


def check_folder(path: Path) -> None:
    """Refuse a file whose folder is missing or cannot be written."""
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path}: the folder {path.parent} is not writable. Choose another.")


def check_output(path: Path | None, inputs: Iterable[Path | None], overwrite: bool, *, cloud: bool = True) -> None:
    """Refuse an output that cannot be written, or that exists. `cloud` also checks its extension."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{path}: this is a folder. Name the file to write.")
    check_folder(path)
    if not overwrite and path.exists():
        problem = "this is also an input" if identities([path]) & identities(inputs) else "this file exists already"
        raise ValueError(f"{path}: {problem}. Choose another name, or pass --overwrite to replace it.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path}: this file is read-only. Choose another name.")
    if cloud:
        from voxloom.io.formats import suffix_of

        suffix_of(path, writing=True)


def check_picture(path: Path | None, inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Refuse a picture that cannot be written, or that exists."""
    check_output(path, inputs, overwrite, cloud=False)
    if path is not None:
        if path.suffix.lower() != ".png":
            raise ValueError(f"{path}: pictures are PNG files. Give it a name that ends in .png.")
        import_module("voxloom.cli.pictures")  # which fails without Matplotlib


def writing(outputs: Iterable[Path | None], overwrite: bool) -> AbstractContextManager[object]:
    """Hold to what `check_output` found: a file that has appeared since then is not replaced either."""
    return guarding({} if overwrite else dict.fromkeys(filter(None, outputs)))
