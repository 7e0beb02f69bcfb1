"""Adding payloads to a vector on the CPU, a tile at a time, so that one pass serves them all."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ef21.common.kernels.backend import require_fit
from ef21.common.kernels.loops import elementwise, expansion
from ef21.common.kernels.loops.jit import Floats
from ef21.common.kernels.loops.registers import HEIGHT
from ef21.common.payload import Dense, Factors, Part, Terms

TILE = 1 << 19
"""About how many entries stay in the caches while they are worked on."""
_MOST_VISITS = 32
"""By parts, to an average tile. Many thin parts that overlap would cost their number squared."""


def _end(part: Part) -> int:
    if isinstance(part, Factors):
        return part.offset + part.rows * part.columns
    if isinstance(part, Dense):
        return part.offset + len(part.values.codes)
    return part.offset + (int(part.indices[-1]) + 1 if len(part.indices) else 0)


def add_part(vector: Floats, part: Part, weight: float, within: slice | None = None) -> None:
    """Add all of it, or only what lies `within` a stretch that it spans."""
    offset, codes, scale = part.offset, part.values.codes, float(part.values.scale)
    out, skip = (vector[within], within.start - offset) if within else (vector[offset:], 0)
    if isinstance(part, Factors):
        rows, columns = part.rows, part.columns
        if not within:
            out = out[: rows * columns]
            require_fit(len(out) == rows * columns)
        room = np.empty(expansion.room_for(part.rank, len(out) // columns + 2), np.float32)
        expansion.add_product(out, skip, codes, rows, columns, scale, weight, room)
    elif isinstance(part, Dense):
        codes = codes[skip : skip + len(out)] if within else codes
        require_fit(len(codes) <= len(out))
        elementwise.add_dense(out, codes, scale, weight)
    else:
        indices = part.indices
        require_fit(len(codes) == len(indices))
        if within:
            first, last = np.uint32(skip), np.uint32(skip + len(out) - 1)
            some = slice(indices.searchsorted(first), indices.searchsorted(last, "right"))
            out, indices, codes = vector[offset : within.stop], indices[some], codes[some]
        require_fit(elementwise.add_sparse(out, indices, codes, scale, weight))


class Tile(NamedTuple):
    at: slice
    parts: Sequence[tuple[float, Part]]
    """With their weights, in order, those that span it. In a lone tile, all of them."""

    def add_to(self, vector: Floats) -> None:
        within = None if self.at.stop - self.at.start == len(vector) else self.at
        for weight, part in self.parts:
            add_part(vector, part, float(weight), within)


def batches(terms: Terms, most: int) -> Iterator[list[tuple[float, Part]]]:
    """The weighted parts in order, in lists that end once they hold `most` values."""
    batch: list[tuple[float, Part]] = []
    values = 0
    for weight, payload in terms:
        batch += [(weight, part) for part in payload]
        values += sum([len(part.values.codes) for part in payload])
        if values >= most:
            yield batch
            batch, values = [], 0
    if batch:
        yield batch


def tiles(parts: Sequence[tuple[float, Part]], size: int) -> list[Tile]:
    """Cover a vector with tiles, each of which holds whole groups of one matrix's rows."""
    lone = [Tile(slice(0, size), parts)]
    if size <= TILE:
        return lone
    spans = [(part.offset, _end(part)) for _, part in parts]
    edges = sorted({0, size, *chain.from_iterable(spans)})
    require_fit(edges[0] == 0 and edges[-1] == size)
    crossed = [range(bisect_left(edges, start), bisect_left(edges, end)) for start, end in spans]
    visits = sum(map(len, crossed)) + sum(end - start for start, end in spans) // TILE
    if visits > 2 * len(parts) + _MOST_VISITS * size // TILE:
        return lone
    spanning: list[list[tuple[float, Part]]] = [[] for _ in edges[1:]]
    for pair, indices in zip(parts, crossed, strict=True):
        for index in indices:
            spanning[index].append(pair)
    found = []
    for (start, end), some in zip(pairwise(edges), spanning, strict=True):
        grain = HEIGHT * max((p.columns for _, p in some if isinstance(p, Factors)), default=1)
        length = min(max(TILE // grain, 1) * grain, 16 * TILE)
        found += [Tile(slice(at, min(at + length, end)), some) for at in range(start, end, length)]
    return found
