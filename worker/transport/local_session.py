"""A session whose rounds span several steps, and travel while the loop takes the next ones."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from ef21.common.errors import RunEnded
from ef21.common.methods.base import Observation
from ef21.v1.master_pb2 import Upstream
from ef21.v1.round_pb2 import Update
from ef21.worker.core.follower import Weights
from ef21.worker.core.local_rounds import LocalRounds
from ef21.worker.transport.session import Session

log = logging.getLogger("ef21")

_EDITED = (
    "%s was changed after the last step, so closing the optimizer puts the shared weights back; "
    "to end with other weights, load them after close()"
)


class LocalSession(Session):
    """The caller moves the model itself, and reports each step to `after_step`."""

    _sent: float | None = None
    _exchange_seconds = 0.0

    @cached_property
    def rounds(self) -> LocalRounds:
        assert self.participant.local is not None
        return self.participant.local

    @property
    def behind(self) -> bool:
        return self.interrupted or (self.rounds.place.away is None and super().behind)

    def after_step(self, facts: Update) -> None:
        """`facts` has the step's norms, whether it was skipped, and the scheduler's count."""
        with self._guard:
            self.rounds.count(facts, self._end, elastic=self.elastic)
            self._do_what_is_due()
            self.link.raise_if_stopping()

    def wait(self) -> None:
        """As after a stop or a pause: catch up, and do whatever has fallen due meanwhile."""
        super().wait()
        with self._guard:
            self._do_what_is_due()

    def close(self, *, at_exit: bool = False) -> None:
        """Send the steps that are left, and end with x in the model."""
        if not (self.closed or self.interrupted or self.link.stopping):
            # What a loop does after every step is part of its training, and loading is not.
            if (name := self._model.edited()) and not self.rounds.place.edits:
                log.warning(_EDITED, name)
                self.rounds.drop_steps()
            try:
                with suppress(RunEnded), self._guard:
                    self._flush()
            except KeyboardInterrupt as cause:
                self.abandon(cause)
                raise
        super().close(at_exit=at_exit)

    @property
    def _end(self) -> int | None:
        ends = (self._horizon, self.link.greeting.job.rounds)
        return min((end for end in ends if end is not None), default=None)

    def _follow(self, done: Callable[[], bool]) -> None:
        super()._follow(done)
        if self.closed and self.participant.follower.stage is Weights.SOUND:
            self.rounds.drop_steps()

    def _do_what_is_due(self) -> None:
        rounds = self.rounds
        if rounds.rejoin_due:
            self._take_broadcast()
        if self._ends_by(rounds.step):
            self._flush()
        elif rounds.update_due(self._end):
            self._send_update()
            if rounds.rejoin_due:
                self._take_broadcast()
        self.participant.follower.follow_batch_norms(rounds.step)

    def _flush(self) -> None:
        """Send whatever has been taken, if the run still wants it, and put x in the model."""
        rounds = self.rounds
        if rounds.place.away or self.behind:
            self._take_broadcast()
        if rounds.place.taken and not (self.closed or self.at_end):
            self._send_update()
            self._take_broadcast()
        rounds.drop_steps()

    def _send_update(self) -> None:
        message = Upstream()
        with self._as_overhead():
            self.rounds.leave(update := message.update)
        update.elastic = self.elastic
        update.exchange_microseconds = round(1e6 * self._exchange_seconds)
        self.submit(Observation(None, 1.0, 0.0), message)
        self._sent = time.perf_counter()

    def _take_broadcast(self) -> None:
        with self._as_overhead():
            super().wait()
            self.rounds.rejoin()
        sent, self._sent = self._sent, None
        self._exchange_seconds = 0.0 if sent is None else max(self.link.arrived - sent, 0.0)

    @contextmanager
    def _as_overhead(self) -> Iterator[None]:
        """Keep a block out of the steps' time. What it does not wait for is the round's cost."""
        resumed, began, used = self._resumed, time.perf_counter(), time.thread_time()
        yield
        self._resumed = resumed + time.perf_counter() - began
        self._overhead += time.thread_time() - used
