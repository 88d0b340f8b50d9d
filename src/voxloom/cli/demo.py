"""`voxloom demo`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.output import note, print_json, printable, progress
from voxloom.cli.paths import check_picture

if TYPE_CHECKING:
    import numpy as np

    from voxloom.cloud import PointCloud

_SPACING = 4.0  # metres between sweeps
_MAP_VOXEL, _NETWORK_VOXEL = 0.08, 0.2
_COLORS = {
    "road": "#59606b",
    "sidewalk": "#b49fd6",
    "grass": "#a6cf62",
    "building": "#e3a566",
    "car": "#1f78e0",
    "foliage": "#23803f",
    "trunk": "#70401c",
    "pole": "#e02d3c",
}


def command(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PNG", help="The picture to write.")] = Path(
        "voxloom-demo.png"
    ),
    sweeps: Annotated[int, typer.Option(min=2, max=30, metavar="N", help="How many sweeps go into the map.")] = 10,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Training steps.")] = 300,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Map a generated street from scrambled sweeps, learn its labels, and label another street.

    Each stage prints its time, and its error against the known truth. Nothing is downloaded.

    \b
    Example:
      voxloom demo -o demo.png
    """
    start = time.perf_counter()
    check_picture(output, [], overwrite=True)

    from voxloom.segmentation import evaluate, train

    device = options.choose_device(device)
    note(f"Running on {device}. The first run also compiles the kernels, which counts towards its times.")
    stages: dict[str, dict[str, Any]] = {}

    @contextmanager
    def stage(name: str, total: int, summary: str) -> Iterator[tuple[dict[str, Any], Callable[..., None]]]:
        facts, begun = stages.setdefault(name, {}), time.perf_counter()
        with progress(name.capitalize(), total) as advance:
            yield facts, advance
        facts["seconds"] = time.perf_counter() - begun
        if not as_json:
            print(f"{name.capitalize():<9}{facts['seconds']:6.1f} s  {printable(summary.format(**facts))}", flush=True)

    summary = "{sweeps} labelled LiDAR sweeps of a street, shuffled and turned at random, {points:,} points"
    with stage("generate", 1, summary) as (facts, _):
        clouds, poses = _drive(0, sweeps)
        scrambled, truth, sensors = _scramble(clouds, poses)
        [unseen], _ = _drive(1, 1)
        facts.update(sweeps=sweeps, points=sum(map(len, clouds)))
    summary = (
        "{placed} sweeps placed with no hint; the worst is off by {error_mm:.1f} mm and {error_degrees:.3f} degrees"
    )
    with stage("register", sweeps - 1, summary) as (facts, advance):
        placed, estimates = _register(scrambled, truth, device, advance)
        street_map = _map([scrambled[number].transform(estimates[number]) for number in placed])
        facts.update(placed=len(placed), **_pose_errors((estimates @ sensors)[placed], (truth @ sensors)[placed]))
    with stage("train", steps, "{steps} steps; {accuracy:.1%} of a training sweep's labels right") as (facts, advance):
        model = train(clouds, voxel_size=_NETWORK_VOXEL, steps=steps, device=device, callback=lambda *_: advance())
        seen = evaluate(model.predict(clouds[0], device=device), clouds[0].attributes["label"])
        facts.update(steps=steps, accuracy=seen.accuracy)
    summary = "a sweep of an unseen street: {accuracy:.1%} of its labels right, mean IoU {mean_iou:.1%}"
    with stage("segment", 1, summary) as (facts, _):
        labels = model.predict(unseen.points, device=device)
        score = evaluate(labels, unseen.attributes["label"])
        facts.update(points=len(unseen), accuracy=score.accuracy, mean_iou=score.mean_iou)
    with stage("draw", 1, "{output}") as (facts, _):
        titles = (
            f"{sweeps} generated sweeps with their true labels, each in a random frame",
            f"Registered with no starting poses, to {stages['register']['error_mm']:.1f} mm",
            f"One sweep of another street, labelled by the network: {score.accuracy:.1%} right",
        )
        _draw(output, dict(zip(titles, (_map(scrambled), street_map, unseen.with_attribute("label", labels)))))
        facts.update(output=output)
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"device": device, "output": output, "seconds": seconds, "stages": stages})
    else:
        print(f"{'Total':<9}{seconds:6.1f} s")


def _drive(seed: int, count: int) -> tuple[list["PointCloud"], "np.ndarray"]:
    """Return labelled sweeps of a street, each in the sensor's frame, and the true poses."""
    from voxloom.cloud import PointCloud
    from voxloom.synthetic.street import drive, make_street, sweep

    street, poses = make_street(seed), drive(count, _SPACING)
    sweeps = (sweep(street, pose, seed=number, beams=96) for number, pose in enumerate(poses))
    return [PointCloud(points, attributes={"label": labels}) for points, labels in sweeps], poses


def _scramble(clouds: list["PointCloud"], poses: "np.ndarray") -> tuple[list["PointCloud"], "np.ndarray", "np.ndarray"]:
    """Shuffle the sweeps and move each into a random frame. Returns them, their true poses, and those moves."""
    import numpy as np

    from voxloom.registration import rigid

    random = np.random.default_rng(0)
    order, turns = random.permutation(len(clouds)), random.uniform(-np.pi, np.pi, (len(clouds), 3))
    moves = np.array([rigid.placed(rigid.from_euler(turn), np.zeros(3), random.uniform(-8, 8, 3)) for turn in turns])
    return [clouds[at].transform(move) for at, move in zip(order, moves)], poses[order] @ np.linalg.inv(moves), moves


def _register(
    clouds: list["PointCloud"], truth: "np.ndarray", device: str, advance: Callable[..., None]
) -> tuple[list[int], "np.ndarray"]:
    """Return the sweeps that could be placed, and all poses. The truth only sets the finished map upright."""
    import numpy as np
    import torch

    from voxloom.registration import register_many

    scans = [torch.from_numpy(cloud.points).to(device) for cloud in clouds]
    site = register_many(scans, callback=lambda _, planned: advance(total=planned))
    placed = np.flatnonzero(site.placed).tolist()
    return placed, truth[placed[0]] @ site.poses


def _map(clouds: list["PointCloud"]) -> "PointCloud":
    from voxloom.cloud import PointCloud
    from voxloom.voxel import voxel_pool

    whole = PointCloud.concatenate(clouds)
    voxels = voxel_pool(whole.points, whole.attributes["label"], _MAP_VOXEL, reduce="majority")
    return PointCloud(voxels.points, attributes={"label": voxels.features})


def _pose_errors(estimates: "np.ndarray", truth: "np.ndarray") -> dict[str, float]:
    import numpy as np

    from voxloom.registration import rigid

    return {
        "error_mm": 1000 * np.linalg.norm((estimates - truth)[:, :3, 3], axis=1).max(),
        "error_degrees": np.degrees(max(map(rigid.angle_between, estimates, truth))),
    }


def _draw(path: Path, clouds: dict[str, "PointCloud"]) -> None:
    from voxloom.cli.pictures import Panel, by_label, save_picture
    from voxloom.synthetic.street import NAMES

    panels = []
    for title, cloud in clouds.items():
        near = cloud.select((abs(cloud.points) < (21, 16, 14)).all(1))
        panels.append(Panel(title, by_label(near.points, near.attributes["label"], NAMES)))
    save_picture(path, panels, colors=_COLORS, elevation=38, azimuth=62, dot=1.5)
