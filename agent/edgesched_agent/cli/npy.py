"""numpy's .npy files, read and written without holding the array in memory."""

import io
import tokenize
from typing import Any, BinaryIO

import numpy as np

from edgesched._protocol.wire import Upload
from edgesched._sdk.transfers import Readable
from edgesched._sdk.values import dtype_name, element_type, to_content
from edgesched._spec.dtypes import size_bytes


class _AfterHeader:
    def __init__(self, file: BinaryIO, header_bytes: int) -> None:
        self._file = file
        self._header_bytes = header_bytes

    def seek(self, offset: int, /) -> int:
        return self._file.seek(self._header_bytes + offset) - self._header_bytes

    def read(self, size: int, /) -> bytes:
        return self._file.read(size)


class _Converted:
    """A Fortran-ordered or big-endian array, read in C order and little endian."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array
        self._at = 0

    def seek(self, offset: int, /) -> int:
        self._at = offset
        return offset

    def read(self, size: int, /) -> bytes:
        first, skip = divmod(self._at, self._array.itemsize)
        elements = self._array.flat[first : first + size // self._array.itemsize + 2]
        part = bytes(to_content(elements).data[skip : skip + size])
        self._at += len(part)
        return part


def open_array(file: BinaryIO, ttl_s: float | None) -> tuple[Readable, Upload]:
    """The elements as the mesh stores them. Raises ValueError, or TaskError for a dtype that it has not."""
    try:
        array = np.lib.format.open_memmap(f"/proc/self/fd/{file.fileno()}", mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"not a whole .npy file of numbers ({str(error)[:200]})") from None
    what = Upload(array.nbytes, dtype_name(array.dtype), array.shape, "stored", ttl_s)
    if array.flags.c_contiguous and array.dtype == array.dtype.newbyteorder("<"):
        return _AfterHeader(file, array.offset), what
    return _Converted(array), what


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
