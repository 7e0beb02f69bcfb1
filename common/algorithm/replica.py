"""The state that the master and every worker hold with the same bits, and the step rules."""

from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import c_float
from dataclasses import dataclass

import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.kernels.backend import Adaptive, Advance, Descent, Move
from ef21.common.layout import Layout
from ef21.common.payload import Payload
from ef21.common.settings.job import StepSettings


@dataclass(slots=True)
class Change:
    """A change in ĝ: each payload times its weight, added in order."""

    terms: tuple[tuple[float, Payload], ...] = ()
    from_zero: bool = False
    """ĝ is cleared first."""


@dataclass(slots=True)
class Step:
    """The scalars of x = keep·x − rate·direction, one of each per parameter group.

    The master computes them once and they travel as float32, because `pow` and a norm's sum
    round differently from one machine to the next.
    """

    rates: tuple[float, ...]
    keeps: tuple[float, ...]
    correction: float = 0.0
    """1 / (1 − βᵗ), under `adamw`."""
    eta: float = 0.0
    """The weight that the round's gradient has in ĝ, under the rules that recover it from there."""
    idle: Sequence[int] = ()
    """The slots that stand still, because no worker had a gradient for them."""
    fade: float | None = None
    """Takes the place of the job's."""


class Replica:
    """x, the broadcast estimate ĝ and the step rule's state."""

    def __init__(self, layout: Layout, settings: StepSettings, x: Tensor) -> None:
        self.layout = layout
        self.settings = settings
        self._x = x
        self._estimate = torch.zeros_like(x)
        self._more: dict[str, Tensor] = {}
        if settings.adaptive:
            self._more["second_moment"] = torch.zeros_like(x)
        if settings.rule == "adam":
            self._more["step_counts"] = x.new_zeros(len(layout.slots))

    @property
    def x(self) -> Tensor:
        return self.vectors()["x"]

    @property
    def estimate(self) -> Tensor:
        return self.vectors()["estimate"]

    def vectors(self) -> dict[str, Tensor]:
        """The whole state, by the names it has on the wire and on disk."""
        return {"x": self._x, "estimate": self._estimate, **self._more}

    def plan(
        self,
        change: Change,
        number: int,
        sizes: list[float],
        decays: list[float],
        eta: float,
        *,
        carried: bool = False,
    ) -> Step:
        """Fix the scalars of step `number`, counted from 1, which `change` comes with.

        Weight decay is decoupled under every rule. With `carried`, ĝ already holds the step size.
        """
        rates, rule = [1.0] * len(sizes) if carried else sizes, self.settings.rule
        if rule == "normalized":
            norm = kernels.norm(_changed(self.estimate.clone(), change))
            rates = [rate / norm if norm > 1e-30 else 0.0 for rate in rates]
        keeps = [1 - size * decay for size, decay in zip(sizes, decays, strict=True)]
        step = Step(tuple(map(as_sent, rates)), tuple(keeps))
        if rule == "adamw":
            step.correction = 1 / (1 - self.settings.beta**number)
        elif self.settings.recovers_gradient:
            step.eta = as_sent(eta)
        return step

    def advance(self, change: Change, step: Step | None) -> None:
        """Add a broadcast's change to ĝ, and take its step. round.proto states each rule."""
        if step is None:
            _changed(self._estimate, change)
            return
        share = self.settings.fade if step.fade is None else step.fade
        advance = Advance(change.from_zero, change.terms, self._moves(step), share)
        kernels.advance(self._x, self._estimate, self._more.get("second_moment"), advance)

    def _moves(self, step: Step) -> list[Move]:
        settings, spans = self.settings, self._spans(step)
        match settings.rule:
            case "nesterov":
                # Along η·s + (1−η)·ĝ, which is (2−η)·ĝ less what remains of the ĝ before.
                ahead, remains = 2 - step.eta, self._remains(step)
                return [
                    Descent(at, rate * ahead, keep, -rate * remains) for at, rate, keep in spans
                ]
            case "adam":
                return list(self._adam(step))
            case "adamw":
                scalars = settings.beta, step.correction, settings.epsilon
                return [Adaptive(*span, *scalars) for span in spans]
            case _:
                return [Descent(*span) for span in spans]

    def _adam(self, step: Step) -> Iterator[Adaptive]:
        """torch's Adam, with ĝ as its first moment, and s = (ĝ − what remains of the last) / η."""
        stored, settings, idle = self._more["step_counts"], self.settings, set(step.idle)
        counts = [int(count) + (index not in idle) for index, count in enumerate(stored.tolist())]
        stored.copy_(stored.new_tensor(counts))
        mix = -self._remains(step) / step.eta, -1 / step.eta
        kinds = [
            None if index in idle else (slot.group, counts[index])
            for index, slot in enumerate(self.layout.slots)
        ]
        for kind, at in self.layout.runs(kinds):
            if kind is not None:
                group, count = kind
                rate, keep = (
                    step.rates[group] / (1 - _power(1 - step.eta, count)),
                    step.keeps[group],
                )
                correction = 1 / (1 - _power(as_sent(settings.beta), count))
                yield Adaptive(at, rate, keep, settings.beta, correction, settings.epsilon, mix)

    def _remains(self, step: Step) -> float:
        """The weight that ĝ as it stands, faded, would have in the next ĝ without compression."""
        if step.fade is not None:
            return 1.0
        return (1 - step.eta) / (1 - as_sent(self.settings.fade))

    def _spans(self, step: Step) -> Iterator[tuple[slice, float, float]]:
        """Each stretch of x, with its rate and its keep."""
        for group, at in self.layout.group_runs(step.idle):
            yield ((at, 0.0, 1.0) if group is None else (at, step.rates[group], step.keeps[group]))


class PatientReplica(Replica):
    """The master's, which makes its passes while the broadcast is already on its way.

    It puts them off until `finish_step`, or until any of its vectors is asked for.
    """

    def __init__(self, layout: Layout, settings: StepSettings, x: Tensor) -> None:
        super().__init__(layout, settings, x)
        self._owed: deque[tuple[Change, Step | None]] = deque()

    def vectors(self) -> dict[str, Tensor]:
        self.finish_step()
        return super().vectors()

    def advance(self, change: Change, step: Step | None) -> None:
        self._owed.append((change, step))

    def finish_step(self) -> None:
        while self._owed:
            super().advance(*self._owed.popleft())


def as_sent(number: float) -> float:
    """Rounded to float32, as a scalar travels."""
    return c_float(number).value


def fade(estimate: Tensor, settings: StepSettings) -> None:
    """Shrink ĝ, g or a g_i by `step.fade`. Whoever holds one does so once for each step.

    Where gradients stop, v decays by 1 − η a round. An estimate that stood still would keep
    whatever is too small to be sent, and the Adam-like step would blow that up to full size.
    """
    if settings.fade:
        kernels.fade(estimate, settings.fade)


def _changed(estimate: Tensor, change: Change) -> Tensor:
    if change.from_zero:
        estimate.zero_()
    kernels.add_terms(estimate, change.terms)
    return estimate


def _power(base: float, exponent: int) -> float:
    """By products alone, which every machine rounds alike."""
    result = 1.0
    for bit in f"{exponent:b}":
        result = result * result * (base if bit == "1" else 1)
    return result
