"""PointNet++ on batches of equal items. mmcv's operators descend from these, and differ only in their arguments."""

from torch import Tensor

from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.extensions import mmcv
from voxloom.compat.extensions.openpcdet import after_sizes

__getattr__ = others_unsupported("pointnet2_batch_cuda")

farthest_point_sampling_wrapper = after_sizes(3, mmcv.furthest_point_sampling_forward)
furthest_point_sampling_wrapper = farthest_point_sampling_wrapper  # as forks of older releases spell it
gather_points_wrapper = after_sizes(4, mmcv.gather_points_forward)
gather_points_grad_wrapper = after_sizes(4, mmcv.gather_points_backward)
group_points_wrapper = after_sizes(5, mmcv.group_points_forward)
group_points_grad_wrapper = after_sizes(5, mmcv.group_points_backward)
three_nn_wrapper = after_sizes(3, mmcv.three_nn_forward)
three_interpolate_wrapper = after_sizes(4, mmcv.three_interpolate_forward)
three_interpolate_grad_wrapper = after_sizes(4, mmcv.three_interpolate_backward)


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, nsample: int, new_xyz: Tensor, xyz: Tensor, idx: Tensor
) -> None:
    mmcv.ball_query_forward(new_xyz, xyz, idx, min_radius=0, max_radius=radius)
