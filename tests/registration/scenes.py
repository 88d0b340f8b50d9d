"""Pairs of clouds with known poses: generated ones, and those cut from the real scans."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import voxloom as vl

UTM = np.array([5e5, 4e6, 100.0])


class Pair(NamedTuple):
    source: vl.PointCloud
    target: vl.PointCloud
    truth: np.ndarray
    init: np.ndarray = np.eye(4)

    def error(self, found):
        """The translation and the rotation in degrees that are left, as seen from the source's origin."""
        left = np.linalg.inv(self.truth) @ found
        return np.linalg.norm(left[:3, 3]), np.degrees(Rotation.from_matrix(left[:3, :3]).magnitude())

    def gap(self, found):
        """The root mean square distance between where a pose and the truth put the source."""
        points = self.source.points.astype(float)
        return np.sqrt(np.square(moved(found, points) - moved(self.truth, points)).sum(1).mean())

    @property
    def extent(self):
        return np.linalg.norm(np.subtract(*np.percentile(self.target.points, [99, 1], axis=0)))

    def is_found(self, found):
        """Within 4°, and 2.5% of the extent at the source's centre: some reference poses are 2° off themselves."""
        center = self.source.points.mean(0, dtype=float)
        shift = np.linalg.norm(moved(found, center) - moved(self.truth, center))
        return self.error(found)[1] < 4 and shift < 0.025 * self.extent

    def scrambled(self, seed):
        """The same pair, with the source turned any way from its true place and shifted by up to the extent."""
        random, points = np.random.default_rng(seed), moved(self.truth, self.source.points.astype(float))
        way, motion = random.normal(size=3), np.eye(4)
        motion[:3, :3] = Rotation.from_quat(random.normal(size=4)).as_matrix()
        motion[:3, 3] = points.mean(0) - moved(motion, points.mean(0))
        motion[:3, 3] += way / np.linalg.norm(way) * random.uniform(0, self.extent)
        source = vl.PointCloud(moved(motion, points).astype(self.source.points.dtype), colors=self.source.colors)
        return Pair(source, self.target, np.linalg.inv(motion))

    def shifted(self, offset):
        """The same pair in float64, with both frames' origins moved."""
        there = pose(shift=offset)
        clouds = (vl.PointCloud(c.points.astype(float) + offset, colors=c.colors) for c in self[:2])
        return Pair(*clouds, *(there @ matrix @ np.linalg.inv(there) for matrix in self[2:]))


def pose(degrees=(0, 0, 0), shift=(0, 0, 0)):
    """A rigid matrix from roll, pitch and yaw, and a translation."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), shift
    return matrix


def moved(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def paired(source, target, truth, colors=(None, None)):
    """A pair from two samplings of one scene in the target's frame."""
    source = moved(np.linalg.inv(truth), source).astype(source.dtype)
    return Pair(vl.PointCloud(source, colors=colors[0]), vl.PointCloud(target, colors=colors[1]), truth)


def _faces(random, count, size, axes=(0, 1, 2)):
    """Points spread evenly over those faces of a centred box that lie across the given axes."""
    size = np.asarray(size, float)
    areas = size.prod() / size[list(axes)]
    points, across = random.uniform(-0.5, 0.5, (count, 3)), random.choice(axes, count, p=areas / areas.sum())
    points[np.arange(count), across] = random.choice([-0.5, 0.5], count)
    return points * size


def _texture(points):
    grey = 0.5 + 0.2 * np.sin(8 * points[:, 0]) + 0.2 * np.cos(6 * points[:, 1])
    return np.repeat(grey[:, None], 3, 1)


def room(count=6000, noise=0.002, truth=None, seed=0):
    """A painted room of 4 x 3 x 2.5 m with a cupboard, sampled twice."""
    random = np.random.default_rng(seed)
    clouds = []
    for _ in range(2):
        cupboard = _faces(random, count // 8, (1, 0.6, 1.2)) + np.array([1, 0.7, -0.65])
        clouds.append(np.concatenate([_faces(random, count - len(cupboard), (4, 3, 2.5)), cupboard]))
    noisy = [points + random.normal(0, noise, points.shape) for points in clouds]
    truth = pose((1, -2, 4), (0.1, -0.06, 0.04)) if truth is None else truth
    return paired(*noisy, truth, [_texture(points / 3) for points in clouds])


def box(count=6000, noise=0.002, seed=0):
    """Two samplings of an empty room of 4 x 3 x 2 m, which fits itself in four ways."""
    random = np.random.default_rng(seed)
    return [_faces(random, count, (4, 3, 2)) + random.normal(0, noise, (count, 3)) for _ in range(2)]


TILT = pose((25, -15, 10), (0.3, -0.2, 1.5))


def wall(count=10000, noise=0.001, seed=0):
    """A textured wall of 2 x 2 m, in the x-y plane of `TILT`."""
    random = np.random.default_rng(seed)
    flat = random.uniform(-1, 1, (2, count, 3)) * (1, 1, 0)
    clouds = [moved(TILT, points) + random.normal(0, noise, points.shape) for points in flat]
    return paired(*clouds, pose(shift=(0.04, 0.03, 0.01)), [_texture(points) for points in flat])


def corridor(count=8000, noise=0.005, seed=0):
    """An open-ended corridor of 20 x 2 x 2 m along x."""
    random = np.random.default_rng(seed)
    clouds = [_faces(random, count, (20, 2, 2), (1, 2)) + random.normal(0, noise, (count, 3)) for _ in range(2)]
    return paired(*clouds, pose(shift=(0.3, 0.02, -0.01)))


def figurine(count=30000, noise=1e-4, seed=0):
    """Two views, 30° apart, of a lumpy object 15 cm across."""
    random = np.random.default_rng(seed)
    waves, phases = random.normal(0, 2.5, (8, 3)), random.uniform(0, 6, 8)
    clouds = []
    for view in ((1, 0, 0), (0.866, 0.5, 0)):
        rays = random.normal(size=(2 * count, 3))
        rays = rays[rays @ view > 0] / np.linalg.norm(rays[rays @ view > 0], axis=1, keepdims=True)
        radii = 0.06 * (1 + 0.06 * np.sin(rays @ waves.T + phases).sum(1))
        clouds.append(rays * radii[:, None] * (0.8, 1, 1.25) + random.normal(0, noise, rays.shape))
    return paired(*clouds, pose((6, -8, 12), (0.01, -0.012, 0.006)))


def _sweep(random, boxes, sensor, beams, columns, noise):
    """What a spinning LiDAR sees of axis-aligned boxes (n, 2, 3) within 50 m, in its own frame."""
    turn, rise = np.meshgrid(np.linspace(0, 2 * np.pi, columns, endpoint=False), np.radians(beams), indexing="ij")
    rays = np.stack([np.cos(turn) * np.cos(rise), np.sin(turn) * np.cos(rise), np.sin(rise)], -1).reshape(-1, 3)
    reach, slowness = np.full(len(rays), np.inf), 1 / (sensor[:3, :3] @ rays.T + 1e-12)
    for box in boxes:
        ends = (box - sensor[:3, 3])[:, :, None] * slowness
        near, far = ends.min(0).max(0), ends.max(0).min(0)
        reach = np.where((near > 0) & (near < far), np.minimum(reach, near), reach)
    seen = reach < 50
    return (rays[seen] * (reach[seen] + random.normal(0, noise, seen.sum()))[:, None]).astype(np.float32)


def _sweeps(random, boxes, truth, beams, columns, noise):
    clouds = (_sweep(random, np.array(boxes), sensor, beams, columns, noise) for sensor in (truth, np.eye(4)))
    return Pair(*map(vl.PointCloud, clouds), truth)


def street(columns=1800, noise=0.02, truth=None, seed=0):
    """Two 64-beam sweeps of 100 m of a street with houses, parked cars and poles."""
    random = np.random.default_rng(seed)
    boxes = [[(-99, -99, -3), (99, 99, -1.7)]]
    for side in (-1, 1):
        for x in np.arange(-50, 50, 12.5) + random.uniform(0, 3, 8):
            front, kerb, along = random.uniform(8, 11), random.uniform(3, 4), x + random.uniform(0, 8)
            boxes.append([(x, side * front, -2), (x + random.uniform(7, 10), side * 20, random.uniform(4, 12))])
            boxes.append([(along, side * kerb, -1.5), (along + 4.2, side * (kerb + 1.8), -0.2)])
            boxes.append([(x, side * 6.5, -2), (x + 0.2, side * 6.7, 4)])
    truth = pose((0.3, -0.4, 4), (1.5, 0.2, 0.03)) if truth is None else truth
    return _sweeps(random, boxes, truth, np.linspace(-24, 2, 64), columns, noise)


def scanned_corridor(beams=32, columns=1024, noise=0.01, truth=None, pillars=0.0, seed=0):
    """Two sweeps inside an endless corridor along x. Their rings look alike wherever the sensor stands.

    `pillars` is how far those stand out from the walls.
    """
    slabs = [((-9, -1.5), (-9, 9)), ((1.2, 9), (-9, 9)), ((-9, 9), (-9, -1)), ((-9, 9), (1.6, 9))]
    boxes = [[(-99, y[0], z[0]), (99, y[1], z[1])] for y, z in slabs]
    if pillars:
        places = [(x, y) for x in np.arange(-22, 22, 4.5) for y in (-1.5, 1.2 - pillars)]
        boxes += [[(x, y, -1), (x + 0.4, y + pillars, 2)] for x, y in places]
    truth = pose((0, 0, 2), (0.3, 0.05, 0)) if truth is None else truth
    return _sweeps(np.random.default_rng(seed), boxes, truth, np.linspace(-22, 22, beams), columns, noise)


_OFFICE = np.array(
    [
        *([(x, -9, -9), (x + 1, 9, 9)] for x in (-5, 3.5)),
        *([(-9, y, -9), (9, y + 1, 9)] for y in (-3.5, 2)),
        [(-9, -9, -2), (9, 9, -1)],
        [(1.5, 0.6, -1), (2.4, 1.3, 0.3)],
        [(1.8, -1.5, -1), (3.5, -0.5, 0.1)],
        [(-3, -2, -1), (-2, -1.4, 1)],
    ]
)


def scanned_box():
    """Two stations in an empty room, opposite each other. Half a turn of the room makes their scans alike."""
    walls = np.array([[(x, -9, -9), (x + 1, 9, 9)] for x in (-6, 5)])
    boxes = np.r_[walls, walls[..., (1, 0, 2)] * (1, 0.6, 1), walls[..., (2, 1, 0)] * (1, 1, 0.3)]
    sensors, random = (pose(shift=(2, 0.8, 0)), pose(shift=(-2, -0.8, 0))), np.random.default_rng(0)
    clouds = (vl.PointCloud(_sweep(random, boxes, at, np.linspace(-30, 30, 48), 400, 0.005)) for at in sensors)
    return Pair(*clouds, pose(shift=(4, 1.6, 0)))


def flat_scans(truth):
    """Two sweeps of a 2-D scanner in an office."""
    return _sweeps(np.random.default_rng(0), _OFFICE, truth, [0.0], 720, 0.005)


def depth_frames():
    """Two views of a corner of the office, 2 cm apart, whose depths are rounded to 8 cm."""
    sensors = pose((0, 20, 25), (0.015, 0.01, 0.008)), pose((0, 20, 25))
    views = [_sweep(np.random.default_rng(0), _OFFICE, at, np.linspace(-25, 25, 200), 1440, 0.002) for at in sensors]
    views = [view[view[:, 0] > 1.2 * abs(view[:, 1])] for view in views]
    clouds = (vl.PointCloud(view * (np.round(view[:, :1] / 0.08) * 0.08 / view[:, :1])) for view in views)
    return Pair(*clouds, np.linalg.inv(sensors[1]) @ sensors[0])


def lidar(data):
    """The two 32-beam sweeps, with the pose that came with them."""
    folder = data / "lidar/hdl32"
    clouds = (vl.PointCloud(vl.read(folder / f"{name}.ply").points) for name in ("source", "target"))
    return Pair(*clouds, np.loadtxt(folder / "T_target_source.txt"))


def split(data):
    """Alternate firings of one sweep, so that the pose is exact."""
    points = lidar(data).target.points
    points = points[points.any(1)]
    odd = np.arange(len(points)) // 32 % 2 == 1
    return paired(points[odd], points[~odd], pose((0, 0, 2), (0.5, 0.1, 0)))


def ghost(data):
    """Half of the source stands twice, 0.57 m apart."""
    pair = lidar(data)
    points = pair.source.points
    return pair._replace(source=vl.PointCloud(np.r_[points, points[points[:, 1] > 0] + np.float32([0.4, 0.4, 0])]))


def partial(data):
    """The sweeps share only a strip 4 m wide."""
    source, target, truth, _ = lidar(data)
    return Pair(source.select(source.points[:, 0] > -2), target.select(target.points[:, 0] < 2), truth)


def bad_starts(pair, degrees, distance):
    """Eight starts that are off by a yaw of alternating sign and a shift towards each point of the compass."""
    shifts = [(distance * np.cos(k * np.pi / 4), distance * np.sin(k * np.pi / 4), 0) for k in range(8)]
    return [pair._replace(init=pose((0, 0, degrees * (-1) ** k), shifts[k]) @ pair.truth) for k in range(8)]


def from_set(data, name, source, targets):
    """One scan of a set with known poses, against one or several others in the set's frame."""
    scans = [np.load(path)[:, :3].astype(float) for path in sorted((data / "pairs" / name).glob("*.npy"))]
    poses = np.loadtxt(data / "pairs" / name / "poses.txt").reshape(-1, 4, 4)
    target = np.concatenate([moved(poses[number], scans[number]) for number in targets])
    return Pair(vl.PointCloud(scans[source]), vl.PointCloud(target), poses[source])


def stations(data):
    """A room from two stations of a laser scanner."""
    folder = data / "pairs/room"
    clouds = (vl.PointCloud(vl.read(folder / f"{name}.pcd").points) for name in ("source", "target"))
    return Pair(*clouds, np.loadtxt(folder / "T_target_source.txt"))


def tiles(data):
    """Six adjoining tiles of an aerial survey, in two rows."""
    return [vl.read(path) for path in sorted(data.glob("aerial/770*.laz"))]


def strips(data):
    """Two flight lines over those tiles, each cut short by a third at a different end."""
    survey = vl.PointCloud.concatenate(tiles(data))
    points, line = survey.points - (770575, 6277550, 0), survey.attributes["point_source_id"]
    return paired(points[(line == 707) & (points[:, 0] > -25)], points[(line == 706) & (points[:, 0] < 25)], np.eye(4))


def _frames(depths, colors, intrinsics, poses):
    from PIL import Image

    clouds = [
        vl.registration.cloud_from_depth(
            np.array(Image.open(depth)), intrinsics, colors=np.array(Image.open(color)), max_depth=2.9995
        )
        for depth, color in zip(sorted(depths), sorted(colors))
    ]
    return [Pair(clouds[i + 1], clouds[i], np.linalg.inv(poses[i]) @ poses[i + 1]) for i in range(len(clouds) - 1)]


def kitchen(data):
    """Each Kinect frame of 7-Scenes onto the one before."""
    folder = data / "rgbd/7scenes"
    poses = [np.loadtxt(path) for path in sorted(folder.glob("*.pose.txt"))]
    return _frames(folder.glob("*.png"), folder.glob("*.jpg"), np.loadtxt(folder / "camera-intrinsics.txt"), poses)


def living_room(data):
    """Each synthetic frame of the Redwood living room onto the one before."""
    folder = data / "rgbd/livingroom"
    poses = np.array((folder / "trajectory.log").read_text().split(), float).reshape(-1, 19)[:, 3:].reshape(-1, 4, 4)
    return _frames(folder.glob("depth/*.png"), folder.glob("color/*.jpg"), (525, 525, 319.5, 239.5), poses)
