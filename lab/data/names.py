"""When two spellings name the same class or the same column."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_NUMERAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_DRESSING = re.compile(r"\x1b\[[0-9;]*m|[\0\u200b\ufeff]|</?(b|i|em|strong)>|&nbsp;|\*\*")
"""What terminals, web pages and fixed-width exports leave around a word."""


def class_key(spelling: str) -> tuple[Decimal, str]:
    """Equal for 1, +1 and 1.0. Sorts numbers by value, then words."""
    if _NUMERAL.fullmatch(spelling):
        return Decimal(spelling), ""
    return Decimal("Infinity"), unicodedata.normalize("NFC", spelling)


def is_numeral(spelling: str) -> bool:
    return class_key(spelling)[0].is_finite()


def distinct_classes(spellings: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each class, in the classes' order."""
    first: dict[tuple[Decimal, str], str] = {}
    for spelling in spellings:
        first.setdefault(class_key(spelling), spelling)
    return tuple(first[key] for key in sorted(first))


def column_key(name: str) -> str:
    """Equal for `Sepal Length` and `sepal_length`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def likeness(spelling: str) -> str:
    """Equal for words that are more likely a slip than two classes: `Cat`, `cat` and `cat.`."""
    return column_key(_DRESSING.sub("", spelling)).rstrip(".") or spelling


def listing(names: Iterable[str], most: int = 6) -> str:
    """A few names for a message, quoted so that none can steer a terminal."""
    names = list(names)
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
