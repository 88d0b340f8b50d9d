"""Whether distances in a cloud make sense, and how to get one unit on all three axes."""

from collections.abc import Mapping

import numpy as np

from voxloom.cloud import crs
from voxloom.cloud.core import PointCloud, on_host


def in_degrees(cloud: PointCloud) -> bool:
    """Whether x and y are longitude and latitude.

    If neither a coordinate system nor the columns' names say, they are taken to be if they lie in range and
    away from zero, and span less than a hundredth of what z spans: no scan has that shape in one unit.
    """
    if (system := crs.parse(cloud.crs)) is not None:
        return bool(system.is_geographic)
    axes = np.ascontiguousarray(on_host(cloud.points[:: len(cloud) // 4096 + 1]).T, np.float64)
    if not np.isfinite(axes).all():
        axes = axes[:, np.isfinite(axes).all(0)]
    if cloud.metadata.get("degrees"):  # unless the points have been projected since
        return bool((abs(axes[:2]) <= 360).all())
    if axes.shape[1] < 10:
        return False
    low, high = axes.min(1), axes.max(1)
    reach, span = np.maximum(-low, high)[:2], high - low
    in_range = reach.max() <= 180 and reach.min() <= 90 and reach.max() > 10 * span[:2].max()
    return bool(in_range and span[:2].min() > 0 and span[:2].max() < min(span[2] / 100, 1))


def metres_per_unit(cloud: PointCloud) -> float | None:
    """Return the length of the unit of x and y, if the coordinate system states one."""
    return crs.unit_lengths(cloud.crs)[0]


def axis_scale(cloud: PointCloud, name: object = "the cloud") -> np.ndarray:
    """Return (3,) factors that give all three axes the unit of x and y. Dividing by them goes back.

    Raises:
        ValueError: If x and y are degrees. The message begins with `name`.

    >>> in_feet = PointCloud(np.zeros((1, 3)), crs="EPSG:26910+8228")
    >>> axis_scale(in_feet).tolist()
    [1.0, 1.0, 0.3048]
    """
    if in_degrees(cloud):
        stated = crs.parse(cloud.crs) is not None
        evidence = f"are in {crs.describe(cloud.crs or '')}" if stated else "look like longitude and latitude"
        raise ValueError(
            f"{name}: its coordinates {evidence}. Degrees are not lengths, so distances would be wrong. "
            "Reproject it to a projected system such as UTM first, with PDAL or QGIS for example."
            + ("" if stated else " If they are lengths, set `crs`, as `voxloom convert IN OUT.las --crs CODE` does.")
        )
    plane, height = crs.unit_lengths(cloud.crs)
    ratio = height / plane if plane and height else 1.0
    return np.array([1.0, 1.0, ratio if abs(ratio - 1) > 1e-9 else 1.0])


def common_scale(clouds: Mapping[object, PointCloud]) -> np.ndarray:
    """Return the `axis_scale` of named clouds that are to be compared. One that states no units has the others'.

    Raises:
        ValueError: If any is in degrees, or their coordinate systems differ.
    """
    scales = [axis_scale(cloud, name) for name, cloud in clouds.items()]
    crs.common({name: cloud.crs for name, cloud in clouds.items()})
    return next((scale for scale in scales if scale[2] != 1), np.ones(3))
