"""Closing rounds and starting epochs: the only code that changes x, ĝ or g on a live master."""

import math
import random

from ef21.common import kernels
from ef21.common.algorithm import batch_norm
from ef21.common.algorithm.outer import Course
from ef21.common.algorithm.replica import Change, Step
from ef21.common.algorithm.schedules import passes
from ef21.common.errors import Diverged, InputError, ProtocolError
from ef21.common.limits import CHECKSUM_ROUNDS, LEAST_ETA, MAX_LOCAL_STEPS
from ef21.common.payload import Terms
from ef21.common.protocol import broadcasts, buffers, courses
from ef21.server.core import vetting
from ef21.server.core.pacer import Pacer
from ef21.server.core.roster import Member, Roster
from ef21.server.core.run import Start
from ef21.server.core.updates import HeldUpdate, Spool, Updates
from ef21.v1.round_pb2 import Broadcast, Update

MAX_SKIPPED_ROUNDS = 50
"""Rounds in a row that all workers may skip. A gradient scaler needs about 16 to find its scale."""


class Rounds:
    def __init__(
        self, start: Start, roster: Roster, epochs: random.Random, spool: Spool, now: float
    ) -> None:
        self._run, self._state, self._job = start.run, start.run.state, start.run.job
        self._roster = roster
        self._epochs = epochs
        self._updates = Updates(self._state.manifest, spool, local=self._job.local)
        self.pacer = Pacer() if self._job.method.local_steps == "auto" else None
        self._expected = 0
        self.opened = now
        self.last_duration = 0.0
        self.seconds = start.record.seconds
        known = start.record.exchanges
        self.exchanges = self._state.round if known is None else known
        self.discarded_updates = start.record.discarded_updates
        self.peak_norms = start.record.peak_norms
        self.skipped_rounds = 0
        self.skippers: set[str] = set()
        """The members who skipped their batch in the last round."""

    @property
    def held(self) -> dict[str, HeldUpdate]:
        return self._updates.held

    @property
    def furthest(self) -> int:
        """The last step that the open round may reach."""
        return self._state.round + (2 * MAX_LOCAL_STEPS if self._job.local else 1)

    @property
    def course(self) -> Course:
        """Of local steps."""
        carried = self._state.carried
        known = carried.HasField("course")
        return courses.decode(carried.course) if known else Course.first(self._job.method)

    def open(self, now: float) -> None:
        self.opened = now

    def received(self, name: str) -> int:
        """The sequence number of a member's last update that is held or applied."""
        held = self._updates.held.get(name)
        return held.sequence if held else self._roster.members[name].applied

    def take(self, name: str, update: Update, now: float) -> None:
        """Hold a seated member's update, unless it is a duplicate or from a past epoch."""
        (done, epoch), sequence = self._state.history.position, update.sequence
        if update.epoch != epoch:
            self.discarded_updates += 1
            return
        if sequence <= self.received(name):
            return
        due = self._roster.members[name].applied + 1
        if sequence != due or not 0 < update.round <= self.furthest:
            raise ProtocolError(
                f"update {sequence} for round {update.round} is out of order; "
                f"update {due} for round {done + 1} was due"
            )
        needs_eta = self._job.step.recovers_gradient and not self._job.local
        if needs_eta and not LEAST_ETA <= update.eta <= 1:
            raise ProtocolError(f"an update under {self._job.step.rule} needs an η of at most 1")
        self._updates.hold(name, update, now)

    def awaited(self) -> list[str]:
        """The members whose updates the open round still needs."""
        roster, held, resting = self._roster, self.held, set(self._roster.resting)
        return [n for n in roster.active() if n not in held and roster.members[n].id not in resting]

    def recount(self) -> None:
        """Call after anything but an update has changed whom the round waits for."""
        self._expected = len(self.held) + len(self.awaited())

    def can_close(self, now: float) -> bool:
        """It takes constant time, so that a round's work is linear in the workers."""
        arrived, cluster = len(self._updates.held), self._job.cluster
        overdue = cluster.deadline is not None and now - self.opened >= cluster.deadline
        return arrived > 0 and arrived >= self._expected * (cluster.quorum if overdue else 1)

    def discard_outliers(self) -> dict[str, InputError]:
        """Retire their senders too, which the round's new epoch then makes good."""
        norms = {name: update.norms for name, update in self.held.items()}
        limit = self._job.cluster.scale_limit if len(self._roster.members) > 1 else math.inf
        refused, self.peak_norms = vetting.outliers(norms, self.peak_norms, limit)
        for name in refused:
            self._updates.discard(name)
            self._roster.move(name, "retire")
        self.discarded_updates += len(refused)
        return refused

    def close(
        self, adopted: HeldUpdate, joiners: dict[str, Member], into: Broadcast, now: float
    ) -> None:
        """Apply the held updates in the members' order, and take the step of `adopted`."""
        run, held, members = self._run, self.held, self._roster.members
        state, replica = run.state, run.replica
        weights = {name: w for name, w in self._roster.weights().items() if name in held}
        done = state.round
        into.round = number = max(done + 1, adopted.round)

        change = run.aggregator.answer(self._terms(weights, number), replica.estimate)
        if self._job.local:
            step = self._outer_step(weights, into, now)
        else:
            step = self._adopted_step(adopted, change, number)
        replica.advance(change, step)
        run.aggregator.fade()
        broadcasts.encode_change(change, into)
        broadcasts.encode_step(step, into)

        self._carry(adopted.scheduler_steps, self._merge_buffers(weights, into), into)
        self._check_health(into)
        into.absent.extend(member.id for name, member in members.items() if name not in held)
        self.last_duration = now - self.opened
        self.seconds += self.last_duration
        self.exchanges += 1
        self._roster.book_round(held, done, self.last_duration)
        if joiners or any(member.status != "active" for member in members.values()):
            self._begin_epoch(joiners, into)
        self._open_next(into, now)

    def reseat(self, joiners: dict[str, Member], into: Broadcast, now: float) -> None:
        """Start an epoch without a step, where there is no round to close."""
        into.round, carried = self._state.round, self._state.carried
        self.discarded_updates += len(self.held)
        self._carry(carried.scheduler_steps, carried.statistics_round, into)
        if self._job.local:
            into.carried.course.CopyFrom(courses.encode(self.course))
        self._begin_epoch(joiners, into)
        self._open_next(into, now)

    def require_finite(self) -> None:
        if not kernels.all_finite(list(self._run.replica.vectors().values())):
            raise Diverged("the weights are no longer finite")

    def _adopted_step(self, adopted: HeldUpdate, change: Change, number: int) -> Step:
        ramp = batch_norm.ramp(self._state.carried.statistics_round, number)
        sizes = [size * ramp for size in adopted.step_sizes]
        decays, carried = adopted.weight_decays, self._run.method.carries_step
        step = self._run.replica.plan(change, number, sizes, decays, adopted.eta, carried=carried)
        step.idle = sorted(frozenset.intersection(*(update.idle for update in self.held.values())))
        return step

    def _outer_step(self, weights: dict[str, float], into: Broadcast, now: float) -> Step:
        """The step for a round of local steps. The next one's course goes `into` the broadcast."""
        sketches = [sketch for name in weights if (sketch := self.held[name].sketch) is not None]
        course = self.course.seeing(list(weights.values()), sketches)
        step = course.step(self._state.manifest.groups)
        if self.pacer is None:
            course = course.paced(self._job.method)
        else:
            self.pacer.observe(self.held, self._roster.members, self.opened, now)
            course = self.pacer.choose(course)
            into.allowances.extend(self.pacer.allowances)
        into.carried.course.CopyFrom(courses.encode(course))
        return step

    def _terms(self, weights: dict[str, float], number: int) -> Terms:
        """A late message has faded in its sender's g_i, so it enters g as faded."""
        updates, kept = self._updates, 1 - self._job.step.fade
        for name, weight in weights.items():
            yield weight * kept ** (number - updates.held[name].round), updates.payload(name)

    def _merge_buffers(self, weights: dict[str, float], into: Broadcast) -> int:
        """Return the round that has fixed the BatchNorm statistics, or 0."""
        state, held = self._state, self.held
        fixed = state.carried.statistics_round
        if state.manifest.buffers:
            offers = [
                batch_norm.Offer(w, held[n].buffers, held[n].noise) for n, w in weights.items()
            ]
            layers, span = state.manifest.batch_norms, (state.round, into.round)
            merged, fixed = batch_norm.merge(self._job, layers, fixed, *span, offers)
            state.set_buffers(merged)
            into.buffers.extend(buffers.encode(merged))
        return fixed

    def _carry(self, scheduler_steps: int, statistics_round: int, into: Broadcast) -> None:
        if scheduler_steps or statistics_round:
            into.carried.scheduler_steps = scheduler_steps
            into.carried.statistics_round = statistics_round

    def _check_health(self, into: Broadcast) -> None:
        held = self.held
        self.skippers = {name for name, update in held.items() if update.skipped}
        self.skipped_rounds = self.skipped_rounds + 1 if len(self.skippers) == len(held) else 0
        if self.skipped_rounds >= MAX_SKIPPED_ROUNDS:
            raise Diverged(f"no worker has had a finite gradient for {MAX_SKIPPED_ROUNDS} rounds")
        # The first round catches weights that were loaded after the optimizer was made.
        due = into.round == 1 or passes(CHECKSUM_ROUNDS, self._state.round, into.round)
        if due or any(update.verify for update in held.values()):
            self.require_finite()
            into.checksum = self._state.checksum()

    def _begin_epoch(self, joiners: dict[str, Member], into: Broadcast) -> None:
        """Every g_i and g become ĝ, which makes g their mean again whoever came or went."""
        self._roster.renew(joiners, into.round)
        self._run.aggregator.rebase(self._run.replica.estimate)
        into.roster.epoch = self._epochs.randrange(1, 1 << 32)
        into.roster.members.extend(member.id for member in self._roster.members.values())

    def _open_next(self, into: Broadcast, now: float) -> None:
        self._updates.clear()
        self._roster.draw_resting(into.round)
        into.resting.extend(self._roster.resting)
        self._state.record(into)
        self.open(now)
        self.recount()
