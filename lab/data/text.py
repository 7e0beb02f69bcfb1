"""Plain text, as characters."""

from pathlib import Path

import numpy as np

from ef21.lab.data.files import open_text
from ef21.lab.data.rows import Rows

CONTEXT = 64
"""The characters in one example. Its labels are the same window, one character later."""


def read_text(path: Path) -> Rows:
    with open_text(path) as stream:
        points = np.frombuffer(stream.read().encode("utf-32-le"), "<u4")
    present = np.bincount(points) > 0
    positions = (np.cumsum(present) - 1).astype(np.int32)
    characters = tuple(map(chr, np.flatnonzero(present)))
    return Rows(str(path), "text", positions[points], classes=characters)


def hold_out(text: Rows) -> tuple[Rows, Rows]:
    """The first nine tenths, and the last."""
    cut = len(text) - len(text) // 10
    return text.take(slice(cut)), text.take(slice(cut, None))


def passage(text: Rows, index: int, parts: int) -> Rows:
    """One of `parts` passages of whole windows. Together they predict each character once."""
    windows = max(len(text) - 1, 0) // CONTEXT
    start, end = (windows * part // parts * CONTEXT for part in (index, index + 1))
    return text.take(slice(start, end + 1 if end > start else start))
