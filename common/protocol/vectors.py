"""Payloads to and from protobuf. What `decode` returns is safe to add to a vector."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ef21.common import packing
from ef21.common.errors import ProtocolError
from ef21.common.kernels import threads
from ef21.common.kernels.loops.elementwise import peak_magnitude
from ef21.common.payload import MAX_RANK, Dense, Factors, Part, Payload, Sparse, Values
from ef21.v1 import vector_pb2

MAX_VALUES_PER_ENTRY = 4
"""Parts may overlap, as NEOLITHIC's do, but a message's work stays in proportion to the model."""

_LARGEST = float(np.finfo(np.float32).max)
_SUM_ROUNDING = 1.001


def encode(payload: Payload, into: vector_pb2.Vector) -> None:
    into.SetInParent()
    for part, (floor, codes, gaps) in zip(payload, packing.pack_all(payload), strict=True):
        numbers = part.values.codes
        if not len(numbers):
            continue
        message = into.parts.add()
        message.offset, message.count, message.scale = part.offset, len(numbers), part.values.scale
        if codes:
            message.codes, message.floor = codes, floor
        else:
            message.floats = numbers.astype("<f4", copy=False).tobytes()
        if gaps:
            message.gaps = gaps
        elif isinstance(part, Factors):
            message.rows, message.columns = part.rows, part.columns


def decode(vector: vector_pb2.Vector, size: int) -> Payload:
    """Check a message against a model of `size` entries, and unpack it."""
    values = products = 0
    checked = []
    for message in vector.parts[:]:
        offset, count, rows, columns = message.offset, message.count, message.rows, message.columns
        extent, rank = _matrix_shape(count, rows, columns) if rows or columns else (count, 0)
        if not count:
            raise ProtocolError("a vector holds a part with no values")
        if offset + extent > size:
            raise ProtocolError(f"a vector holds a part past the end of the model's {size} entries")
        values, products = values + count, products + extent * rank
        if values > MAX_VALUES_PER_ENTRY * size or products > MAX_RANK * size:
            raise ProtocolError(f"a vector holds far more than a model of {size} entries needs")
        checked.append((message, size, offset, count, rows, columns))
    work = packing.WORK_FOR_A_VALUE * values
    return tuple(threads.each(lambda arguments: _decode_part(*arguments), checked, work))


def count_bytes(vector: vector_pb2.Vector) -> tuple[int, int]:
    """The bytes of values and of indices."""
    values = indices = 0
    for message in vector.parts[:]:
        # Reading a field copies it, which matters for floats.
        values += len(message.codes) or 4 * message.count
        indices += len(message.gaps)
    return values, indices


def _matrix_shape(count: int, rows: int, columns: int) -> tuple[int, int]:
    """The entries of the matrix, and the rank of its factors."""
    rank, spare = divmod(count, rows + columns)
    if spare or rank > min(rows, columns, MAX_RANK):
        raise ProtocolError(f"{count} values are no factors of a {rows} × {columns} matrix")
    return rows * columns, rank


def _decode_part(
    message: vector_pb2.Part, size: int, offset: int, count: int, rows: int, columns: int
) -> Part:
    floor, coded, gaps = packed = message.floor, message.codes, message.gaps
    codes: NDArray[Any]
    peak: float
    if coded:
        codes, peak = packing.unpack_codes(coded, count, floor)
    else:
        codes, peak = _floats(message.floats, count)
    values = Values(codes, message.scale)
    part: Part
    if rows:
        if gaps:
            raise ProtocolError("values with indices are no factors of a matrix")
        part, rank = Factors(offset, rows, columns, values), count // (rows + columns)
        # Float factors differ widely in size, so the peak of both would refuse sound products.
        left_peak = peak if coded else float(np.abs(codes[: rank * rows]).max())
        peak = _SUM_ROUNDING * rank * peak * left_peak
    elif gaps:
        part = Sparse(offset, packing.unpack_indices(gaps, count, size - offset), values)
    else:
        part = Dense(offset, values)
    if not (peak <= _LARGEST and peak * abs(values.scale) <= _LARGEST):
        raise ProtocolError("a vector holds a number that is not finite")
    part.packed = packed
    return part


def _floats(data: bytes, count: int) -> tuple[NDArray[np.float32], float]:
    if len(data) != 4 * count:
        raise packing.misfit(data, count, "values")
    floats = np.frombuffer(data, "<f4").astype(np.float32)
    return floats, float(np.int32(peak_magnitude(floats)).view(np.float32))
