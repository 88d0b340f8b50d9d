"""`voxloom register`."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.clouds import check_lengths, check_output, load
from voxloom.cli.output import print_fields, print_json, progress

if TYPE_CHECKING:
    import numpy as np

    from voxloom.cloud import PointCloud
    from voxloom.registration import Registration

_POOR_FITNESS = 0.5


def command(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="The cloud to move.")],
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="The cloud that stays.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="ALIGNED", help="Write the moved source, with every point and attribute."
        ),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw the clouds before and after.")] = None,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="gicp, point_to_plane, point_to_point, symmetric or colored.")
    ] = "gicp",
    init: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The pose to start from: 4 x 4 in text or .npy, or --json output."),
    ] = None,
    voxel_size: Annotated[
        str, typer.Option(metavar="SIZES", help="One per level, coarsest first, as in 1,0.25; none keeps every point.")
    ] = "auto",
    max_distance: Annotated[str, typer.Option(metavar="LENGTHS", help="The longest match, or one per level.")] = "auto",
    robust: Annotated[
        str,
        typer.Option(
            metavar="NAME[,SCALE[,SHAPE]]",
            help="none, l2, l1, huber, cauchy, geman_mcclure, tukey or generalized, as in tukey,0.3.",
        ),
    ] = "auto",
    max_iterations: Annotated[int, typer.Option(metavar="N", help="The most steps on each level.")] = 30,
    tolerance: Annotated[str, typer.Option(metavar="LENGTH", help="A step shorter than this ends a level.")] = "auto",
    lock: Annotated[str, typer.Option(metavar="AXES", help="Axes to keep fixed, out of x,y,z,roll,pitch,yaw.")] = "",
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find the rigid motion that lays SOURCE onto TARGET.

    Prints the pose, the fit and a status. Lengths are in the files' own unit. It fails if the clouds
    do not overlap, and warns if the fit is poor or the scene leaves a direction free.

    \b
    Examples:
      voxloom register today.ply yesterday.ply
      voxloom register station2.laz station1.laz -o aligned.laz --lock roll,pitch
    """
    from dataclasses import replace

    from voxloom.io import write
    from voxloom.registration import register

    check_output(output, [source, target, init], overwrite)
    check_output(plot, [source, target, init], overwrite, cloud=False)
    if plot is not None:
        from voxloom.cli import pictures

        pictures.check_picture(plot)
    device = options.choose_device(device)
    settings = {
        "method": method.replace("-", "_"),
        "init": None if init is None else _read_pose(init),
        "voxel_size": _values(voxel_size),
        "max_distance": _values(max_distance),
        "robust": _values(robust),
        "max_iterations": max_iterations,
        "tolerance": _values(tolerance),
        "lock": lock.lower().replace(",", " ").split(),
    }
    with progress(f"Registering {source.name}") as advance:
        advance(0, status="reading")
        moving, fixed = (load(path, columns=columns, delimiter=delimiter, decimal=decimal) for path in (source, target))
        check_lengths({source: moving, target: fixed})
        advance(0, status="preparing")
        result = register(
            _on_device(moving, device),
            _on_device(fixed, device),
            callback=lambda step: advance(status=f"(level {step.level + 1}, fit {step.fitness:.0%})"),
            **settings,
        )
        if result.status != "no_overlap" and (output or plot):
            advance(0, status="writing")
            aligned = replace(moving.transform(result.T_target_source), crs=moving.crs or fixed.crs)
            if output is not None:
                write(output, aligned)
            if plot is not None:
                views = {"Before": moving, "After": aligned}.items()
                panels = [pictures.Panel(name, {"target": fixed.points, "source": c.points}) for name, c in views]
                pictures.save_picture(plot, panels, colors={"target": "tab:blue", "source": "tab:orange"})
    if as_json:
        print_json(result)
    if result.status == "no_overlap":
        raise ValueError(
            f"{source} and {target} do not overlap: no points were near enough to match. "
            "Check that they show one place in one unit; then pass a rough pose with --init, or raise --max-distance."
        )
    if not as_json:
        _print_result(result)
    _warn_of_doubts(result)


def _values(text: str) -> Any:
    """Read comma-separated numbers and words, for `register` to judge."""

    def value(word: str) -> Any:
        try:
            return float(word)
        except ValueError:
            return None if word == "none" else word.replace("-", "_")

    values = tuple(value(word.strip()) for word in text.lower().split(","))
    return values[0] if len(values) == 1 else values


def _read_pose(path: Path) -> "np.ndarray":
    import json

    import numpy as np

    from voxloom.io import read

    try:
        if path.suffix.lower() != ".npy" and (text := path.read_text("utf-8-sig").lstrip()).startswith("{"):
            return np.array(json.loads(text)["T_target_source"], float).reshape(4, 4)
        table = read(path, format=None if path.suffix.lower() == ".npy" else "txt", columns="x,y,z,shift")
        return np.column_stack([table.points, table.attributes["shift"].astype(float)]).reshape(4, 4)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{path}: this is not a pose. Write four rows of four numbers, or save --json's output."
        ) from None


def _on_device(cloud: "PointCloud", device: str) -> "PointCloud":
    if device == "cpu":
        return cloud
    import torch

    arrays = cloud.points, cloud.normals, cloud.colors
    points, normals, colors = (None if array is None else torch.tensor(array, device=device) for array in arrays)
    return type(cloud)(points, normals=normals, colors=colors)


def _print_result(result: "Registration") -> None:
    from voxloom.registration.rigid import to_euler

    pose = result.T_target_source
    roll, pitch, yaw = map(math.degrees, to_euler(pose))
    # Twelve decimals keep the rotation good to 0.01 mm at map coordinates.
    cells = [[f"{value:z.12f}" for value in row] for row in pose.tolist()]
    widths = [max(map(len, column)) for column in zip(*cells)]
    print_fields(
        {
            "Status": f"{result.status} after {result.iterations} iterations",
            "Fitness": f"{result.fitness:.1%} of the source is matched",
            "RMSE": f"{result.rmse:.4g}",
            "Rotation": f"roll {roll:z.4f}, pitch {pitch:z.4f}, yaw {yaw:z.4f} degrees",
            "T_target_source": [" ".join(map(str.rjust, row, widths)) for row in cells],
        }
    )


def _warn_of_doubts(result: "Registration") -> None:
    if result.status == "degenerate":
        motions = []
        for direction in result.weak_directions:
            verb, axis = ("turn about", direction[:3]) if direction[:3].any() else ("slide along", direction[3:])
            motions.append("{} ({:z.2f}, {:z.2f}, {:z.2f})".format(verb, *axis / math.hypot(*axis)))
        warnings.warn(
            f"The scene is degenerate: the source is free to {', and to '.join(motions)}. The pose keeps its starting "
            "value there. Include more of the surroundings, or if the surface has a pattern, use --method colored.",
            stacklevel=1,
        )
    if result.status == "max_iterations":
        warnings.warn("The pose was still moving at the last step. Raise --max-iterations.", stacklevel=1)
    if result.fitness < _POOR_FITNESS:
        warnings.warn(
            f"Poor fit: only {result.fitness:.0%} of the source is matched. Unless the clouds overlap that little, "
            "the pose is wrong: look at --plot, and pass a better start with --init.",
            stacklevel=1,
        )
