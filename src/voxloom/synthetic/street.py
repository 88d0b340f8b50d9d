"""Generates a street along the x axis, and labelled LiDAR sweeps of it. Lengths are metres."""

from collections.abc import Iterator, Sequence

import numpy as np

from voxloom.synthetic.raycast import Solid, cast

ROAD, SIDEWALK, GRASS, BUILDING, CAR, FOLIAGE, TRUNK, POLE = range(1, 9)
NAMES = dict(enumerate(("road", "sidewalk", "grass", "building", "car", "foliage", "trunk", "pole"), 1))

_END = 100.0  # the street runs from -_END to _END
_KERB = 0.14
_SENSOR_HEIGHT, _RANGE, _NOISE = 1.8, 80.0, 0.012


def make_street(seed: int) -> list[Solid]:
    """Lay out a road with sidewalks, parked cars, lamps, trees, gardens and houses."""
    random = np.random.default_rng(seed)
    solids = [Solid(ROAD, (-_END, -8, -1), (_END, 8, 0))]
    for side in (1, -1):
        kerb = random.uniform(4.6, 5.2)
        garden = kerb + random.uniform(2.2, 2.8)
        parts = [
            Solid(SIDEWALK, (-_END, kerb, -1), (_END, garden, _KERB)),
            Solid(GRASS, (-_END, garden, -1), (_END, _END, _KERB + 0.1), depth=0.15),
            *_cars(random, kerb),
            *_lamps(random, kerb),
            *_plants(random, garden),
            *_houses(random, garden),
        ]
        for part in parts:
            corners = np.multiply([part.low, part.high], (side, side, 1))
            solids.append(Solid(part.label, corners.min(0).tolist(), corners.max(0).tolist(), part.shape, part.depth))
    return solids


def _along(random: np.random.Generator, least: float, most: float) -> Iterator[float]:
    """Places along the street, at random gaps."""
    x = -_END
    while (x := x + random.uniform(least, most)) < _END:
        yield x


def _upright(label: int, x: float, y: float, radius: float, top: float) -> Solid:
    return Solid(label, (x - radius, y - radius, 0), (x + radius, y + radius, top), "cylinder")


def _leaves(x: float, y: float, z: float, radius: float, height: float, depth: float) -> Solid:
    return Solid(FOLIAGE, (x - radius, y - radius, z), (x + radius, y + radius, z + height), "ellipsoid", depth)


def _cars(random: np.random.Generator, kerb: float) -> Iterator[Solid]:
    for x in _along(random, 6, 17):
        length, waist, y = random.uniform(3.8, 4.8), random.uniform(0.85, 1.05), kerb - random.uniform(1.9, 2.1)
        yield Solid(CAR, (x, y, 0.28), (x + length, y + 1.75, waist))
        yield Solid(CAR, (x + 0.22 * length, y + 0.12, waist), (x + 0.78 * length, y + 1.63, waist + 0.55))
        for axle in (x + 0.45, x + length - 1.1):
            for wheel in (y - 0.1, y + 1.5):
                yield Solid(CAR, (axle, wheel, 0), (axle + 0.65, wheel + 0.35, 0.65), "ellipsoid")


def _lamps(random: np.random.Generator, kerb: float) -> Iterator[Solid]:
    for x in _along(random, 12, 20):
        top = random.uniform(4.5, 6)
        yield _upright(POLE, x, kerb + 0.4, 0.08, top)
        yield Solid(POLE, (x - 0.1, kerb - 1, top - 0.15), (x + 0.1, kerb + 0.4, top))


def _plants(random: np.random.Generator, garden: float) -> Iterator[Solid]:
    for x in _along(random, 8, 16):
        y, fork, radius = garden + random.uniform(0.8, 2), random.uniform(2, 2.8), random.uniform(1.4, 2.3)
        yield _upright(TRUNK, x, y, random.uniform(0.15, 0.26), fork + 1)
        yield _leaves(x, y, fork, radius, 2 * radius, 0.7)
        for dx, dy, dz in random.uniform(-0.6, 0.6, (3, 3)) * radius:
            yield _leaves(x + dx, y + dy, fork + dz / 2 + radius / 2, 0.6 * radius, 1.2 * radius, 0.5)
    for x in _along(random, 3, 12):
        radius = random.uniform(0.6, 1.1)
        yield _leaves(x, garden + random.uniform(1.2, 4), -0.2, radius, 1.7 * radius, 0.2)


def _houses(random: np.random.Generator, garden: float) -> Iterator[Solid]:
    x = -_END
    while x < _END:
        bays, storeys, y = random.integers(3, 6), random.integers(2, 4), garden + random.uniform(4.5, 7.5)
        width, top = 2.8 * bays + 1.4, 2.9 * storeys + 1
        # Piers and bands stand proud of the wall, which leaves the windows set back.
        yield Solid(BUILDING, (x, y + 0.3, 0), (x + width, y + 10, top))
        for pier in x + 2.8 * np.arange(bays + 1):
            yield Solid(BUILDING, (pier, y, 0), (pier + 1.4, y + 0.3, top))
        for band in 2.9 * np.arange(storeys + 1):
            yield Solid(BUILDING, (x, y, band - 0.3), (x + width, y + 0.3, band + 1))
        x += width + random.uniform(2, 7)


def drive(count: int, spacing: float) -> np.ndarray:
    """Return the sensor's (count, 4, 4) poses in the street's frame, as it weaves and rocks along the road."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    for pose, x in zip(poses, spacing * (np.arange(count) - (count - 1) / 2)):
        angles = (0.01 * np.sin(x), 0.008 * np.sin(0.7 * x), 0.1 * np.cos(x / 8))
        for (a, b), angle in zip(((1, 2), (2, 0), (0, 1)), angles):
            turn = np.eye(4)
            turn[[a, a, b, b], [a, b, a, b]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
            pose[:] = turn @ pose
        pose[:3, 3] = x, 0.8 * np.sin(x / 8), _SENSOR_HEIGHT
    return poses


def sweep(
    street: Sequence[Solid],
    pose: np.ndarray,
    *,
    seed: int = 0,
    beams: int = 64,
    columns: int = 1024,
    elevations: tuple[float, float] = (-24, 20),
) -> tuple[np.ndarray, np.ndarray]:
    """Return one turn of a spinning LiDAR, beam by beam: (N, 3) float32 points in its own frame, and their labels.

    `elevations` are those of the lowest and highest beam, in degrees.
    """
    random = np.random.default_rng(seed)
    up = np.radians(np.linspace(*elevations[::-1], beams))[:, None]
    around = (np.arange(columns) + random.random((beams, 1))) * 2 * np.pi / columns
    parts = np.broadcast_arrays(np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up))
    rays = np.stack(parts, -1).reshape(-1, 3)
    distances, labels = cast(street, pose[:3, 3], rays @ pose[:3, :3].T, random)
    seen = distances < _RANGE
    measured = distances[seen] + random.normal(0, _NOISE, seen.sum())
    return (rays[seen] * measured[:, None]).astype(np.float32), labels[seen]
