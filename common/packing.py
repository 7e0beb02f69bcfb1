"""A part's indices and integer codes as the bit streams that vector.proto defines."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.errors import ProtocolError
from ef21.common.kernels import threads
from ef21.common.kernels.backend import require_fit
from ef21.common.kernels.loops import rice
from ef21.common.payload import Packed, Part, Payload, Sparse

PART_BYTES = 16
"""About what a part's offset, count, scale and framing take."""

MAX_CODE = 32767
WORK_FOR_A_VALUE = 4
"""Coding one takes about as long as a pass over this many entries."""

_SPARE_BYTES = 8 * (rice.SPARE_WORDS + 2)
"""What the writer needs past a stream's end, its last, partial word included."""
_PADDINGS = [bytes(8 * rice.SPARE_WORDS + odd) for odd in range(8)]


def packed_size(payload: Payload) -> int:
    """The bytes of values and indices, plus `PART_BYTES` for each part."""
    size = 0
    for part, (_, codes, gaps) in zip(payload, pack_all(payload), strict=True):
        size += PART_BYTES + (len(codes) or part.values.codes.nbytes) + len(gaps)
    return size


def pack_all(payload: Payload) -> list[Packed]:
    values = sum([len(part.values.codes) for part in payload if part.packed is None])
    return threads.each(pack, payload, WORK_FOR_A_VALUE * values)


def pack(part: Part) -> Packed:
    """Code a part, once. Float values travel as they are, and leave `codes` empty."""
    if part.packed is not None:
        return part.packed
    floor, codes, gaps = 0, b"", b""
    numbers = part.values.codes
    coded = numbers.itemsize < 4
    if len(numbers) and (coded or isinstance(part, Sparse)):
        stream = np.empty(_most_bytes(len(numbers)) + _SPARE_BYTES, np.uint8)
        if coded:
            floor, length = rice.write_codes(numbers, stream)
            codes = stream[:length].tobytes()
        if isinstance(part, Sparse):
            require_fit(len(part.indices) == len(numbers))
            gaps = stream[: rice.write_indices(part.indices, stream)].tobytes()
    part.packed = floor, codes, gaps
    return part.packed


def unpack_codes(stream: bytes, count: int, floor: int) -> tuple[NDArray[np.int16], int]:
    """The codes, and their largest magnitude."""
    padded = _padded(stream, count, "values")
    codes = np.empty(count, np.int16)
    peak = rice.read_codes(padded, len(stream), floor, codes)
    if peak == rice.BROKEN:
        raise misfit(stream, count, "values")
    if peak > MAX_CODE:
        raise ProtocolError(f"a vector holds the code {peak}, and the limit is {MAX_CODE}")
    return codes, peak


def unpack_indices(stream: bytes, count: int, room: int) -> NDArray[np.uint32]:
    """Increasing indices, all below `room`."""
    padded = _padded(stream, count, "indices")
    indices = np.empty(count, np.uint32)
    last = rice.read_indices(padded, len(stream), indices)
    if last == rice.BROKEN:
        raise misfit(stream, count, "indices")
    if last >= room:
        raise ProtocolError("a vector holds an index past the end of the model")
    return indices


def misfit(data: bytes, count: int, content: str) -> ProtocolError:
    return ProtocolError(f"a vector's {len(data)} bytes of {content} do not hold {count} of them")


def _most_bytes(count: int) -> int:
    return rice.MAX_SYMBOL_BITS * count // 8 + 2


def _padded(stream: bytes, count: int, content: str) -> bytes:
    # Each block takes a bit at least, so a short message cannot claim a large allocation.
    if count > 8 * rice.BLOCK * len(stream) or len(stream) > _most_bytes(count):
        raise misfit(stream, count, content)
    return stream + _PADDINGS[-len(stream) % 8]
