"""Numbers as people read them."""

from collections.abc import Sequence

_PREFIXES = ("", "k", "M", "G", "T", "P")
_MOST_RANGES = 6


def prefix_for(value: float) -> tuple[int, str]:
    """The power of 1,000 that leaves at most three digits before the point, and its prefix."""
    power = 0
    while value >= 999.5 * 1000**power and power + 1 < len(_PREFIXES):
        power += 1
    return 1000**power, _PREFIXES[power]


def format_bytes(count: float | None) -> str:
    """In powers of 1,000, as link speeds are. An unknown count is left empty."""
    return "" if count is None else _with_prefix(count, "B")


def format_rate(bytes_per_second: float | None) -> str:
    """In bits, as links are sold."""
    return "" if bytes_per_second is None else _with_prefix(8 * bytes_per_second, "bit/s")


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{format_number(1000 * seconds)} ms"
    if seconds < 99.5:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_number(value: float) -> str:
    """Three digits or all whole ones, and never an exponent."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.4g}"


def format_saving(saving: float) -> str:
    if saving < 1.05:
        return f"{1 / saving:,.2f}x the bytes of dense"
    return f"{saving:,.1f}x fewer bytes than dense"


def format_rounds(ranges: Sequence[tuple[int, int]]) -> str:
    shown = [str(a) if a == b else f"{a} to {b}" for a, b in ranges[:_MOST_RANGES]]
    hidden = len(ranges) - len(shown)
    return ", ".join(shown) + (f" and {hidden} more stretches" if hidden else "")


def _with_prefix(value: float, unit: str) -> str:
    scale, prefix = prefix_for(value)
    return f"{value / scale:.3g} {prefix}{unit}"
