"""Checks correspondences that come from outside."""

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.registration import costs
from voxloom.registration.inputs import check_one_device, finite_rows, to_host
from voxloom.registration.surface import Surface
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer


def as_matches(caller: str, correspondences: Array, target: Surface) -> Buffer:
    """Return correspondences as kernels take them, with -1 for those of a target point that is not finite."""
    framework = common_framework(caller, correspondences=correspondences)
    check_array(caller, "correspondences", framework, correspondences, ("N",), INTEGER_TYPES)
    rows = framework.to_buffer(correspondences)
    check_one_device(caller, target=target.points, correspondences=rows)
    glue = framework_of(rows)
    rows = glue.astype(rows, "int64")
    wrong = (rows < -1) | (rows >= len(target))
    if wrong.any():
        first = int(to_host(wrong).argmax())
        raise ValueError(
            f"{caller}: correspondences[{first}] is {int(rows[first])}, but the target has {len(target)} rows. "
            "Pass a row, or -1 for no match."
        )
    return glue.astype(glue.where(finite_rows(target.points)[rows], rows, -1) if len(target) else rows, "int32")


def finite_pairs(method: int, source: Surface, target: Surface, matches: Buffer) -> Buffer:
    """Unmatch the pairs of which the method would read a value that is not finite."""
    if not len(target) or not len(source):
        return matches
    usable = finite_rows(source.points)
    if method != costs.POINT_TO_POINT:
        usable &= finite_rows(target.normals)[matches]
    if method in (costs.SYMMETRIC, costs.GICP):
        usable &= finite_rows(source.normals)
    if method == costs.COLORED:
        finite = namespace(matches).isfinite
        usable &= finite(source.intensities) & finite(target.shading).all(1)[matches]
    return framework_of(matches).where(usable, matches, -1)
