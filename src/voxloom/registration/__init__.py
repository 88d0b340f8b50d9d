"""Rigid registration of point clouds: a search from any start, ICP, and a verdict."""

from voxloom.registration.depth import cloud_from_depth
from voxloom.registration.features import fpfh
from voxloom.registration.many import Edge, MultiwayRegistration, register_many
from voxloom.registration.pairwise import register
from voxloom.registration.prepared import PreparedCloud
from voxloom.registration.results import Evaluation, Progress, Registration, Status, Step
from voxloom.registration.steps import evaluate, information_matrix, step

__all__ = [
    "Edge",
    "Evaluation",
    "MultiwayRegistration",
    "PreparedCloud",
    "Progress",
    "Registration",
    "Status",
    "Step",
    "cloud_from_depth",
    "evaluate",
    "fpfh",
    "information_matrix",
    "register",
    "register_many",
    "step",
]
