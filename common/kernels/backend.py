"""What each kind of device must be able to do. The package's functions define the arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.layout import Gradient
from ef21.common.payload import Terms, Values

NEGLIGIBLE = 2.0**-110
"""A running average below this becomes zero, well before it decays into slow subnormal numbers."""
NEGLIGIBLE_ROOT = 2.0**-48
"""The Adam-like step takes a smaller slope for zero, since its square would be negligible."""


def require_fit(fits: bool) -> None:
    """Compiled loops check no bounds, so a caller's mistake must stop here."""
    if not fits:
        raise ValueError("the sizes of a kernel's operands do not match")


class Span(NamedTuple):
    """Entries [start, end) of a residual, which begin `skip` entries into gradient `piece`."""

    start: int
    end: int
    piece: int = 0
    skip: int = 0


@dataclass(slots=True)
class Residual:
    """The vector target − estimate, left unevaluated so that a compressor can fuse its passes.

    With a `gradient`, the momentum update target = (1−η)·target + η·gradient is still owed.
    Whoever compresses the residual performs it, exactly once, before reading the target.
    """

    target: Tensor
    estimate: Tensor | None = None
    """None stands for zero."""
    gradient: Gradient | None = None
    eta: float = 1.0

    def narrowed(self, start: int, end: int) -> "Residual":
        """Views of entries [start, end), with no update owed."""
        estimate = None if self.estimate is None else self.estimate[start:end]
        return Residual(self.target[start:end], estimate)

    def spans(self) -> list[Span]:
        """The whole vector, cut where the gradient's pieces end."""
        size = self.target.shape[-1]
        if self.gradient is None:
            return [Span(0, size)]
        spans, start = [], 0
        for index, piece in enumerate(self.gradient):
            spans.append(Span(start, start + piece.shape[-1], index))
            start = spans[-1].end
        if start != size:
            raise ValueError(f"a gradient of {start} entries cannot update a vector of {size}")
        return spans


class Matrix(NamedTuple):
    """A span seen as a row-major matrix M, and its factors on the host."""

    span: Span
    left: NDArray[np.float32]
    """rank × rows."""
    right: NDArray[np.float32]
    """rank × columns."""
    coarse: bool = False
    """The factors will be rounded so coarsely that a product's operands may be bfloat16."""


class Selection(NamedTuple):
    indices: NDArray[np.uint32]
    values: NDArray[np.float32]
    cutoff: int
    """The bits of the k-th largest magnitude, or 0 if fewer were found."""


class Descent(NamedTuple):
    """x = keep·x − rate·ĝ. With `back`, x = (keep·x − back·before) − rate·ĝ."""

    at: slice
    rate: float
    keep: float
    back: float | None = None


class Adaptive(NamedTuple):
    """`kernels.adam`, whose gradient is ĝ or, with a `mix` (a, b), a·before − b·ĝ."""

    at: slice
    rate: float
    keep: float
    beta: float
    correction: float
    epsilon: float
    mix: tuple[float, float] | None = None


Move: TypeAlias = Descent | Adaptive
"""How a stretch of x steps. `before` is ĝ as it was before the broadcast."""


class Advance(NamedTuple):
    """What one broadcast does to a replica, in this order."""

    from_zero: bool
    terms: Terms
    moves: Sequence[Move]
    """In order, and apart."""
    fade: float


def needs_before(move: Move) -> bool:
    return (move.back if isinstance(move, Descent) else move.mix) is not None


class Backend(ABC):
    """Methods that read a residual also perform its momentum update, on the entries they read."""

    def advance(
        self, x: Tensor, estimate: Tensor, second_moment: Tensor | None, advance: Advance
    ) -> None:
        """Plainly, with a pass for each operation."""
        before = estimate.clone() if any(map(needs_before, advance.moves)) else estimate
        if advance.from_zero:
            estimate.zero_()
        self.add(estimate, advance.terms)
        for move in advance.moves:
            own, slope = x[move.at], estimate[move.at]
            if isinstance(move, Adaptive):
                assert second_moment is not None
                gradient = slope
                if move.mix:
                    gradient = before[move.at]
                    self.descend(gradient, slope, move.mix[1], move.mix[0])
                self.adam(own, slope, gradient, second_moment[move.at], *move[1:-1])
            elif move.back is None:
                self.descend(own, slope, move.rate, move.keep)
            else:
                self.descend(own, before[move.at], move.back, move.keep)
                self.descend(own, slope, move.rate, 1.0)
        if advance.fade:
            self.fade(estimate, advance.fade)

    @abstractmethod
    def add(self, vector: Tensor, terms: Terms) -> None: ...

    @abstractmethod
    def descend(self, x: Tensor, direction: Tensor, rate: float, keep: float) -> None: ...

    @abstractmethod
    def adam(
        self, x: Tensor, estimate: Tensor, gradient: Tensor, second_moment: Tensor, *scalars: float
    ) -> None:
        """The scalars are rate, keep, beta, correction and epsilon."""

    @abstractmethod
    def blend(self, target: Tensor, gradient: Tensor, eta: float) -> None:
        """The momentum update of one piece, of shape (size,) or (n, size)."""

    @abstractmethod
    def fade(self, vector: Tensor, share: float) -> None: ...

    @abstractmethod
    def all_finite(self, pieces: Sequence[Tensor]) -> bool: ...

    @abstractmethod
    def norms(self, pieces: Sequence[Tensor]) -> list[float]: ...

    @abstractmethod
    def squared_distance(self, target: Tensor, estimate: Tensor | None) -> float: ...

    @abstractmethod
    def read(self, residual: Residual, spans: Sequence[Span]) -> list[NDArray[np.float32]]:
        """Copy spans of the residual to the host."""

    @abstractmethod
    def quantize(self, residual: Residual, bits: int) -> Values:
        """Round a residual that owes no update to 4, 8 or 16 bits, or find its scale to be NaN."""

    @abstractmethod
    def signs(self, residual: Residual) -> Values:
        """±1 for each entry of a residual that owes no update, times their mean magnitude."""

    @abstractmethod
    def select(self, residual: Residual, k: int, threshold: int) -> Selection:
        """The k largest entries whose magnitude reaches `threshold`, or all such if fewer.

        They come in order of index, and ties go to the lower index. The threshold is given as the
        bits of a positive float32. NaN is larger than any number.
        """

    @abstractmethod
    def multiply(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        """Set each left = right·Mᵀ."""

    @abstractmethod
    def multiply_transposed(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        """Set each right = left·M. The momentum update must be done already."""
