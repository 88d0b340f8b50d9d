"""The public names and signatures are promises. To record an addition: python -m tests.test_public_api"""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import voxloom as vl

SNAPSHOT = Path(__file__).with_name("public_api.txt")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(str(member.value) for member in value)}"
        return
    yield name + signature(value)
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("voxloom")]
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in sorted(fields | {member for base in own for member in vars(base)}):
            if not member.startswith("_"):
                item = getattr(value, member, None)
                yield f"{name}.{member}{signature(item) if inspect.isroutine(item) and callable(item) else ''}"


def public_api():
    from voxloom import boxes
    from voxloom.cli import app
    from voxloom.io import Scan
    from voxloom.neighbors import NeighborLists, Neighbors, voxel_query
    from voxloom.nn._capture import Captured
    from voxloom.sparse.kernel_map import KernelMap, Rulebook, TapLists
    from voxloom.voxel import Pooled, Voxels

    for module in (vl, boxes, vl.compat, vl.export, vl.nn, vl.registration, vl.segmentation):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe("voxloom.neighbors.voxel_query", voxel_query)
    for result in (Captured, KernelMap, NeighborLists, Neighbors, Pooled, Rulebook, Scan, TapLists, Voxels):
        yield from list(describe(result.__name__, result))[1:]  # only the functions construct these
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"voxloom {name} {' '.join('/'.join(parameter.opts) for parameter in command.params)}".strip()


def test_signatures_match_the_snapshot():
    assert list(public_api()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n")
