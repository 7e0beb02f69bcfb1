"""For each tensor, Top-K or low rank: whichever takes more of the residual for the same bytes."""

import bisect
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual, Setup
from ef21.common.compressors.lowrank import Factorizer, matrix_shape, useful_rank
from ef21.common.compressors.topk import TopK
from ef21.common.kernels.backend import Span
from ef21.common.layout import Layout, Slot
from ef21.common.payload import Factors, Part, Payload

_SMALL = 1024
"""A tensor of at most this many entries goes dense."""
_ENTRIES_FOR_A_SIDE = 200
"""A large matrix has the budget of this many entries for each of its rows and columns."""
_SPARSE_BITS, _FACTOR_BITS = 2, 4
_CODED_BITS = {2: 2.2, 4: 3.6}
"""What such values take once coded."""
_CLEAR_LOSS, _MOST_REST = 0.8, 15


class Best(Compressor):
    """`best:B` spends about B bits on each entry, and fewer on a large matrix's."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        bits = setup.number("the bits to spend on each entry")
        self._dense_bits = setup.value_bits or _FACTOR_BITS
        slots = setup.layout.slots
        self._small = [Span(slot.offset, slot.end) for slot in slots if slot.size <= _SMALL]
        self._contests = {
            index: _Contest(slot, bits, setup)
            for index, slot in enumerate(slots)
            if slot.size > _SMALL
        }

    def compress(self, residual: Residual) -> Payload:
        toolkit.update_momentum(residual)
        parts: list[Part] = []
        copies = kernels.backend_for(residual.target).read(residual, self._small)
        for span, numbers in zip(self._small, copies, strict=True):
            parts += toolkit.dense_payload(numbers, self._dense_bits, span.start)
        for index, contest in self._contests.items():
            slot = self.layout.slots[index]
            winner = contest.hold(residual.narrowed(slot.offset, slot.end), self.share)
            parts += [replace(part, offset=slot.offset) for part in winner]
        return tuple(parts)

    def state(self) -> dict[str, Tensor]:
        each = ((index, contest.state()) for index, contest in self._contests.items())
        return {f"{index}.{key}": value for index, state in each for key, value in state.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        for index, contest in self._contests.items():
            contest.load_state({key: state[f"{index}.{key}"] for key in contest.state()})


class _Contest:
    """One tensor's candidates. One that keeps losing clearly rests ever longer, to spare time."""

    def __init__(self, slot: Slot, bits: float, setup: Setup) -> None:
        sides = sum(matrix_shape(slot))
        budget = bits * min(slot.size, _ENTRIES_FOR_A_SIDE * sides)
        alone = replace(setup, layout=Layout.of_shapes([slot.shape]))
        sparse_bits, factor_bits = (setup.value_bits or b for b in (_SPARSE_BITS, _FACTOR_BITS))
        count = _affordable(budget, slot.size, _CODED_BITS.get(sparse_bits, sparse_bits))
        self._candidates: list[Compressor] = [
            TopK(replace(alone, argument=str(count), value_bits=sparse_bits))
        ]
        rank = round(budget / sides / _CODED_BITS.get(factor_bits, factor_bits))
        if rank := min(rank, useful_rank(slot)):
            factorizer = Factorizer(replace(alone, value_bits=factor_bits), {0: rank}, 2)
            self._candidates.append(factorizer)
        self._rests, self._last_rests = [0, 0], [0, 0]

    def hold(self, residual: Residual, share: float) -> Payload:
        entries: dict[int, Payload] = {}
        for place, candidate in enumerate(self._candidates):
            if self._rests[place]:
                self._rests[place] -= 1
            else:
                candidate.share = share
                entries[place] = candidate.compress(residual)
        if len(entries) == 1:
            return entries.popitem()[1]
        energies = {place: sum(map(_energy, payload)) for place, payload in entries.items()}
        loser, winner = sorted(energies, key=energies.__getitem__)
        clear = energies[loser] < _CLEAR_LOSS * energies[winner]
        self._rests[loser] = min(2 * self._last_rests[loser] + 1, _MOST_REST) if clear else 0
        self._last_rests = list(self._rests)
        return entries[winner]

    def state(self) -> dict[str, Tensor]:
        rests = torch.tensor([self._rests, self._last_rests], device="cpu")
        return self._candidates[-1].state() | {"rests": rests}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._candidates[-1].load_state(state)
        self._rests, self._last_rests = state["rests"].tolist()


def _affordable(budget: float, size: int, value_bits: float) -> int:
    """How many entries fit, if each also takes log₂(e·size / K) bits for its place."""
    counts = range(1, size + 1)
    fitting = bisect.bisect(
        counts, budget, key=lambda k: k * (value_bits + math.log2(math.e * size / k))
    )
    return max(fitting, 1)


def _energy(part: Part) -> float:
    """‖c‖², which is what either candidate's c takes off the residual's, but for rounding."""
    codes = part.values.codes.astype(np.float64)
    if isinstance(part, Factors):
        left, right = (f.reshape(part.rank, -1) for f in np.split(codes, [part.rank * part.rows]))
        return float(((left @ left.T) * (right @ right.T)).sum()) * part.values.scale**2
    return float(np.square(codes).sum()) * part.values.scale**2
