"""Text that one machine chooses and another shows: the names of workers and of metrics."""

from collections.abc import Sequence

from ef21.common.errors import InputError
from ef21.common.limits import MAX_NAME_LENGTH

POOLED = "pooled"
"""Stands for the mean over all workers, so none may have it."""


def check_name(name: str, what: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InputError(f"{what} takes 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable() or name != name.strip():
        raise InputError(f"{what} cannot hold control characters or outer spaces: {name!r}")


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey rather than show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def natural_order(name: str) -> tuple[str, int, str]:
    """A key that sorts worker-2 before worker-10."""
    stem = name.rstrip("0123456789")
    return stem, len(name), name


MANY = 10
"""As many names as a line about tensors lists."""


def listing(names: Sequence[str], most: int = 3) -> str:
    hidden = len(names) - most
    return printable(", ".join(names[:most])) + (f" and {hidden} more" if hidden > 0 else "")
