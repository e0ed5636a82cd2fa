"""torch's dtypes, by name, and what each format calls them."""

import math
from typing import NamedTuple


class DType(NamedTuple):
    size: int
    storage: str | None = None  # torch's typed storage class; newer dtypes have none.
    safetensors: str | None = None
    limit: float | None = None  # For real floats that we can sum: the least value that overflows.
    real: str | None = None  # For complex numbers: the dtype of each half.
    has_infinity: bool = True


DTYPES = {
    "float64": DType(8, "DoubleStorage", "F64", math.inf),
    "float32": DType(4, "FloatStorage", "F32", (2 - 2**-24) * 2**127),
    "float16": DType(2, "HalfStorage", "F16", 65520.0),
    "bfloat16": DType(2, "BFloat16Storage", "BF16", (2 - 2**-8) * 2**127),
    "float8_e4m3fn": DType(1, None, "F8_E4M3", 464.0, has_infinity=False),
    "float8_e5m2": DType(1, None, "F8_E5M2", 61440.0),
    "float8_e4m3fnuz": DType(1, None, "F8_E4M3FNUZ", 248.0, has_infinity=False),
    "float8_e5m2fnuz": DType(1, None, "F8_E5M2FNUZ", 61440.0, has_infinity=False),
    "complex128": DType(16, "ComplexDoubleStorage", real="float64"),
    "complex64": DType(8, "ComplexFloatStorage", "C64", real="float32"),
    "complex32": DType(4, real="float16"),
    "int64": DType(8, "LongStorage", "I64"),
    "int32": DType(4, "IntStorage", "I32"),
    "int16": DType(2, "ShortStorage", "I16"),
    "int8": DType(1, "CharStorage", "I8"),
    "uint64": DType(8, None, "U64"),
    "uint32": DType(4, None, "U32"),
    "uint16": DType(2, None, "U16"),
    "uint8": DType(1, "ByteStorage", "U8"),
    "bool": DType(1, "BoolStorage", "BOOL"),
    "float8_e8m0fnu": DType(1, None, "F8_E8M0"),
    "float4_e2m1fn_x2": DType(1),
    "qint32": DType(4, "QInt32Storage"),
    "qint8": DType(1, "QInt8Storage"),
    "quint8": DType(1, "QUInt8Storage"),
    "quint4x2": DType(1, "QUInt4x2Storage"),
    "quint2x4": DType(1, "QUInt2x4Storage"),
}
SIZES = {name: dtype.size for name, dtype in DTYPES.items()}
FLOATS = frozenset(name for name, dtype in DTYPES.items() if dtype.limit)
SUMMABLE = FLOATS | {name for name, dtype in DTYPES.items() if dtype.real}


def scalar(dtype: str) -> str:
    """The dtype of the numbers that are summed: a complex number counts as two real ones."""
    return DTYPES[dtype].real or dtype
