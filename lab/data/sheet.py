"""The cells of a CSV or TSV file, below the header and with the line that each row is on."""

import csv
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from ef21.common.errors import InputError
from ef21.lab.data.files import open_text
from ef21.lab.data.names import column_key

Record: TypeAlias = tuple[int, list[str]]
"""A line number and its cells."""

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100
_COMMENT = re.compile(r"[ \ufeff]*#(?!N/A|NAME\?|[A-Z/0]+!)")
"""A spreadsheet's errors, such as #DIV/0!, are cells."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    header_line: int
    header: list[str]

    @classmethod
    def find(cls, path: Path, expected: Collection[str]) -> "Sheet":
        """The header is the first row with the most expected names, and then the most cells.

        Unlike a guess from the rows' shapes, this cannot take broken rows for a title.
        """
        keys = set(map(column_key, expected))
        with open_text(path) as stream:
            lines = list(islice(stream, _HEADER_WITHIN))

        def merit(sheet: Sheet) -> tuple[bool, int, bool, int, int]:
            names = [name for name in map(column_key, sheet.header) if name]
            found = len(keys.intersection(names))
            uncommented = found > 0 and not _COMMENT.match(sheet.header[0])
            return len(names) > 1, found, uncommented, len(names), -sheet.header_line

        candidates = []
        for separator in _SEPARATORS:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            try:
                for cells in reader:
                    header = [cell.strip() for cell in cells]
                    candidates.append(cls(path, separator, reader.line_num, header))
            except csv.Error:
                continue
        if not any(any(sheet.header) for sheet in candidates):
            raise InputError(f"{path} has no header in its first {_HEADER_WITHIN} lines")
        return max(candidates, key=merit)

    def records(self, commented: list[Record] | None = None) -> Iterator[Record]:
        """Rows as wide as the header, without empty rows, comments and repeats of the header.

        Comments with as many cells as a row are added to `commented`.
        """
        width = len(self.header)
        named_width = max(index for index, name in enumerate(self.header) if name) + 1
        line = self.header_line + 1

        def without_comments() -> Generator[str, None, None]:
            for number, text in enumerate(self._lines(), self.header_line + 1):
                # Only where a row would start: inside quotes, # is text.
                if number != line or not _COMMENT.match(text) or self._rows_start_with_hash:
                    yield text
                    continue
                if commented is not None:
                    with suppress(csv.Error):
                        cells = next(csv.reader([text], delimiter=self.separator))
                        if len(cells) >= named_width:
                            commented.append((number, cells))
                yield "\n"

        with closing(without_comments()) as lines:
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    if not self._is_filler(cells):
                        if len(cells) < named_width or "".join(cells[width:]).strip():
                            raise self.error(
                                line, f"expected {named_width} cells, found {len(cells)}"
                            )
                        yield line, cells + [""] * (width - len(cells))
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                raise self.error(line, f"cannot be read (is a quote astray?): {error}") from None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _lines(self) -> Iterator[str]:
        with open_text(self.path) as stream:
            yield from islice(stream, self.header_line, None)

    @cached_property
    def _rows_start_with_hash(self) -> bool:
        """As they do when the first column holds colours or ticket numbers."""
        filled = (text for text in self._lines() if text.strip(f" \n{self.separator}"))
        return all(map(_COMMENT.match, filled))

    def _is_filler(self, cells: list[str]) -> bool:
        if not any(map(str.strip, cells)):
            return True
        if _COMMENT.match(cells[0]) and not any(cells[1:]):
            return True
        pairs = zip(cells, self.header, strict=False)
        return all(cell.strip("\ufeff ") == name for cell, name in pairs)
