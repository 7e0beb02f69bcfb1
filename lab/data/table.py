"""CSV and TSV files: a header, a label column, and numbers."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ef21.common.errors import InputError
from ef21.common.settings.task import TaskSettings
from ef21.lab.data import numerals
from ef21.lab.data.codings import is_alphabet, rival_spellings
from ef21.lab.data.marks import Hint, find_mark
from ef21.lab.data.names import class_key, column_key, is_numeral, listing
from ef21.lab.data.rows import MAX_MAGNITUDE, Rows
from ef21.lab.data.sheet import Record, Sheet

_BLOCK_CELLS = 1 << 16
_ROW_NAMES = ("", "unnamed:_0")
"""What pandas and R call a first column of row numbers."""
_NO_LABEL = ("", "?", "n/a", "#n/a", "nan", "null")
_NO_NUMBER = ("na", "-", "--", ".", "none", "missing")
"""These can be classes among words, but not among numbers."""
_IGNORE = "; mend it, or leave the column out with task.ignore"
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


def read_table(path: Path, settings: TaskSettings, hint: Hint) -> Rows:
    """Every column is a feature, except the label and those in `task.ignore`."""
    sheet = Sheet.find(path, [settings.label])
    if column_key(settings.label) not in map(column_key, sheet.header):
        raise sheet.error(
            sheet.header_line,
            f"no column is named {settings.label!r} among {listing(sheet.header)}; the file needs "
            "a header, and task.label names its label column",
        )
    rows, labels = _Table(sheet, settings, hint, _all_features(sheet, settings), _IGNORE).read()
    if settings.classes is None:
        _check_labels(sheet, labels.first_lines, labels.last_alone)
    elif "" in labels.first_lines:
        raise sheet.error(labels.first_lines[""], "the label is empty")
    keys = set(map(column_key, sheet.header))
    ignored = tuple(name for name in settings.ignore or () if column_key(name) in keys)
    return replace(rows, ignored=ignored).labelled(np.array(labels.values, object))


def read_new_table(
    path: Path, settings: TaskSettings, hint: Hint, columns: tuple[str, ...] | None
) -> Rows:
    """Only the columns that a model was trained on, and the labels if every row has one."""
    sheet = Sheet.find(path, columns or [settings.label])
    if columns is None:
        features = _all_features(sheet, settings)
        if all(numerals.possible_marks(sheet.header[index]) for index in features):
            raise sheet.error(sheet.header_line, "has numbers where the header should have names")
    else:
        keys = set(map(column_key, columns))
        features = [index for index, name in enumerate(sheet.header) if column_key(name) in keys]
    rows, labels = _Table(sheet, settings, hint, features).read()
    return rows if "" in labels.first_lines else rows.labelled(np.array(labels.values, object))


def _all_features(sheet: Sheet, settings: TaskSettings) -> list[int]:
    left_out = set(map(column_key, [settings.label, *(settings.ignore or ())]))
    return [
        index
        for index, key in enumerate(map(column_key, sheet.header))
        if key and key not in left_out and not (index == 0 and key in _ROW_NAMES)
    ]


class _Labels:
    def __init__(self) -> None:
        self.values: list[str] = []
        self.first_lines: dict[str, int] = {}
        self.last_alone: Record | None = None
        """The last row, if no other row has its label."""

    def add(self, record: Record, label: str) -> None:
        self.last_alone = None if label in self.first_lines else record
        self.first_lines.setdefault(label, record[0])
        self.values.append(label)


class _Table:
    def __init__(
        self,
        sheet: Sheet,
        settings: TaskSettings,
        hint: Hint,
        features: list[int],
        text_remedy: str = "",
    ) -> None:
        self._sheet, self._hint, self._features = sheet, hint, features
        self._text_remedy = text_remedy
        keys = list(map(column_key, sheet.header))
        label = column_key(settings.label)
        self._label = keys.index(label) if label in keys else None
        self._unnamed = [index for index, key in enumerate(keys) if index and not key]
        counts = Counter(keys)
        if twice := [key for key in (label, *(keys[i] for i in features)) if counts[key] > 1]:
            raise sheet.error(sheet.header_line, f"two columns are named {listing(twice[:1])}")
        if not features:
            raise sheet.error(sheet.header_line, f"no feature is among {listing(sheet.header)}")

    def read(self) -> tuple[Rows, _Labels]:
        commented: list[Record] = []
        records, labels, blocks = self._sheet.records(commented), _Labels(), []
        while block := list(islice(records, _BLOCK_CELLS // len(self._sheet.header) + 1)):
            blocks.append(self._numbers(block))
            for line, cells in block:
                if any(cells[index].strip() for index in self._unnamed):
                    raise self._sheet.error(line, "has a value in a column without a name")
                labels.add((line, cells), self._spell_label(line, cells))
        self._check_comments(commented, labels)
        if not blocks:
            raise self._sheet.error(self._sheet.header_line, "no row follows the header")
        columns = tuple(self._sheet.header[index] for index in self._features)
        return Rows(str(self._sheet.path), "table", np.concatenate(blocks), columns=columns), labels

    def _check_comments(self, commented: list[Record], labels: _Labels) -> None:
        """Refuse a comment that could as well be a row whose label or id starts with #."""
        if 0 in self._features:
            return
        known = set(map(class_key, labels.first_lines)) if self._label == 0 else set()
        for line, cells in commented:
            has_numbers = any(numerals.possible_marks(cells[index]) for index in self._features)
            if has_numbers and class_key(cells[0].strip("# ")) not in known:
                raise self._sheet.error(
                    line,
                    f"{listing(cells[:1])} may start a comment or a row; delete a comment, or put "
                    "a row's first cell in quotes",
                )

    def _numbers(self, block: list[Record]) -> NDArray[np.floating]:
        cells = list(chain.from_iterable([row[i] for i in self._features] for _, row in block))
        joined = "\0".join(cells)
        mark = self._mark if "." in joined or "," in joined else "."
        values = None
        # Most blocks hold only what float() reads rightly, which is ten times quicker.
        if "_" not in joined and (mark == "." or "." not in joined):
            with suppress(ValueError):
                plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                values = np.fromiter(map(float, plain), np.float64, len(cells))
        if values is None:
            values = np.array([numerals.parse(cell, mark) for cell in cells])
        if not (usable := np.abs(values) <= MAX_MAGNITUDE).all():
            row, column = divmod(int(usable.argmin()), len(self._features))
            raise self._bad_cell(block[row], self._features[column], mark)
        values = values.reshape(len(block), -1)
        narrow = values.astype(np.float32)
        return narrow if (narrow == values).all() else values

    def _bad_cell(self, record: Record, column: int, mark: numerals.Mark) -> InputError:
        line, cell = record[0], record[1][column].strip()
        where = f"column {listing([self._sheet.header[column]])}"
        if not cell:
            return self._sheet.error(line, f"{where} is empty; fill it in or delete the row")
        if abs(numerals.parse(cell, mark)) > MAX_MAGNITUDE:
            cause = f"is past the limit of {MAX_MAGNITUDE:g}"
        elif numerals.possible_marks(cell):
            cause = f"does not have the file's decimal mark, {mark!r}"
        else:
            cause = f"is not a number{self._text_remedy}"
        return self._sheet.error(line, f"{listing([cell])} in {where} {cause}")

    @cached_property
    def _mark(self) -> numerals.Mark:
        return find_mark(self._sheet, self._features, self._hint)

    def _spell_label(self, line: int, cells: list[str]) -> str:
        cell = "" if self._label is None else cells[self._label].strip()
        if "\n" in cell:
            raise self._sheet.error(line, "the label runs over several lines; is a quote astray?")
        label = " ".join(cell.split())
        label = re.sub(r"^\((\d+)\)$", r"-\1", label)
        if re.fullmatch(r"[+\u2212-]?\d+(,0+|\.\d+)?", label):
            return label.replace("\u2212", "-").replace(",", ".")
        return label


def _check_labels(sheet: Sheet, first_lines: dict[str, int], last_alone: Record | None) -> None:
    """Refuse what would silently become a class of its own."""
    remedy = "; mend it, or list the true classes in task.classes"
    words = [label.casefold() for label in first_lines if not is_numeral(label)]
    numbers = len(first_lines) - len(words)
    among_numbers = numbers > 1 or (numbers == 1 and set(words) <= set(_NO_NUMBER))
    for label, line in first_lines.items():
        folded, shown = label.casefold(), listing([label])
        if folded in _NO_LABEL or (among_numbers and folded in _NO_NUMBER):
            advice = remedy if label else "; fill it in or delete the row"
            raise sheet.error(line, f"the label {shown} names no class{advice}")
    if rivals := rival_spellings(first_lines, cased=is_alphabet(first_lines)):
        earlier, later = (listing([label]) for label in rivals)
        raise sheet.error(first_lines[rivals[1]], f"{later} is almost the label {earlier}{remedy}")
    if last_alone:
        line, cells = last_alone
        if words := [cell for cell in cells if cell.casefold().strip(": ") in _SUMMARIES]:
            raise sheet.error(line, f"{listing(words)} looks like a summary of the rows{remedy}")
