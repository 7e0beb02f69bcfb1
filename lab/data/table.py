"""CSV and TSV files: a header, a label column, and numbers."""

import re
from collections import Counter
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ef21.common.errors import InputError
from ef21.common.settings.task import TaskSettings
from ef21.lab.data import numerals
from ef21.lab.data.names import class_key, column_key, is_numeral, likeness, listing
from ef21.lab.data.rows import MAX_MAGNITUDE, Rows
from ef21.lab.data.sheet import Record, Sheet

_BLOCK_CELLS = 1 << 16
_ROW_NAMES = ("", "unnamed:_0")
"""What pandas and R call a first column of row numbers."""
_NO_LABEL = ("", "?", "n/a", "#n/a", "nan", "null")
_NO_NUMBER = ("na", "-", ".", "none")
"""These can be classes among words, but not among numbers."""
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


def read_table(path: Path, settings: TaskSettings) -> Rows:
    """Every column is a feature, except the label and those in `task.ignore`."""
    sheet = Sheet.find(path, [settings.label])
    if column_key(settings.label) not in map(column_key, sheet.header):
        raise sheet.error(
            sheet.header_line,
            f"no column is named {settings.label!r} among {listing(sheet.header)}; the file needs "
            "a header, and task.label names its label column",
        )
    rows, labels = _Table(sheet, settings, _all_features(sheet, settings)).read()
    if settings.classes is None:
        _check_labels(sheet, labels.first_lines, labels.last_alone)
    elif "" in labels.first_lines:
        raise sheet.error(labels.first_lines[""], "the label is empty")
    return rows.labelled(np.array(labels.values, object))


def read_new_table(path: Path, settings: TaskSettings, columns: tuple[str, ...] | None) -> Rows:
    """Only the columns that a model was trained on, and the labels if every row has one."""
    sheet = Sheet.find(path, columns or [settings.label])
    if columns is None:
        features = _all_features(sheet, settings)
        if all(numerals.possible_marks(sheet.header[index]) for index in features):
            raise sheet.error(sheet.header_line, "has numbers where the header should have names")
    else:
        keys = set(map(column_key, columns))
        features = [index for index, name in enumerate(sheet.header) if column_key(name) in keys]
    rows, labels = _Table(sheet, settings, features).read()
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
    def __init__(self, sheet: Sheet, settings: TaskSettings, features: list[int]) -> None:
        self._sheet, self._settings, self._features = sheet, settings, features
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
        records, labels, blocks = self._sheet.records(), _Labels(), []
        while block := list(islice(records, _BLOCK_CELLS // len(self._sheet.header) + 1)):
            blocks.append(self._numbers(block))
            for line, cells in block:
                if any(cells[index].strip() for index in self._unnamed):
                    raise self._sheet.error(line, "has a value in a column without a name")
                labels.add((line, cells), self._spell_label(line, cells))
        if not blocks:
            raise self._sheet.error(self._sheet.header_line, "no row follows the header")
        columns = tuple(self._sheet.header[index] for index in self._features)
        return Rows(str(self._sheet.path), "table", np.concatenate(blocks), columns=columns), labels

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
            cause = "is not a number; mend it, or leave the column out with task.ignore"
        return self._sheet.error(line, f"{listing([cell])} in {where} {cause}")

    @cached_property
    def _mark(self) -> numerals.Mark:
        """The decimal mark, from the first number in the file that can have only one."""
        if self._settings.decimal:
            return self._settings.decimal
        doubt: Record | None = None
        for line, cells in self._sheet.records():
            for cell in (cells[index] for index in self._features):
                marks = numerals.possible_marks(cell) if "." in cell or "," in cell else []
                if len(marks) == 1:
                    return marks[0]
                # Semicolons are what spreadsheets write where 1.234 is a thousand and more.
                if marks and ("," in cell or self._sheet.separator == ";"):
                    doubt = doubt or (line, [cell])
        if doubt:
            raise self._sheet.error(
                doubt[0],
                f"{listing(doubt[1])} may have a decimal mark or a thousands separator; say which "
                "mark is decimal with task.decimal",
            )
        return "."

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
    others_are_numbers = sum(not is_numeral(label) for label in first_lines) == 1 < len(first_lines)
    spellings: dict[str, str] = {}
    for label, line in first_lines.items():
        folded, shown = label.casefold(), listing([label])
        if folded in _NO_LABEL or (others_are_numbers and folded in _NO_NUMBER):
            raise sheet.error(
                line, f"the label {shown} names no class; fill it in or delete the row"
            )
        other = spellings.setdefault(likeness(label), label)
        if class_key(other) != class_key(label):
            raise sheet.error(line, f"{shown} is almost the label {listing([other])}{remedy}")
    if last_alone:
        line, cells = last_alone
        if words := [cell for cell in cells if cell.casefold().strip(": ") in _SUMMARIES]:
            raise sheet.error(line, f"{listing(words)} looks like a summary of the rows{remedy}")
