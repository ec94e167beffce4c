"""numpy's .npy files, read and written without holding the array in memory."""

import io
import os
import tokenize
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from edgesched._protocol.wire import Upload
from edgesched._sdk.values import dtype_name, element_type, to_content
from edgesched._spec.dtypes import size_bytes
from edgesched._transport.blob_stream import ReadAt


def _read_converted(array: np.ndarray[Any, Any], size: int, offset: int) -> bytes:
    """Of a Fortran-ordered or big-endian array, in C order and little endian."""
    first, skip = divmod(offset, array.itemsize)
    return to_content(array.flat[first : first + size // array.itemsize + 2]).read(size, skip)


def open_array(file: BinaryIO, ttl_s: float | None) -> tuple[ReadAt, Upload]:
    """The elements as the mesh stores them. Raises ValueError, or TaskError for a dtype that it has not."""
    try:
        array = np.lib.format.open_memmap(f"/proc/self/fd/{file.fileno()}", mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"not a whole .npy file of numbers ({str(error)[:200]})") from None
    what = Upload(array.nbytes, dtype_name(array.dtype), array.shape, "stored", ttl_s)
    if array.flags.c_contiguous and array.dtype == array.dtype.newbyteorder("<"):
        return lambda size, offset: os.pread(file.fileno(), size, array.offset + offset), what
    return partial(_read_converted, array), what


def header(dtype: str, shape: tuple[int, ...]) -> bytes:
    element, written = element_type("uint8" if dtype == "bytes" else dtype), io.BytesIO()
    try:
        descr = np.lib.format.dtype_to_descr(element)
        np.lib.format.write_array_header_1_0(
            written, {"descr": descr, "fortran_order": False, "shape": shape}
        )
    except ValueError:  # a struct that the format cannot describe, such as a union
        return header("bytes", (size_bytes(dtype, shape),))
    return written.getvalue()
