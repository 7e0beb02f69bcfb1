"""Bringing the large features of sparse rows into about [-1, 1], without filling the rows in."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from ef21.common.settings.section import Section

_LARGEST_UNSCALED = 2
_MOST_LISTED = 2048

_Value = Annotated[float, Field(ge=-1e31, le=1e31)]


class Ranges(Section):
    """The features of the largest magnitudes. A missing entry counts as a value of 0."""

    listed: tuple[tuple[int, _Value, _Value], ...] = Field((), max_length=_MOST_LISTED)
    """An index, its lowest value and its highest."""
    rest: Annotated[_Value, Field(ge=1)] = 1
    """The peak magnitude of the other features, where the list had no room for a large one."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if any(low > high or max(-low, high) < 1 for _, low, high in self.listed):
            raise ValueError("a range is reversed, or too small to be listed")
        return self


def measure(matrix: Any) -> Ranges:
    if max(-matrix.data.min(initial=0), matrix.data.max(initial=0)) <= _LARGEST_UNSCALED:
        return Ranges()
    peaks = np.zeros(matrix.shape[1], np.float32)
    np.maximum.at(peaks, matrix.indices, np.abs(matrix.data))
    large = np.flatnonzero(peaks > _LARGEST_UNSCALED)
    large = large[np.argsort(-peaks[large], kind="stable")[: _MOST_LISTED + 1]]
    columns = matrix[:, large].tocsc()
    lows, highs = (ends.toarray().ravel().tolist() for ends in (columns.min(0), columns.max(0)))
    return _largest(dict(zip(large.tolist(), map(_rounded, lows, highs), strict=True)), rest=1)


def pool(sites: Sequence[Ranges]) -> Ranges:
    ends: dict[int, list[float]] = {}
    for site in sites:
        for index, low, high in site.listed:
            ends.setdefault(index, []).extend((low, high))
    rest = max(site.rest for site in sites)
    for values in ends.values():
        # A site that does not list a feature may lack it, or hold it up to the peak of the rest.
        if len(values) < 2 * len(sites):
            values += 0.0, rest
    return _largest({index: (min(each), max(each)) for index, each in ends.items()}, rest)


def scale(matrix: Any, ranges: Ranges) -> Any:
    """Divide each feature by its peak. One that no training row lacks is centred instead."""
    if ranges == Ranges():
        return matrix
    from scipy import sparse

    centres = np.zeros(matrix.shape[1], np.float32)
    divisors = np.full(matrix.shape[1], ranges.rest, np.float32)
    for index, low, high in ranges.listed:
        divisors[index] = max(-low, high)
        if low > 0 or high < 0:
            centres[index] = (low + high) / 2
            divisors[index] = np.float32((high - low) / 2) or divisors[index]
    if centres.any():
        ones = sparse.csr_matrix(np.ones((matrix.shape[0], 1), np.float32))
        matrix = matrix - (ones @ sparse.csr_matrix(centres)).sorted_indices()
    parts = matrix.data / divisors[matrix.indices], matrix.indices, matrix.indptr
    return sparse.csr_matrix(parts, matrix.shape)


def _largest(ends: Mapping[int, tuple[float, float]], rest: float) -> Ranges:
    peaks = {index: max(-low, high) for index, (low, high) in ends.items()}
    order = sorted(ends, key=lambda index: (-peaks[index], index))
    return Ranges(
        listed=tuple((index, *ends[index]) for index in sorted(order[:_MOST_LISTED])),
        rest=max([rest, *(peaks[index] for index in order[_MOST_LISTED:])]),
    )


def _rounded(low: float, high: float) -> tuple[float, float]:
    """To three digits of their distance, which is all that scaling needs."""
    places = 2 - math.floor(math.log10(high - low)) if high > low else 6
    return round(low, places), round(high, places)
