"""A founded run, from gathering its workers through its rounds to its end."""

import random
from enum import Enum, auto

from ef21.common.algorithm import batch_norm
from ef21.common.errors import Diverged, Error
from ef21.common.machine import Machine, Transitions
from ef21.server.core import vetting
from ef21.server.core.actions import End, Save, Send
from ef21.server.core.balance.steering import Balancer
from ef21.server.core.checkpoint_policy import CheckpointPolicy
from ef21.server.core.departures import Departures
from ef21.server.core.ending import Ending
from ef21.server.core.membership import Membership
from ef21.server.core.peers import FOLLOWING, Peer, Peers, Stage
from ef21.server.core.recovery import Recovery
from ef21.server.core.roster import Roster
from ef21.server.core.rounds import Rounds
from ef21.server.core.run import RunRecord, Start
from ef21.server.core.updates import HeldUpdate, Spool
from ef21.server.core.waiting import Waiting
from ef21.v1.master_pb2 import Downstream, Finish, Upstream

_STOP_SECONDS = 5.0


class Phase(Enum):
    RECOVERING = auto()
    GATHERING = auto()
    TRAINING = auto()
    ENDING = auto()
    OVER = auto()


TRANSITIONS: Transitions[Phase] = {
    Phase.RECOVERING: {"recovered": Phase.GATHERING, "end": Phase.ENDING},
    Phase.GATHERING: {"gathered": Phase.TRAINING, "end": Phase.ENDING},
    Phase.TRAINING: {"end": Phase.ENDING},
    Phase.ENDING: {"end": Phase.ENDING, "all told": Phase.OVER},
    Phase.OVER: {"end": Phase.OVER},
}


class Training(Machine[Phase]):
    def __init__(
        self, start: Start, peers: Peers, epochs: random.Random, spool: Spool, now: float
    ) -> None:
        super().__init__(TRANSITIONS, Phase.RECOVERING if start.loaded else Phase.GATHERING)
        run, record = start.run, start.record
        self.run, self._start, self._peers = run, start, peers
        self.roster = Roster(run.job, record.members, record.resting, record.sites)
        self.rounds = Rounds(start, self.roster, epochs, spool, now)
        self.recovery = Recovery(start, self.roster, peers)
        self.checkpoints = CheckpointPolicy(start, now)
        self._membership = Membership(run, self.roster, self.rounds, peers)
        self._departures = Departures(start, self.roster, peers)
        self._waiting = Waiting(run, self.rounds, peers)
        self._balancer = Balancer(run, self.roster, peers.note) if run.job.cluster.balance else None
        self.ending: Ending | None = None
        self.started = False
        """Workers have been seated since this master began."""
        self._terms_are_new = start.loaded
        self._owes_all_sites_model = False
        self._refused: dict[int, Error] = {}
        """By id, the members that were refused while they had no connection."""
        if record.done:
            # The master died between its last checkpoint and its summary.
            self.end(End("done"))
        if not start.loaded:
            # No worker is admitted to a run that a crash could erase.
            self.checkpoints.request(barrier=True)

    @property
    def still_finished(self) -> bool:
        """A finished run stays so on the disk until workers are seated to train it further."""
        return self._start.reopened and not self.started

    def record(self) -> RunRecord:
        roster, rounds, end = self.roster, self.rounds, self.ending.end if self.ending else None
        parts = {
            "members": roster.members,
            "resting": roster.resting,
            "sites": roster.sites,
            "exited": self._departures.exited if self._departures.stopped_the_run else {},
            "all_sites_round": self._departures.all_sites_round,
            "seconds": rounds.seconds,
            "exchanges": rounds.exchanges,
            "discarded_updates": rounds.discarded_updates,
            "peak_norms": rounds.peak_norms,
            "stopped": end is not None,
            "done": end is not None and end.status == "done",
        }
        return self._start.record.model_copy(update=parts).model_copy(deep=True)

    def awaited(self) -> list[str]:
        """The workers without whom the run cannot go on."""
        if self.stage is Phase.RECOVERING:
            return self.recovery.awaited()
        if self.stage is Phase.GATHERING:
            return [peer.name for peer in self._peers.at(Stage.NEEDS_SNAPSHOT, Stage.CATCHING_UP)]
        return self.rounds.awaited()

    def receive(self, peer: Peer, kind: str | None, message: Upstream, now: float) -> None:
        if self.ending is not None:
            return
        peer.accept(kind)
        if kind == "update":
            self.rounds.take(peer.name, message.update, now)
        elif kind == "ready":
            self._membership.take_ready(peer, message.ready.round, now)
        elif kind == "leave":
            self._membership.forget(peer)
            if self._departures.has_drifted(message.leave):
                # It keeps its seat meanwhile, so the run does not end before it has the model.
                self._membership.owe_snapshot(peer, drifted=True)
            else:
                self._departures.take(peer, message.leave)
        else:
            self.recovery.take(peer, message.replayed if kind == "replayed" else None)

    def drop(self, peer: Peer, error: Error | None) -> None:
        self._peers.remove(peer)
        self._membership.disconnected(peer, error)

    def advance(self, now: float) -> None:
        """Do all that the events so far allow."""
        if self.stage is Phase.OVER:
            return
        try:
            if not self.checkpoints.holding:
                self._advance(now)
            # While no gradient is finite the run may be diverging, and the last one is better.
            healthy = self.stage is Phase.TRAINING and not self.rounds.skipped_rounds
            if self.checkpoints.is_due(now, periodic=healthy):
                self._save(now)
        except Diverged as error:
            self.diverge(error)
        if self.ending is not None and not self.checkpoints.holding and self.ending.is_over(now):
            self.move("all told")
            self._peers.order(self.ending.end)

    def tick(self, now: float) -> None:
        if self.ending is not None:
            return
        if self.stage is not Phase.RECOVERING:
            self._membership.expire(now)
        owed = "closed its optimizer" if self._complete else "finished its step"
        if self.stage is not Phase.TRAINING:
            owed = "caught up with the run, which it does between its steps"
        self._waiting.complain(self.awaited(), owed, now, absent_too=self.stage is Phase.RECOVERING)
        # After a crash the workers are there. After a stop, people may take days to start them.
        crashed = self.recovery.expected and not self._start.record.stopped
        if (self.started or crashed) and (error := self._waiting.desertion(now)):
            self.end(End("failed", error))

    def end(self, end: End, finish: Finish | None = None) -> None:
        """Save the run, then tell the workers."""
        if self.ending is not None:
            return
        # Half a replay is no state to save. The checkpoint and the workers still have it all.
        if self.stage is not Phase.RECOVERING and not self.still_finished:
            self.checkpoints.request(barrier=True)
        stopped = end.status == "stopped"
        # A stopped worker saves its state when its step ends.
        grace = self.run.job.cluster.grace
        seconds = _STOP_SECONDS + 2 * self.rounds.last_duration if stopped else grace
        self._begin_ending(end, finish or Finish(stopped=stopped), seconds)

    def diverge(self, cause: Diverged) -> None:
        """End without saving, so that a good checkpoint stays."""
        text = f"the run diverged by round {self._round + 1}: {cause}. Lower the step size"
        self.checkpoints.cancel()
        self._begin_ending(End("diverged", Diverged(text)), Finish(), 0.0)

    @property
    def _round(self) -> int:
        return self.run.state.round

    @property
    def _complete(self) -> bool:
        return self.run.job.ends_by(self._round)

    def _begin_ending(self, end: End, finish: Finish, seconds: float) -> None:
        self.move("end")
        position = self.run.state.position
        self.ending = Ending(self.roster, self._peers, position, end, finish, seconds)

    def _save(self, now: float) -> None:
        self.rounds.require_finite()
        self.checkpoints.begin(now)
        self._peers.order(Save(self.run, self.record(), self._owes_all_sites_model))
        self._owes_all_sites_model = False

    def _advance(self, now: float) -> None:
        if self.stage is Phase.RECOVERING and self.recovery.finished(now):
            self.recovery.conclude()
            self.rounds.exchanges += self.recovery.replayed_rounds
            self.move("recovered")
        if self.stage in (Phase.GATHERING, Phase.TRAINING):
            self._admit(now)
        if self.stage is Phase.GATHERING:
            self._gather(now)
        if self.stage is Phase.TRAINING and not self.checkpoints.holding:
            self._train(now)

    def _admit(self, now: float) -> None:
        for peer in self._peers.at(Stage.REGISTERED):
            if error := self._refused.pop(peer.hello.id, None):
                self._expel(peer, error)
            else:
                self._membership.admit(peer, now)
        for peer in self._peers.at(Stage.NEEDS_SNAPSHOT):
            if self.checkpoints.current:
                self._membership.send_snapshot(peer, now)
            else:
                self.checkpoints.request()

    def _gather(self, now: float) -> None:
        present = len(self._peers.at(Stage.READY, Stage.SEATED))
        needed = 1 if self.recovery.expected else self.run.job.workers
        if self._departures.together:
            self._conclude()
        elif present >= needed and not self.awaited():
            self.move("gathered")
            self.started = True
            self.rounds.open(now)
            if self._peers.at(Stage.READY) or len(self.roster.active()) < len(self.roster.members):
                self._broadcast(None, now)
            # Until the restart is on the disk, a second crash could revive the history it ends.
            self.checkpoints.request(barrier=self._start.loaded)

    def _train(self, now: float) -> None:
        self.rounds.recount()
        if not self.roster.active():
            self._without_members(now)
        elif self._complete or not self._peers.at(Stage.SEATED):
            # All links may be down at once. Closing a round now would only cost an epoch.
            return
        elif self.rounds.can_close(now):
            self._close(now)
        elif not self.rounds.held and not self.rounds.awaited():
            self._broadcast(None, now)

    def _without_members(self, now: float) -> None:
        if self._departures.together or (self._complete and not self._peers.at(*FOLLOWING)):
            self._conclude()
        elif self._peers.at(Stage.READY):
            self._broadcast(None, now)
        elif self.checkpoints.outdated:
            self.checkpoints.request()

    def _conclude(self) -> None:
        if not self._membership.mending:
            finish = self._departures.conclude()
            self.end(End("stopped" if finish.stopped else "done"), finish)

    def _close(self, now: float) -> None:
        held, members, skippers = self.rounds.held, self.roster.members, self.rounds.skippers
        self._owes_all_sites_model |= self._departures.release()
        if self._owes_all_sites_model:
            self.checkpoints.request(barrier=True)
            return
        for name, error in self.rounds.discard_outliers().items():
            if (peer := self._peers.by_name.get(name)) and peer.hello.id == members[name].id:
                self._expel(peer, error)
            else:
                self._peers.warn(f"refused {name}: {error}")
                self._refused[members[name].id] = error
        if not held:
            self._broadcast(None, now)
            return
        leader = vetting.leader(held, members, skippers)
        # A resumed run may have another step size than the updates that waited for it.
        dissenters = (
            {} if self._terms_are_new else vetting.dissenters(leader, held, members, skippers)
        )
        for name, error in dissenters.items():
            if members[name].in_step:
                self.end(End("failed", error))
                return
            if peer := self._peers.by_name.get(name):
                self._expel(peer, error)
        for name, update in held.items():
            if update.skipped_batches and not self.roster.sites[name].skipped_batches:
                self._peers.warn(f"{name} skipped a batch whose gradient was not finite")
        self._terms_are_new = False
        self._broadcast(held[leader], now)
        if self.run.state.carried.statistics_round == self._round:
            self._peers.warn(batch_norm.NOTICE)
        if self.rounds.pacer and (news := self.rounds.pacer.take_news()):
            self._peers.note(f"from step {self._round + 1}, {news}")

    def _broadcast(self, adopted: HeldUpdate | None, now: float) -> None:
        """Close the round with the step of `adopted` or, without one, only begin an epoch."""
        self._owes_all_sites_model |= self._departures.release()
        joiners, message = self._membership.seat_ready(), Downstream()
        if self._balancer is not None:
            if adopted is not None:
                self._balancer.steer(self.rounds.held, now)
            message.broadcast.allowances.extend(self._balancer.allowances)
        if checkpoint := self.checkpoints.take_news():
            message.broadcast.checkpoint.CopyFrom(checkpoint.encode())
        if adopted is None:
            self.rounds.reseat(joiners, message.broadcast, now)
        else:
            self.rounds.close(adopted, joiners, message.broadcast, now)
        self._peers.order(Send([peer.connection for peer in self._peers.at(*FOLLOWING)], message))
        for peer, error in self._membership.overflowing(message.broadcast, now).items():
            self._expel(peer, error)
        if joiners and self._round:
            self._peers.note(f"from round {self._round + 1}, seated: {', '.join(joiners)}")

    def _expel(self, peer: Peer, error: Error) -> None:
        self._peers.expel(peer, error)
        self.drop(peer, error)
