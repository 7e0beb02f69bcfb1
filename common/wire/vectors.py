"""Payloads to and from protobuf. What `decode` returns is safe to add to a vector."""

import numpy as np
from numpy.typing import NDArray

from ef21.common import packing
from ef21.common.errors import ProtocolError
from ef21.common.kernels.loops.elementwise import peak_magnitude
from ef21.common.payload import MAX_RANK, Dense, Factors, Packed, Part, Payload, Sparse, Values
from ef21.v1 import vector_pb2

MAX_VALUES_PER_ENTRY = 4
"""Parts may overlap, as NEOLITHIC's do, but a message's work stays in proportion to the model."""

_LARGEST = float(np.finfo(np.float32).max)
_SUM_ROUNDING = 1.001


def encode(payload: Payload, into: vector_pb2.Vector) -> None:
    into.SetInParent()
    for part in payload:
        numbers = part.values.codes
        if not len(numbers):
            continue
        message = into.parts.add()
        message.offset, message.count, message.scale = part.offset, len(numbers), part.values.scale
        floor, codes, gaps = packing.pack(part)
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
    messages = vector.parts[:]
    for message in messages:
        values += message.count
        products += _check_shape(message, size)
        if values > MAX_VALUES_PER_ENTRY * size or products > MAX_RANK * size:
            raise ProtocolError(f"a vector holds far more than a model of {size} entries needs")
    return tuple([_decode_part(message, size) for message in messages])


def count_bytes(vector: vector_pb2.Vector) -> tuple[int, int]:
    """The bytes of values and of indices."""
    values = indices = 0
    for message in vector.parts:
        # Reading a field copies it, which matters for floats.
        values += len(message.codes) or 4 * message.count
        indices += len(message.gaps)
    return values, indices


def _check_shape(message: vector_pb2.Part, size: int) -> int:
    """Return the multiplications that expanding the part takes."""
    count, rows, columns = message.count, message.rows, message.columns
    if not count:
        raise ProtocolError("a vector holds a part with no values")
    extent, rank = count, 0
    if rows or columns:
        extent, (rank, spare) = rows * columns, divmod(count, rows + columns)
        if spare or rank > min(rows, columns, MAX_RANK) or message.gaps:
            raise ProtocolError(f"{count} values are no factors of a {rows} × {columns} matrix")
    if message.offset + extent > size:
        raise ProtocolError(f"a vector holds a part past the end of the model's {size} entries")
    return extent * rank


def _decode_part(message: vector_pb2.Part, size: int) -> Part:
    offset, count, scale, rows = message.offset, message.count, message.scale, message.rows
    packed = Packed(message.floor, message.codes, message.gaps)
    codes: NDArray[np.int16] | NDArray[np.float32]
    peak: float
    if packed.codes:
        codes, peak = packing.unpack_codes(packed.codes, count, packed.floor)
    else:
        codes, peak = _decode_floats(message.floats, count)
    part: Part
    if rows:
        part = Factors(offset, rows, message.columns, Values(codes, scale))
        peak = _SUM_ROUNDING * part.rank * peak * _left_peak(part, peak)
    elif packed.gaps:
        indices = packing.unpack_indices(packed.gaps, count, size - offset)
        part = Sparse(offset, indices, Values(codes, scale))
    else:
        part = Dense(offset, Values(codes, scale))
    if not (peak <= _LARGEST and peak * abs(scale) <= _LARGEST):
        raise ProtocolError("a vector holds a number that is not finite")
    part.packed = packed
    return part


def _left_peak(part: Factors, peak: float) -> float:
    """Float factors differ widely in size, so the peak of both would refuse sound products."""
    codes = part.values.codes
    return float(np.abs(codes[: part.rank * part.rows]).max()) if codes.itemsize == 4 else peak


def _decode_floats(data: bytes, count: int) -> tuple[NDArray[np.float32], float]:
    if len(data) != 4 * count:
        raise packing.misfit(data, count, "values")
    floats = np.frombuffer(data, "<f4").astype(np.float32)
    return floats, float(np.int32(peak_magnitude(floats)).view(np.float32))
