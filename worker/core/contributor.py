"""A worker's updates: making each, holding it until it is applied, and making good a lost one."""

import torch

from ef21.common.algorithm.buffers import BUFFER_ROUNDS
from ef21.common.algorithm.schedules import passes
from ef21.common.algorithm.sender import Sender, uplink_for
from ef21.common.methods.base import Observation
from ef21.common.methods.channel import Outbox
from ef21.common.protocol import buffers, shares, vectors
from ef21.common.settings.job import Job
from ef21.v1.master_pb2 import Upstream
from ef21.v1.round_pb2 import Broadcast, Update
from ef21.worker.core.follower import Follower

ERROR_ROUNDS = 50
"""How often the compression error is measured."""


class Contributor:
    def __init__(self, member: int, job: Job, follower: Follower, seed: int) -> None:
        """`job` holds this worker's own uplink and value bits."""
        self._member, self._state, self._model = member, follower.state, follower.model
        layout, x = self._state.manifest.layout, self._model.x
        self.job = job
        self.outbox = Outbox(uplink_for(job, layout, seed), patient=True)
        self.sender = Sender(job, layout, lambda: torch.zeros_like(x), self.outbox)
        self.sequence: int | None = None
        """How many updates it has made in this epoch, or None if its g_i predates the epoch."""
        self.pending: Update | None = None
        """The update that g_i holds and no broadcast has confirmed yet."""
        self.batch_share = 1.0
        self._last: tuple[Observation, Update, bool] | None = None
        self._last_after = 0
        """What it has contributed to the open round, and the round that this follows."""

    @property
    def owes_again(self) -> bool:
        """Its last update was discarded, and the round that it was for is still open."""
        unplayed = self._last is not None and self._last_after == self._state.round
        return unplayed and self.pending is None

    def contribute(self, observation: Observation, update: Update, *, last: bool) -> None:
        """Complete `update`, which becomes the pending one. Then call `outbox.deliver`."""
        self.sender.keep(update.idle)
        self._make(observation, update, last=last)
        self._last = Observation(None, observation.eta, observation.step_size), update, last
        self._last_after = self._state.round

    def again(self) -> Upstream:
        """Send anew what the discarded update held. Its gradient is already in the momentum."""
        assert self._last is not None
        observation, discarded, last = self._last
        message = Upstream(update=discarded)
        message.update.ClearField("vector")
        message.update.ClearField("buffers")
        self._make(observation, message.update, last=last)
        self.outbox.deliver()
        return message

    def follow(self, broadcast: Broadcast) -> None:
        """Do to g_i what this broadcast has just done to ĝ."""
        if broadcast.HasField("step"):
            self._last = None
            self.sender.fade()
            if self._member not in broadcast.absent:
                self.pending = None
                self.sender.put_back(broadcast.step.idle)
        if broadcast.HasField("roster"):
            pending, size = self.pending, self._state.manifest.layout.size
            discarded = vectors.decode(pending.vector, size) if pending else ()
            self.sender.method.rebase(self._state.replica.estimate, discarded)
            self.resume(0, None)
        self.batch_share, self.outbox.compressor.share = shares.decode(broadcast, self._member)

    def resume(self, sequence: int | None, pending: Update | None) -> None:
        self.sequence, self.pending = sequence, pending

    def _make(self, observation: Observation, update: Update, *, last: bool) -> None:
        assert self.pending is None
        assert self.sequence is not None, "g_i predates the epoch"
        (done, epoch), outbox, shared = self._state.position, self.outbox, self._state.extras
        number = max(update.round, done + 1)
        outbox.measure = measure = passes(ERROR_ROUNDS, done - 1, number - 1)
        self.sender.send(observation, done)
        vectors.encode(outbox.take(), update.vector)
        if measure and outbox.error is not None:
            update.compression_error = outbox.error
        if update.skipped:
            self._model.mend_buffers(shared)
        if last or passes(BUFFER_ROUNDS, done, number):
            changed = self._model.changed_buffers(shared)
            update.buffers.extend(buffers.encode(changed, self._model.batch_norms.noise()))
        update.epoch, update.sequence, update.round = epoch, self.sequence + 1, number
        self.resume(update.sequence, update)
