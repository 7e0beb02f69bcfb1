"""`method.local_steps = "auto"` on a live master: timing the workers, and choosing their pace."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ef21.common.algorithm import pacing
from ef21.common.algorithm.outer import Course
from ef21.common.algorithm.pacing import Pace, Timing
from ef21.common.protocol.shares import Shares, encode
from ef21.server.core.roster import Member
from ef21.server.core.updates import HeldUpdate
from ef21.v1.round_pb2 import Allowance

_NEWS = 0.3
"""The weight of one round in a running time."""
_WORTH_CHANGING = 0.98
_LEAST_SHARE, _SLOW = 0.25, 0.7
_SLOW_ROUNDS, _RECENT_ROUNDS = 3, 8
"""A worker is slow if it has kept up with under `_SLOW` of the pace in all its recent rounds.

Steps that are left out cost accuracy, so a processor that is only busy now and then is waited for.
"""
_UPLOADS_IN_AN_EXCHANGE = 2.5


@dataclass
class _Timed:
    timing: Timing
    elastic: bool
    held: float
    """How long its last update waited here for the others."""
    recent: list[float]
    """Its last rounds' times for a step."""


class Pacer:
    """It keeps nothing across a restart but the pace, which the broadcasts carry."""

    def __init__(self) -> None:
        self._timed: dict[int, _Timed] = {}
        self.allowances: list[Allowance] = []
        """Of the slow workers, who take fewer steps in a round."""
        self.reason = ""
        self._steps = self._announced = 0
        self._least_likeness = math.inf
        """Long rounds make unlike sites look alike, so a rise in the likeness is not believed."""

    def observe(
        self,
        held: Mapping[str, HeldUpdate],
        members: Mapping[str, Member],
        opened: float,
        now: float,
    ) -> None:
        active = {member.id for member in members.values() if member.status == "active"}
        for name, update in held.items():
            before = self._timed.get(member := members[name].id)
            timing = _measure(update, before, opened)
            recent = [*(before.recent if before else ()), timing.step][-_RECENT_ROUNDS:]
            # A first round includes imports and compiling, so the second replaces it.
            if before is not None and len(before.recent) > 1:
                pairs = zip(before.timing, timing, strict=True)
                timing = Timing(*(old + _NEWS * (new - old) for old, new in pairs))
            self._timed[member] = _Timed(timing, update.elastic, now - update.arrived, recent)
        self._timed = {member: timed for member, timed in self._timed.items() if member in active}

    def choose(self, course: Course) -> Course:
        if not self._timed:
            return course
        likeness = self._least_likeness = min(self._least_likeness, course.assumed_likeness)
        timing = self._joint_timing(slow := self._slow())
        best, pace = pacing.fastest(timing, likeness), course.pace
        costs = [pacing.cost(timing, each, likeness) for each in (best, pace)]
        allowed = pace.steps <= pacing.most_steps(likeness)
        if not (self.reason and allowed) or costs[0] < _WORTH_CHANGING * costs[1]:
            pace = best
        self.reason = _explain(pace, timing, likeness)
        self.allowances = [
            encode(member, Shares(batch=timing.step / step))
            for member, step in slow.items()
            if pace.steps > 1 and timing.step < step
        ]
        self._steps = pace.steps
        return replace(course, pace=pace)

    def take_news(self) -> str | None:
        """The choice and its reason, if that is the first, or far from the last that was told."""
        if self._announced / 2 < self._steps < 2 * self._announced or not self._steps:
            return None
        self._announced = self._steps
        return f"local_steps = {self._steps}: {self.reason}"

    def _slow(self) -> dict[int, float]:
        """The time for a step of each worker that should leave some out."""
        fastest = min(timed.timing.step for timed in self._timed.values())
        return {
            member: timed.timing.step
            for member, timed in self._timed.items()
            if timed.elastic
            and len(timed.recent) >= _SLOW_ROUNDS
            and _SLOW * min(timed.recent) > fastest
        }

    def _joint_timing(self, slow: Mapping[int, float]) -> Timing:
        """A step takes as long as it does the slowest worker that takes them all."""
        each = [
            timed.timing._replace(step=_LEAST_SHARE * slow[member])
            if member in slow
            else timed.timing
            for member, timed in self._timed.items()
        ]
        return Timing(*map(max, zip(*each, strict=True)))


def _measure(update: HeldUpdate, before: _Timed | None, opened: float) -> Timing:
    if before is not None and update.exchange_seconds:
        exchange = update.exchange_seconds - before.held
    else:
        busy = update.compute_seconds + update.compress_seconds
        exchange = _UPLOADS_IN_AN_EXCHANGE * (update.arrived - opened - busy)
    step = update.compute_seconds / max(update.steps, 1)
    return Timing(step, update.compress_seconds, max(exchange, 0.0))


def _explain(pace: Pace, timing: Timing, likeness: float) -> str:
    trust = pacing.trust(likeness)
    data = "alike" if trust > 2 / 3 else "partly alike" if trust > 1 / 3 else "unlike"
    step, overhead, exchange = (f"{1e3 * seconds:,.1f} ms" for seconds in timing)
    return (
        f"a step takes {step}, an exchange {exchange} and compressing for it {overhead}, and the "
        f"sites' data is {data} ({likeness:.2f}). The lag is {pace.lag}"
    )
