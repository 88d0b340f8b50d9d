"""NumPy's `.npy` files: (N, 3) points, perhaps with more columns, or one named record per point."""

import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from voxloom.io import records
from voxloom.io.clouds import Clouds
from voxloom.io.fields import given_names
from voxloom.io.request import Columns, Source, Table, Target
from voxloom.io.storage import NUMBERS, as_type, attribute_fields, attributes_of, color_fields, geometry_fields
from voxloom.io.unnamed import guess_names
from voxloom.runtime.buffers import TEXT

_TYPES = (*NUMBERS, "bool", "float16", "complex64", "complex128", "str")


def mapped(path: Path) -> np.ndarray:
    """Map an array into memory, which checks its header against the file's size, and never unpickles."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overflow, given an absurd shape
            return np.asarray(np.lib.format.open_memmap(path, "r", max_header_size=records.MAX_HEADER))
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"it is cut short, damaged, or no plain NumPy array ({str(error)[:200]}).") from None


def tables(source: Source) -> list[Table]:
    array = mapped(source.path)
    own = array.dtype.names if array.ndim == 1 else None
    if not own and (array.ndim != 2 or not 3 <= array.shape[1] <= 1024 or array.dtype.kind not in "iuf"):
        raise ValueError(
            f"it holds {array.dtype} of shape {array.shape}. Save the points as numbers of shape (N, 3), "
            "with any attributes as further columns."
        )
    count = len(array)
    names = source.columns or own or guess_names(list(array[:: count // 2048 + 1].T), count, source)

    def blocks(rows: int | None) -> Iterator[Columns]:
        for start in range(0, count or 1, step := rows or count or 1):
            block = mapped(source.path)[start : start + step]  # mapped anew, so that earlier pages leave memory
            yield given_names(names, records.split_fields(block) if own else list(block.T))

    return [Table(count, blocks, metadata={} if source.columns or own else {"guessed": tuple(names)})]


def write(target: Target, clouds: Clouds) -> None:
    head = clouds.head
    fields = geometry_fields(clouds)
    fields |= color_fields(target, clouds, 255 if head.metadata.get("color_scale") == 255 else 1)
    fields |= attribute_fields(
        target, clouds, attributes_of(clouds), fields, types=_TYPES, widest=records.MAX_VALUES, clean=str
    )
    for name, field in fields.items():
        if field(head).dtype.kind == TEXT.kind:
            longest = max((np.char.str_len(values).max() for values in clouds.values(field)), default=0)
            fields[name] = as_type(field, f"U{max(longest, 1)}")
    empty = {name: field(head) for name, field in fields.items()}
    row = np.dtype([(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in empty.items()])
    plain = len(fields) == 3
    header = {
        "descr": row[0].str if plain else row.descr,
        "fortran_order": False,
        "shape": (clouds.count, 3)[: 1 + plain],
    }
    # NumPy's public functions write a header that is not Latin-1 only together with a whole array.
    text = ascii(header).encode()
    version, width = (1, 2) if len(text) < 2**16 - 128 else (2, 4)
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    with target.path.open("wb") as file:
        file.write(np.lib.format.magic(version, 0) + len(text).to_bytes(width, "little") + text)
        for columns in clouds.columns(fields):
            records.write_binary(file, columns)
