"""The protocol's names for dtypes."""

from edgesched._errors import TaskError
from edgesched._text import quoted

# Those after BF16 are not the protocol's own. They are named after ONNX's.
_DTYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BYTES": "string",
    "BF16": "bfloat16",
    "FP8E4M3FN": "float8_e4m3fn",
    "FP8E4M3FNUZ": "float8_e4m3fnuz",
    "FP8E5M2": "float8_e5m2",
    "FP8E5M2FNUZ": "float8_e5m2fnuz",
    "FP8E8M0": "float8_e8m0fnu",
    "FP4E2M1": "float4_e2m1fn",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (4, 2)},
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}


def dtype_of(datatype: str, where: str) -> str:
    if (dtype := _DTYPES.get(datatype[:32].upper())) is None:
        raise TaskError(
            "invalid", f"{where}: unknown datatype {quoted(datatype)}; known: {', '.join(_DTYPES)}"
        )
    return dtype


def datatype_of(dtype: str) -> str:
    return _DATATYPES.get(dtype) or dtype.upper()
