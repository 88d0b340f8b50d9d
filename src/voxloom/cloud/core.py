"""A point cloud with everything that travels beside its points."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from voxloom.cloud import joining, motion
from voxloom.cloud.names import meaning
from voxloom.frameworks import array_tree
from voxloom.frameworks.base import FLOAT_TYPES, Array
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.frameworks.lookup import common_framework, find_framework, framework_of

FAR = 2.0**14  # from here on, float32 cannot tell millimetres apart


class _Metadata(dict[str, Any]):
    """Hashable, as JAX and TensorFlow need whatever they trace that is no array to be."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


@array_tree("crs", "metadata")
@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """Points with their normals, colours and attributes, as arrays of one framework on one device.

    Methods return a new cloud and keep whatever they do not change, as does `dataclasses.replace`.

    Attributes:
        points: (N, 3) float.
        normals: (N, 3) float, or None.
        colors: (N, 3) float red, green and blue from 0 to 1, or None.
        attributes: Other values by name, each (N,) or (N, C), of any element type.
        crs: The coordinate system, as WKT or a code such as "EPSG:26910", or None.
        metadata: What `read` found besides, for `write` to restore, such as a LAS file's header
            and records. Pass it on as it is: its keys may change between releases.

    >>> import numpy as np
    >>> import voxloom as vl
    >>> cloud = vl.PointCloud(np.eye(3), attributes={"label": np.array([2, 6, 2])})
    >>> cloud.select(cloud.attributes["label"] == 2)
    PointCloud(2 points, float64, attributes: label)
    """

    points: Array
    _: KW_ONLY
    normals: Array | None = None
    colors: Array | None = None
    attributes: Mapping[str, Array] = field(default_factory=dict)
    crs: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", dict(self.attributes or {}))
        object.__setattr__(self, "metadata", _Metadata(self.metadata or {}))
        vectors = {"points": self.points, "normals": self.normals, "colors": self.colors}
        named = {f"attributes[{name!r}]": values for name, values in self.attributes.items()}
        framework = common_framework("PointCloud", **vectors, **named)
        for name, values in vectors.items():
            if values is not None:
                check_array("PointCloud", name, framework, values, ("N", 3), FLOAT_TYPES)
                check_same_rows("PointCloud", name, values, "points", self.points)
        for key, (name, values) in zip(self.attributes, named.items()):
            if not isinstance(key, str) or values is None:
                raise TypeError(f"PointCloud: {name} is not a named array. Map each name, a string, to an array.")
            if len(values.shape) not in (1, 2):
                raise ValueError(f"PointCloud: {name} has shape {tuple(values.shape)}. Pass shape (N,) or (N, C).")
            check_same_rows("PointCloud", name, values, "points", self.points)
        if not isinstance(self.crs, str | None):
            raise TypeError(f"PointCloud: crs is {self.crs!r}. Pass a string: WKT, or a code such as 'EPSG:26910'.")

    def __len__(self) -> int:
        return self.points.shape[0]

    def __repr__(self) -> str:
        parts = [f"{self.points.shape[0]} points", framework_of(self.points).dtype(self.points)]
        parts += [name for name in ("normals", "colors", "crs") if getattr(self, name) is not None]
        if self.attributes:
            parts.append(f"attributes: {', '.join(self.attributes)}")
        return f"PointCloud({', '.join(parts)})"

    @property
    def no_data(self) -> dict[str, Any]:
        """For each attribute whose file declared one, the value that stands for no measurement."""
        return {name: value for name, value in self.metadata.get("no_data", {}).items() if name in self.attributes}

    def missing(self, name: str) -> np.ndarray:
        """Return where an attribute is NaN or its `no_data` value, as NumPy booleans of the attribute's shape."""
        values = on_host(self.attributes[name])
        gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
        return gaps | (values == self.no_data[name]) if name in self.no_data else gaps

    def withheld(self) -> np.ndarray:
        """Return (N,) NumPy booleans: which points carry the flag `withheld`, by which LAS marks them as deleted."""
        rows = np.zeros(len(self), bool)
        for name, values in self.attributes.items():
            if meaning(name) in ("withheld", "withheldflag") and len(values.shape) == 1:
                rows |= on_host(values) == 1
        return rows

    @staticmethod
    def concatenate(clouds: "Iterable[PointCloud]") -> "PointCloud":
        """Join clouds of one framework and one coordinate system, in order.

        Types widen to hold every cloud's values. What only some clouds have is kept, and named in a warning:
        the others' rows get NaN, or 0 in colours and integers. The first LAS header serves the whole.
        """
        clouds = list(clouds)
        if not clouds or not all(isinstance(cloud, PointCloud) for cloud in clouds):
            raise ValueError("concatenate: clouds is empty, or holds something else. Pass one PointCloud or more.")
        return PointCloud(**joining.joined(clouds))

    def transform(self, T: Any) -> "PointCloud":
        """Move each point p to `T @ (*p, 1)`, with the normals, the viewpoint and the shapes of Gaussian splats.

        The points keep their type, unless T moves them by 16,384 or more along an axis: they then
        become float64, since narrower types would lose millimetres there.

        Args:
            T: An invertible (4, 4) matrix whose last row is 0, 0, 0, 1. It gets no gradient.
        """
        matrix = np.asarray(on_host(T), np.float64)
        if matrix.shape != (4, 4):
            raise ValueError(f"transform: T has shape {matrix.shape}. Pass a matrix of shape (4, 4).")
        linear, shift = matrix[:3, :3], matrix[:3, 3]
        if not (np.isfinite(matrix).all() and np.allclose(matrix[3], (0, 0, 0, 1)) and np.linalg.det(linear)):
            raise ValueError(
                f"transform: T is {matrix.tolist()}. Pass a finite, invertible matrix whose last row is 0, 0, 0, 1."
            )
        framework = framework_of(self.points)
        points = framework.astype(self.points, "float64") if np.abs(shift).max() >= FAR else self.points
        normals = self.normals
        if normals is not None:
            normals = _affine(normals, np.linalg.inv(linear).T, np.zeros(3))
            if not np.allclose(linear.T @ linear, np.eye(3)):
                squares = framework.reshape(framework.sum(normals * normals, 1), (-1, 1))
                normals = normals / framework.where(squares > 0, squares, 1.0) ** 0.5
        attributes = {**self.attributes, **motion.moved_attributes(self.attributes, matrix)}
        metadata = dict(self.metadata)
        if "viewpoint" in metadata:
            metadata["viewpoint"] = motion.moved_viewpoint(metadata["viewpoint"], matrix)
        if "las" in metadata and np.linalg.norm(linear, -2) < 0.9:
            metadata["rescaled"] = True
        if "stations" in metadata:
            metadata["stations"] = motion.moved_stations(metadata["stations"], matrix)
        points = _affine(points, linear, shift)
        return replace(self, points=points, normals=normals, attributes=attributes, metadata=metadata)

    def select(self, rows: Any) -> "PointCloud":
        """Keep some rows, given as indices, a mask of N booleans or a slice."""
        if not isinstance(rows, slice):
            rows = np.asarray(on_host(rows))
            if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
                raise TypeError(f"select: rows is {rows.dtype} of shape {rows.shape}. Pass a list of rows, or a mask.")
        chosen = np.ascontiguousarray(np.arange(len(self))[rows if isinstance(rows, slice) or rows.size else []])
        framework = framework_of(self.points)
        if framework.name == "TensorFlow":  # its tensors take no array as an index
            selected = self._map(lambda array: framework.from_buffer(framework.to_numpy(array)[chosen], array))
        else:
            selected = self._map(lambda array: array[chosen])
        if len(chosen) == len(self) and (chosen[1:] > chosen[:-1]).all():
            return selected
        return replace(selected, metadata=joining.rearranged(self.metadata))

    def with_attribute(self, name: str, values: Array) -> "PointCloud":
        """Add or replace an attribute of shape (N,) or (N, C)."""
        return replace(self, attributes={**self.attributes, name: values})

    def numpy(self) -> "PointCloud":
        """Return the cloud as NumPy arrays, without gradients."""
        return self._map(framework_of(self.points).to_numpy)

    def _map(self, function: Callable[[Array], Array]) -> "PointCloud":
        return replace(
            self,
            points=function(self.points),
            normals=None if self.normals is None else function(self.normals),
            colors=None if self.colors is None else function(self.colors),
            attributes={name: function(values) for name, values in self.attributes.items()},
        )


def on_host(value: Any) -> Any:
    """Return any framework's array as NumPy, and anything else as it is."""
    framework = find_framework(value)
    return value if framework is None else framework.to_numpy(value)


def _affine(vectors: Array, linear: np.ndarray, shift: np.ndarray) -> Array:
    """Return vectors @ linear.T + shift, spelled out so that neither TF32 nor autocast can round it."""
    framework = framework_of(vectors)
    dtype = framework.dtype(vectors)
    wide = "float64" if dtype == "float64" or isinstance(vectors, np.ndarray) else "float32"
    values = framework.astype(vectors, wide)
    x, y, z, moved = (framework.from_buffer(np.array(row, wide), vectors) for row in (*linear.T, shift))
    with np.errstate(invalid="ignore"):  # infinite points
        return framework.astype(values[:, :1] * x + values[:, 1:2] * y + values[:, 2:] * z + moved, dtype)
