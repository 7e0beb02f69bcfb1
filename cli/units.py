"""Numbers as people read them."""

from collections.abc import Sequence

_PREFIXES = ("", "k", "M", "G", "T")
_MOST_RANGES = 6


def format_bytes(count: float | None) -> str:
    """In powers of 1,000, as link speeds are. An unknown count is left empty."""
    if count is None:
        return ""
    power = 0
    while count >= 999.5 and power + 1 < len(_PREFIXES):
        count, power = count / 1000, power + 1
    return f"{count:.3g} {_PREFIXES[power]}B"


def format_rounds(ranges: Sequence[tuple[int, int]]) -> str:
    shown = [str(a) if a == b else f"{a} to {b}" for a, b in ranges[:_MOST_RANGES]]
    hidden = len(ranges) - len(shown)
    return ", ".join(shown) + (f" and {hidden} more stretches" if hidden else "")
