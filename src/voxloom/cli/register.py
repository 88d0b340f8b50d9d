"""`voxloom register`."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.output import fixed, print_fields, print_json, progress
from voxloom.cli.paths import check_output, check_picture, writing

if TYPE_CHECKING:
    import numpy as np

    from voxloom.cloud import PointCloud
    from voxloom.registration import Registration

Method = Annotated[
    str, typer.Option("--method", metavar="NAME", help="gicp, point_to_plane, point_to_point, symmetric or colored.")
]
Search = Annotated[
    bool | None,
    typer.Option(
        "--search/--no-search", help="Look for the pose from any start, or only refine. By default, as needed."
    ),
]
VoxelSize = Annotated[
    str,
    typer.Option(
        "--voxel-size", metavar="SIZES", help="One per level, coarsest first, as in 1,0.25; none keeps every point."
    ),
]
MaxDistance = Annotated[
    str, typer.Option("--max-distance", metavar="LENGTHS", help="The longest match, or one per level.")
]
MaxPoints = Annotated[
    int,
    typer.Option("--max-points", min=1, metavar="N", help="Align by a sample of so many points. All are written."),
]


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
    method: Method = "gicp",
    init: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The pose to start from: 4 x 4 in text or .npy, or --json output."),
    ] = None,
    search: Search = None,
    voxel_size: VoxelSize = "auto",
    max_distance: MaxDistance = "auto",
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
    max_points: MaxPoints = 2_000_000,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find the rigid motion that lays SOURCE onto TARGET, from any start.

    Prints the shift, the turn, the overlap and the distance between the surfaces. Lengths are in the
    files' own unit. If no pose can be trusted, it says why, writes nothing and fails.

    \b
    Examples:
      voxloom register today.ply yesterday.ply
      voxloom register station2.laz station1.laz -o aligned.laz --lock roll,pitch
    """
    from dataclasses import asdict, replace

    import numpy as np

    from voxloom.io.poses import read_poses
    from voxloom.processing.scans import Frame, describe_motion, on_device, sample_scan
    from voxloom.processing.streams import save, stream
    from voxloom.registration import register

    check_output(output, [source, target, init], overwrite)
    check_picture(plot, [source, target, init], overwrite)
    device, starts = options.choose_device(device), None if init is None else read_poses(init)
    if starts is not None and len(starts) != 1:
        raise ValueError(f"{init}: this is not a pose, but {len(starts)} of them. Give the one to start from.")
    reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    with progress(f"Registering {source.name}") as bar, writing([output, plot], overwrite):
        scans = []
        for path in (source, target):
            scans.append(sample_scan(str(path), stream(path, reading, bar.report, f"reading {path.name}"), max_points))
            if not len(scans[-1].sample):
                raise ValueError(f"{path}: all of its points are withheld, which means deleted. Clear those flags.")
        frame = Frame(scans)
        moving, fixed = map(frame.measurable, scans)
        bar.report("preparing", 0, None)
        result = register(
            on_device(moving, device),
            on_device(fixed, device),
            init=None if starts is None else frame.from_files(starts[0]),
            max_iterations=max_iterations,
            robust=_values(robust),
            tolerance=_values(tolerance),
            callback=lambda step: bar.report(f"level {step.level + 1}, fit {step.fitness:.0%}", 0, None),
            **settings(method, search, voxel_size, max_distance, lock),
        )
        pose, trusted = result.T_target_source, result.status not in ("no_overlap", "unreliable")
        if trusted and output is not None:
            frame.check_crs(scans, [pose, np.eye(4)])
            chunks = stream(source, reading, bar.report, "moving")
            save(output, (frame.moved(chunk, pose) for chunk in chunks), bar.report)
        if trusted and plot is not None:
            _draw(plot, moving, fixed, pose)

    motion = describe_motion(pose, moving.points)
    if as_json:
        print_json(asdict(replace(result, T_target_source=frame.to_files(pose))) | motion | {"unit": frame.unit})
    if not trusted:
        problem = "do not overlap" if result.status == "no_overlap" else "give an unreliable pose"
        raise ValueError(
            f"{source} and {target} {problem}, so nothing was moved. {result.reason} Check that they show one place "
            f"in one unit; then {'pass a rough pose with --init' if init is None else 'mend --init, or add --search'}."
        )
    if not as_json:
        _print_report(result, frame.to_files(pose), motion, frame.unit or "units")
    _warn_of_doubts(result)


def settings(method: str, search: bool | None, voxel_size: str, max_distance: str, lock: str) -> dict[str, Any]:
    """The options that `merge` has too, as the library takes them."""
    return {
        "method": method.replace("-", "_"),
        "search": "auto" if search is None else search,
        "voxel_size": _values(voxel_size),
        "max_distance": _values(max_distance),
        "lock": lock.lower().replace(",", " ").split(),
    }


def decimals(precision: float) -> int:
    """How many decimals show lengths to two figures of this one."""
    return min(max(1 - math.floor(math.log10(precision)), 3), 6) if 0 < precision < math.inf else 6


def _values(text: str) -> Any:
    """Read comma-separated numbers and words, for `register` to judge."""

    def value(word: str) -> Any:
        try:
            return float(word)
        except ValueError:
            return None if word == "none" else word.replace("-", "_")

    values = tuple(value(word.strip()) for word in text.lower().split(","))
    return values[0] if len(values) == 1 else values


def _draw(path: Path, moving: "PointCloud", fixed: "PointCloud", pose: "np.ndarray") -> None:
    import numpy as np

    from voxloom.cli.pictures import Panel, save_picture
    from voxloom.processing.scans import glimpse

    views = {"Before": glimpse(moving, np.eye(4)), "After": glimpse(moving, pose)}
    panels = [Panel(name, {"target": glimpse(fixed, np.eye(4)), "source": view}) for name, view in views.items()]
    save_picture(path, panels, colors={"target": "tab:blue", "source": "tab:orange"})


def _print_report(result: "Registration", matrix: "np.ndarray", motion: dict[str, Any], unit: str) -> None:
    from voxloom.registration.rigid import to_euler

    roll, pitch, yaw = (fixed(math.degrees(angle), 4) for angle in to_euler(result.T_target_source))
    lengths = math.hypot(*motion["shift"]), *motion["shift"], result.normal_distance
    shift, x, y, z, distance = (fixed(length, decimals(result.normal_distance)) for length in lengths)
    # Twelve decimals keep the rotation good to 0.01 mm at map coordinates.
    cells = [[fixed(value, 12) for value in row] for row in matrix.tolist()]
    widths = [max(map(len, column)) for column in zip(*cells)]
    print_fields(
        {
            "Status": f"{result.status} after {result.iterations} iterations",
            "Shift": f"{shift} {unit} at the source's centroid: x {x}, y {y}, z {z}",
            "Rotation": f"{motion['angle_degrees']:.4f} degrees: roll {roll}, pitch {pitch}, yaw {yaw}",
            "Overlap": f"{result.overlap:.0%} of the smaller cloud's surface",
            "Distance": f"{distance} {unit} between the surfaces there (the median along their normals)",
            "T_target_source": [" ".join(map(str.rjust, row, widths)) for row in cells],
        }
    )


def _warn_of_doubts(result: "Registration") -> None:
    if result.status == "degenerate":
        motions = []
        for direction in result.weak_directions:
            verb, axis = ("turn about", direction[:3]) if direction[:3].any() else ("slide along", direction[3:])
            motions.append(f"{verb} ({', '.join(fixed(part, 2) for part in axis / math.hypot(*axis))})")
        warnings.warn(
            f"The scene is degenerate: the source is free to {', and to '.join(motions)}. The pose keeps its starting "
            "value there. Include more of the surroundings, or if the surface has a pattern, use --method colored.",
            stacklevel=1,
        )
    if result.status == "max_iterations":
        warnings.warn("The pose was still moving at the last step. Raise --max-iterations.", stacklevel=1)
