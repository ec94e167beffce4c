"""The dtypes of tensors, and their bytes. No numpy: the agent handles tensors too.

Beyond the plain dtypes there are ONNX's narrow ones, packed as ONNX packs them; `string`, where each element
is behind its length as four bytes; `json`, for maps; and `sequence`, a msgpack list of tensors.
"""

import math
from collections.abc import Iterable

from edgesched._errors import TaskError
from edgesched._spec.dtypes import ITEM_BYTES

# The narrow ones are named as in ml_dtypes.
ITEM_BITS = {name: 8 * size for name, size in ITEM_BYTES.items() if name not in ("bytes", "json")} | {
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
}
DTYPES = (*ITEM_BITS, "string", "json", "sequence")


def tensor_bytes(dtype: str, shape: Iterable[int]) -> int | None:
    """None for a dtype whose elements vary in size."""
    return -(-math.prod(shape) * ITEM_BITS[dtype] // 8) if dtype in ITEM_BITS else None


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(part for string in strings for part in (len(string).to_bytes(4, "little"), string))


def unpack_strings(data: bytes, where: str) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise TaskError("invalid", f"{where}: string {len(strings)} is cut short")
        strings.append(data[start:at])
    return strings
