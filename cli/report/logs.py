"""Reading a CSV log of millions of rows into arrays, a batch of rows at a time."""

import csv
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ef21.common.errors import InputError

# Small batches die young, before the garbage collector walks them.
_BATCH_ROWS = 512
_BATCHES_JOINED = 256


class Column(NamedTuple):
    parse: Callable[[str], Any]
    dtype: DTypeLike


class Codes(dict[str, int]):
    """Numbers each text in order of first appearance."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


def read_columns(
    path: Path, columns: Mapping[str, Column], *, growing: bool
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the log in blocks. The last line of a `growing` log counts only if it is whole."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(line for line in file if not growing or line.endswith("\n"))
            batches = _batches(path, reader, columns)
            while block := list(itertools.islice(batches, _BATCHES_JOINED)):
                parts = zip(*block, strict=True)
                yield dict(zip(columns, map(np.concatenate, parts), strict=True))
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not comma-separated UTF-8: {error}") from None


def _batches(
    path: Path, reader: Iterator[list[str]], columns: Mapping[str, Column]
) -> Iterator[list[NDArray[Any]]]:
    if (header := next(reader, None)) is None:
        return
    for name in columns:
        if name not in header:
            raise InputError(
                f"{path} has no column {name!r} in its first line, {','.join(header)[:60]!r}; "
                "it must be comma-separated, with the header that ef21 wrote"
            )
    places = [header.index(name) for name in columns]
    line = 2
    while batch := list(itertools.islice(reader, _BATCH_ROWS)):
        # A spreadsheet may leave rows of empty cells.
        rows = list(filter(any, batch))
        try:
            if set(map(len, rows)) - {len(header)}:
                raise ValueError
            yield [
                np.fromiter(map(parse, map(itemgetter(place), rows)), dtype, len(rows))
                for place, (parse, dtype) in zip(places, columns.values(), strict=True)
            ]
        except (ValueError, KeyError, OverflowError):
            faults = ((n, _fault(row, header, columns)) for n, row in enumerate(batch, line))
            number, fault = next(found for found in faults if found[1])
            raise InputError(f"{path}, line {number}: {fault}") from None
        line += len(batch)


def _fault(row: list[str], header: Sequence[str], columns: Mapping[str, Column]) -> str:
    if not any(row):
        return ""
    if len(row) != len(header):
        return f"there are {len(row)} cells, and the header has {len(header)}"
    for name, (parse, dtype) in columns.items():
        cell = row[header.index(name)]
        try:
            np.fromiter([parse(cell)], dtype)
        except (ValueError, KeyError, OverflowError):
            return f"{name} cannot be {cell[:40]!r}"
    return ""
