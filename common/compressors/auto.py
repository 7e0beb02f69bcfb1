"""The default: a compressor for each tensor, with rank spent where the error is."""

import math
from dataclasses import replace

from torch import Tensor

from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.lowrank import Factorizer, matrix_shape, useful_rank
from ef21.common.compressors.ranks import RankBudget
from ef21.common.compressors.topk import TopK
from ef21.common.layout import Layout, Slot
from ef21.common.payload import Part, Payload

_BASE_RANK = 4.5
_CONVOLUTIONAL_RANK = 6
"""Every position of an image adds to a gradient, which therefore has more directions."""
_ADAPTIVE_RANK = 36
"""An Adam-like step gives weak directions as much weight as strong ones, so it needs more."""
_BASE_WIDTH = 256
"""Beyond this many rows and columns, the rank grows with the square root of the shorter side."""
_MOST_GROWTH = 3
"""How many times its usual rank a matrix may get from the others."""
_SMALL = 1024
"""A tensor of at most this many entries goes dense."""
_SMALL_TABLE = 1 << 14
_LARGE_VECTOR = 1 << 16
_DENSITY = "2%"


def _base_rank(setup: Setup) -> float:
    if setup.adaptive_step:
        return _ADAPTIVE_RANK
    convolutional = any(len(slot.shape) > 2 for slot in setup.layout.slots)
    return _CONVOLUTIONAL_RANK if convolutional else _BASE_RANK


def _choose(slot: Slot, base_rank: float, *, linear: bool, adaptive_step: bool) -> float | str:
    """A rank, 0 for dense, or Top-K's argument."""
    if slot.size <= _SMALL:
        return 0
    growth = math.sqrt(max(min(matrix_shape(slot)) / _BASE_WIDTH, 1))
    rank = min(base_rank * growth, useful_rank(slot))
    if slot.embedding and adaptive_step:
        # Factors pay for every row, and Top-K for the rows in use, up to about the same bytes.
        count = max(round(max(rank, 1) * sum(matrix_shape(slot)) / 2), _SMALL_TABLE // 4)
        return str(count) if slot.size > _SMALL_TABLE else 0
    return _DENSITY if linear or (not rank and slot.size > _LARGE_VECTOR) else rank


class Auto(Factorizer):
    """Low rank for a network's matrices, Top-K for a linear model's, and small tensors dense.

    An Adam-like step rescales each weight, so errors in different tensors cannot be compared, and
    the ranks stay fixed. It also magnifies the noise that a single power step keeps feeding to a
    row with no gradient, which a second one lets die out.
    """

    def __init__(self, setup: Setup) -> None:
        setup.refuse_argument()
        slots, adaptive = setup.layout.slots, setup.adaptive_step
        linear = sum(min(matrix_shape(slot)) > 1 for slot in slots) <= 1
        base_rank, bits = _base_rank(setup), setup.value_bits or self.default_value_bits
        self._sparsifiers: dict[int, TopK] = {}
        usual: dict[int, float] = {}
        for index, slot in enumerate(slots):
            choice = _choose(slot, base_rank, linear=linear, adaptive_step=adaptive)
            if isinstance(choice, str):
                self._sparsifiers[index] = TopK(Setup(Layout.of_shapes([slot.shape]), choice, bits))
            else:
                usual[index] = choice
        growth = 1 if adaptive else _MOST_GROWTH
        most = {i: min(round(growth * rank), useful_rank(slots[i])) for i, rank in usual.items()}
        super().__init__(setup, most, power_steps=2 if adaptive else 1)
        self._budget = None
        if not adaptive and (factored := [i for i in usual if most[i]]):
            costs = [sum(matrix_shape(slots[i])) for i in factored]
            self._budget = RankBudget(
                costs, [usual[i] for i in factored], [most[i] for i in factored]
            )

    def compress(self, residual: Residual) -> Payload:
        parts: list[Part] = []
        for index, sparsifier in self._sparsifiers.items():
            slot = self.layout.slots[index]
            sparsifier.share = self.share
            alone = residual.narrowed(slot.offset, slot.end)
            if residual.gradient is not None:
                alone.gradient, alone.eta = [residual.gradient[index]], residual.eta
            parts += [replace(part, offset=slot.offset) for part in sparsifier.compress(alone)]
        parts += super().compress(residual)
        if self._budget:
            self._budget.observe(self._in_use())
        return tuple(parts)

    def state(self) -> dict[str, Tensor]:
        return super().state() | (self._budget.state() if self._budget else {})

    def load_state(self, state: dict[str, Tensor]) -> None:
        super().load_state(state)
        if self._budget:
            self._budget.load_state(state)

    def _ranks(self) -> list[int]:
        return self._budget.ranks if self._budget else super()._ranks()
