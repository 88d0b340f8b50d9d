"""Which modules each name of `install` stands for."""

# Packages that are replaced whole, with all their modules, by the package of the same name in `voxloom.compat`.
PACKAGES = {
    "spconv": ("spconv", "cumm"),
    "MinkowskiEngine": ("MinkowskiEngine", "MinkowskiEngineBackend"),
    "torch_scatter": ("torch_scatter",),
    "torch_cluster": ("torch_cluster",),
}

# Compiled modules beneath a project, each with the module of `voxloom.compat` that takes its place. Forks rename their
# top package, so "*." stands for any package, or none.
EXTENSIONS = {
    # It puts its own folder on the path, and programs import these from there.
    "MinkowskiEngine": {
        f"Minkowski{name}": f"MinkowskiEngine.Minkowski{name}"
        for name in ("Common", "Convolution", "Nonlinearity", "Normalization", "Ops", "SparseTensor", "Tensor")
    },
    "mmcv": {
        "mmcv._ext": "extensions.mmcv",
        # These three only wrap operators, and call CUDA whatever the tensors' device.
        "mmcv.ops.furthest_point_sample": "mmcv.ops.points_sampler",
        "mmcv.ops.knn": "extensions.mmcv.knn",
        "mmcv.ops.points_in_boxes": "extensions.mmcv.points_in_boxes",
    },
    "open3d": {
        "open3d.ml": "extensions.open3d.ml",
        "open3d.ml.tf": "extensions.open3d.tf",
        "open3d.ml.tf.ops": "open3d.ml.tf.ops",
        "open3d.ml.tf.python.ops.ops": "open3d.ml.tf.ops",
        "open3d.ml.torch": "extensions.open3d.torch",
        "open3d.ml.torch.classes": "open3d.ml.torch.classes",
        "open3d.ml.torch.ops": "open3d.ml.torch.ops",
        "open3d.ml.torch.python.ops": "open3d.ml.torch.ops",
    },
    "openpcdet": {
        "*.bev_pool_ext": "extensions.openpcdet.bev_pool_ext",
        "*.ingroup_inds_cuda": "extensions.openpcdet.ingroup_inds_cuda",
        "*.iou3d_nms_cuda": "extensions.openpcdet.iou3d_nms_cuda",
        "*.pointnet2_batch_cuda": "extensions.openpcdet.pointnet2_batch_cuda",
        "*.pointnet2_stack_cuda": "extensions.openpcdet.pointnet2_stack_cuda",
        "*.roiaware_pool3d_cuda": "extensions.openpcdet.roiaware_pool3d_cuda",
        "*.roipoint_pool3d_cuda": "extensions.openpcdet.roipoint_pool3d_cuda",
        "pcdet.version": "extensions.openpcdet.version",
    },
    "pointops": {
        "pointops._C": "extensions.pointops",
    },
}

# Python packages that only a project's build would install, each with its folder in the project's checkout.
UNBUILT = {"pointops": {"pointops": "libs/pointops/functions"}}

# Modules that stay themselves, each with the module of ours whose `complete` is called on it once it is loaded.
COMPLETED = {"torch_cluster": {"torch_geometric.typing": "voxloom.compat.extensions.pyg"}}

NAMES = tuple(dict.fromkeys([*PACKAGES, *EXTENSIONS]))


def drop_in_for(module: str, name: str) -> str | None:
    """The module that takes the place of `module` once `name` is installed, if any does."""
    if module.partition(".")[0] in PACKAGES.get(name, ()):
        return f"voxloom.compat.{module}"
    table = EXTENSIONS.get(name, {})
    ours = table.get(module) or table.get(f"*.{module.rpartition('.')[2]}")
    return f"voxloom.compat.{ours}" if ours and not module.startswith("voxloom.") else None
