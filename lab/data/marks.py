"""Which decimal mark a CSV or TSV file has."""

from collections.abc import Sequence
from dataclasses import dataclass

from ef21.lab.data.names import listing
from ef21.lab.data.numerals import Mark, possible_marks
from ef21.lab.data.sheet import Sheet


@dataclass(frozen=True)
class Hint:
    """What the user said about the mark, for a file whose numbers do not show it."""

    mark: Mark | None
    option: str = "task.decimal"
    """How to say it to the command at hand."""
    for_all_sites: bool = False
    """It may then be meant for another site's file, so it never turns 1.250 into 1250."""


def find_mark(sheet: Sheet, features: Sequence[int], hint: Hint) -> Mark:
    """That of the first number that can have only one. Failing that, the hint's."""
    doubts: dict[Mark, tuple[int, str]] = {}
    for line, cells in sheet.records():
        for cell in (cells[index] for index in features):
            marks = possible_marks(cell) if "." in cell or "," in cell else []
            if len(marks) == 1:
                return marks[0]
            if marks:
                doubts.setdefault("," if "," in cell else ".", (line, cell))
    # Semicolons are what spreadsheets write where 1.234 is a thousand and more.
    point_is_plain = sheet.separator == "," or (sheet.separator != ";" and hint.mark != ",")
    if not doubts or ("," not in doubts and point_is_plain):
        return "."
    if hint.mark and (not hint.for_all_sites or set(doubts) == {hint.mark}):
        return hint.mark
    line, cell = min(doubts.values())
    raise sheet.error(
        line,
        f"{listing([cell])} may have a decimal mark or a thousands separator; say which mark is "
        f"decimal with {hint.option}",
    )
