"""What reading and writing E57 share: the library, the names of its fields, and its buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voxloom.io.fields import AXES, COLORS, NORMALS

try:
    from pye57 import libe57 as libe57
except ImportError as error:
    raise ImportError('E57 files need pye57. Install it with: pip install "voxloom[e57]"') from error

OURS = "vl"  # the prefix of fields that the standard has no name for
EXTENSIONS = {"nor": "http://www.libe57.org/E57_NOR_surface_normals.txt", OURS: "urn:voxloom:attributes"}
FIELDS = {
    **dict(zip(AXES, ("cartesianX", "cartesianY", "cartesianZ"))),
    **dict(zip(NORMALS, ("nor:normalX", "nor:normalY", "nor:normalZ"))),
    **dict(zip(COLORS, ("colorRed", "colorGreen", "colorBlue"))),
    "intensity": "intensity",
    "timestamp": "timeStamp",
    "row_index": "rowIndex",
    "column_index": "columnIndex",
    "return_index": "returnIndex",
    "return_count": "returnCount",
}


def buffers(image: Any, types: Mapping[str, np.dtype], rows: int) -> tuple[dict[str, np.ndarray], Any]:
    """Return an array for each field, and the library's view of them.

    Integers pass as "q": pye57 takes NumPy's usual code for int64, "l", to have 32 bits. Floats pass by their
    code too, since it refuses a type that spells out its byte order.
    """
    arrays = {name: np.zeros(rows, dtype.char if dtype.kind == "f" else "q") for name, dtype in types.items()}
    views = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        views.append(libe57.SourceDestBuffer(image, name, array, rows, True, True))
    return arrays, views
