"""Where each trained tensor lies in the flat vector x."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

Kind = TypeVar("Kind")
Gradient: TypeAlias = Sequence[Tensor]
"""One flattened float32 piece per slot. Pieces are read where autograd left them, never written."""


@dataclass(frozen=True)
class OnDemand(Sequence[Tensor]):
    """A gradient whose pieces are copies. Each is made when read, so that few exist at once."""

    sources: Sequence[Any]
    convert: Callable[[Any], Tensor]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return OnDemand(self.sources[index], self.convert)
        return self.convert(self.sources[index])


@dataclass(frozen=True)
class Slot:
    """One tensor, stored row-major at x[offset:end]. It may be a scalar, or empty."""

    name: str
    shape: tuple[int, ...]
    offset: int
    group: int = 0
    """The parameter group, which sets the step size and the weight decay."""
    embedding: bool = False
    """A lookup table: a batch gives a gradient to some of its rows only."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class Layout:
    """Slots that tile x in order, with no gaps."""

    slots: tuple[Slot, ...]

    @classmethod
    def of_shapes(cls, shapes: Iterable[Sequence[int]]) -> "Layout":
        """Lay out unnamed tensors in one parameter group."""
        slots: list[Slot] = []
        for index, shape in enumerate(shapes):
            slots.append(Slot(str(index), tuple(shape), slots[-1].end if slots else 0))
        return cls(tuple(slots))

    @cached_property
    def size(self) -> int:
        return self.slots[-1].end if self.slots else 0

    @cached_property
    def nbytes(self) -> int:
        return 4 * self.size

    def runs(self, kinds: Iterable[Kind]) -> list[tuple[Kind, slice]]:
        """Given each slot's kind, the stretches of x in which neighbours are of one kind."""
        runs: list[tuple[Kind, slice]] = []
        for slot, kind in zip(self.slots, kinds, strict=True):
            start = runs.pop()[1].start if runs and runs[-1][0] == kind else slot.offset
            runs.append((kind, slice(start, slot.end)))
        return runs

    def group_runs(self, apart: Collection[int]) -> Sequence[tuple[int | None, slice]]:
        """The runs of each parameter group, with the slots at these indices in the group None."""
        if not apart:
            return self._group_runs
        apart = set(apart)
        return self.runs(None if i in apart else slot.group for i, slot in enumerate(self.slots))

    @cached_property
    def _group_runs(self) -> list[tuple[int, slice]]:
        return self.runs(slot.group for slot in self.slots)

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        """One flattened view per slot, along the last dimension."""
        return flat.split_with_sizes([slot.size for slot in self.slots], dim=-1)
