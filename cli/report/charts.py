"""The geometry of a line chart. The template turns it into SVG, and escapes every name."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ef21.cli.report.traffic import Floats

WIDTH, HEIGHT = 520, 270
LEFT, RIGHT, TOP, BOTTOM = 68, 498, 10, 224
"""The plot's edges within the picture."""

_TICKS = 5
_LARGEST = 1e100


class Series(NamedTuple):
    name: str
    style: str
    """A class of the page's style sheet."""
    x: Floats
    y: Floats


class Axis(NamedTuple):
    label: str = ""
    format: Callable[[float], str] = "{:.6g}".format
    logarithmic: bool = False
    from_zero: bool = True
    unit: float = 1.0
    """Ticks are round numbers of this, as of minutes on an axis of seconds."""


class Line(NamedTuple):
    name: str
    style: str
    points: str
    end: tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marks: list[float]


def plot(
    title: str, series: Sequence[Series], x: Axis, y: Axis, marks: Sequence[float] = ()
) -> Chart | None:
    """`marks` are vertical lines. There is no chart if no point can be drawn."""
    drawn = []
    for one in series:
        kept = _drawable(one.x, x) & _drawable(one.y, y)
        if kept.any():
            drawn.append(one._replace(x=one.x[kept], y=one.y[kept]))
    if not drawn:
        return None
    across = _Scale(x, np.concatenate([one.x for one in drawn]), LEFT, RIGHT, snug=True)
    upward = _Scale(y, np.concatenate([one.y for one in drawn]), BOTTOM, TOP, snug=False)
    lines = []
    for one in drawn:
        points = list(zip(across.place(one.x), upward.place(one.y), strict=True))
        text = " ".join(f"{left:g},{top:g}" for left, top in points)
        lines.append(Line(one.name, one.style, text, points[-1]))
    vertical = sorted(set(across.place(np.array(marks))))
    return Chart(title, x.label, across.ticks(), upward.ticks(), lines, vertical)


def _drawable(values: Floats, axis: Axis) -> NDArray[np.bool_]:
    return (np.abs(values) < _LARGEST) & (values > (1 / _LARGEST if axis.logarithmic else -np.inf))


class _Scale:
    """Maps values to pixels. A `snug` scale ends at the data, and another at a tick."""

    def __init__(self, axis: Axis, values: Floats, start: int, end: int, *, snug: bool) -> None:
        self._axis, self._pixels = axis, (start, end)
        low, high = self._warp(np.array([values.min(), values.max()])).tolist()
        if axis.from_zero and not axis.logarithmic:
            low = min(low, 0.0)
        if high - low <= 1e-6 * abs(high):
            low, high = (low, low + 1) if axis.logarithmic or not low else sorted((0, low))
        step = _round_step((high - low) / _TICKS)
        if axis.logarithmic:
            step = max(step, 1)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        self._range = (first * step, high if snug and not axis.logarithmic else last * step)
        ticks = step * np.arange(first, last + 1, dtype=np.float64)
        ticks = ticks[ticks <= self._range[1] + 1e-6 * step]
        self._ticks = 10**ticks if axis.logarithmic else ticks * axis.unit

    def place(self, values: Floats) -> list[float]:
        return [*np.interp(self._warp(values), self._range, self._pixels).round(1).tolist()]

    def ticks(self) -> list[tuple[float, str]]:
        labels = map(self._axis.format, self._ticks.tolist())
        return list(zip(self.place(self._ticks), labels, strict=True))

    def _warp(self, values: Floats) -> Floats:
        return np.log10(values) if self._axis.logarithmic else values / self._axis.unit


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(least, 1 / _LARGEST)))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= 0.8 * least)
