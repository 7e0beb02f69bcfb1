"""A worker's rounds as blocking calls, and what becomes of it when one of them fails."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ef21.common.errors import Error, RunEnded, RunStopped, Unreachable
from ef21.common.methods.base import Observation
from ef21.v1.master_pb2 import Upstream
from ef21.worker.core.model import Model
from ef21.worker.core.participant import UP_TO_DATE, Holdings
from ef21.worker.storage import saved_state
from ef21.worker.transport.link import Link

log = logging.getLogger("ef21")


LoopState = dict[str, Tensor]
"""The training loop's own: its place in the data, its random state and its own optimizer."""


@dataclass(slots=True)
class _Guard:
    """Holds the turn, and hands any exception to `fail`, once, before letting go."""

    turn: "threading.RLock"
    fail: Callable[[BaseException], None]
    depth: int = 0

    def __enter__(self) -> None:
        self.turn.acquire()
        self.depth += 1

    def __exit__(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        try:
            if cause is not None and self.depth == 1:
                self.fail(cause)
        finally:
            self.depth -= 1
            self.turn.release()


class Session:
    """A round is `submit` and then `wait`, and the caller may compute between them.

    The caller's thread does all the work. While it is away, a second one keeps the link.
    """

    def __init__(
        self, link: Link, model: Model, holdings: Holdings, loop_state: Callable[[], LoopState]
    ) -> None:
        self.link, self.participant = link, link.participant
        self._model, self._loop_state = model, loop_state
        self.participant.attach(model, holdings)
        self.closed = self.interrupted = self._started = False
        self.elastic = False
        """The loop ends by the run's count of steps, so it may take fewer than the others."""
        self._horizon: int | None = None
        self._goal: int | None = None
        """The last horizon, which outlasts the loop."""
        self._guard = _Guard(threading.RLock(), self._fail)
        self._resumed = time.perf_counter()
        """When the loop began on its next update, plus the time that it has waited since."""
        self._overhead = 0.0
        """The seconds that the next update counts as compressing, beside its own."""

    @property
    def at_end(self) -> bool:
        return self._ends_by(self.participant.round)

    @property
    def behind(self) -> bool:
        """It must `wait` before its next step: a loop was cut short, or ended without its turn."""
        contributor = self.participant.contributor
        return self.interrupted or contributor.pending is not None or contributor.sequence is None

    @property
    def busy(self) -> bool:
        return self._guard.depth > 0

    def start(self, load_loop_state: Callable[[LoopState], None]) -> None:
        """Wait for a seat, first completing the round in which this worker was stopped."""
        with self._guard:
            if (home := self.link.home) and home.record:
                load_loop_state(saved_state.restore(home.folder, self.participant))
            self.link.send(self.participant.register())
            self.wait()
        self._started = True
        threading.Thread(target=self._stand_in, name="ef21-stand-in", daemon=True).start()

    def aim_at(self, horizon: int | None) -> None:
        """State the round at which a loop means to end, if it is not the job's last."""
        self._horizon, self._goal, self.elastic = horizon, horizon, True

    def end_loop(self) -> None:
        self._horizon, self.elastic = None, False

    def require_open(self) -> None:
        if self._ends_by(done := self.participant.round):
            self.close()
            raise RunEnded(f"the run has ended, after {done} rounds")
        if self.closed:
            raise RunEnded(
                f"this optimizer left the run after {done} rounds; make a new one to join again"
            )

    def submit(self, observation: Observation, message: Upstream) -> None:
        """Complete the update in `message`, and start it on its way."""
        participant, began = self.participant, time.perf_counter()
        self.require_open()
        last = self._ends_by(max(participant.round + 1, message.update.round))
        with self._guard:
            try:
                due = participant.submit(observation, message, began, last=last)
                message.update.compute_microseconds = round(1e6 * (began - self._resumed))
                compressing, self._overhead = time.perf_counter() - began + self._overhead, 0.0
                message.update.compress_microseconds = round(1e6 * compressing)
                self.link.raise_if_stopping()
                self.link.send(due)
            finally:
                participant.contributor.outbox.deliver()
        self._resumed = time.perf_counter()

    def wait(self) -> None:
        """Follow the broadcasts until this worker is due again, or the loop is at its end."""
        participant, began = self.participant, time.perf_counter()
        if self.closed:
            return
        with self._guard:
            self.interrupted = False
            self._follow(
                lambda: (
                    participant.may_contribute or (participant.stage in UP_TO_DATE and self.at_end)
                )
            )
        if self.closed and not self.at_end:
            raise RunEnded(f"the other workers ended the run, after {participant.round} rounds")
        self._resumed += time.perf_counter() - began

    def close(self, *, at_exit: bool = False) -> None:
        """Leave the run, and keep the results if there is a folder for them.

        A loop that exits or is interrupted short of its end has not finished, and can be resumed.
        """
        ends = [end for end in (self._goal, self.link.greeting.job.rounds) if end is not None]
        short = bool(ends) and self.participant.step < min(ends)
        if self.link.stopping and not self.closed and (short or not ends):
            self.abandon(RunStopped(1))
            raise RunStopped(1)
        if not self.closed:
            with self._guard:
                cut = at_exit or isinstance(sys.exception(), KeyboardInterrupt)
                unfinished = self.interrupted or (cut and short)
                self.link.send(self.participant.leave(unfinished=unfinished))
                self._follow(lambda: False)

    def abandon(self, cause: BaseException) -> None:
        """Hang up without leaving. After a stop or the loss of the master, the state is saved."""
        with self._guard:
            if self.closed:
                return
            self.closed = True
            self._model.batch_norms.release()
            if not (isinstance(cause, RunStopped | Unreachable) or self.link.stopping):
                self.link.close(cause)
                return
            try:
                if self.link.home is not None:
                    saved_state.save(self.link.home.folder, self.participant, self._loop_state())
            finally:
                self.link.close(flush=self.participant.finish is not None)

    def _fail(self, cause: BaseException) -> None:
        """Ctrl-C leaves the session open, since a notebook's user may run the loop again."""
        if self.closed:
            return
        if not (self.link.was_waiting() or isinstance(cause, Error | RunStopped)):
            self.participant.distrust()
        staying = self._started and self.participant.departure is None
        if isinstance(cause, KeyboardInterrupt) and staying:
            self.interrupted = True
            self.link.hang_up()
        else:
            self.abandon(cause)

    def _ends_by(self, number: int) -> bool:
        horizon = self._horizon
        return self.link.greeting.job.ends_by(number) or (horizon is not None and number >= horizon)

    def _follow(self, done: Callable[[], bool]) -> None:
        self.link.follow(done)
        self._model.publish()
        finish, departure = self.participant.finish, self.participant.departure
        if finish is None:
            return
        if finish.stopped and departure is None:
            log.warning("the master was stopped after round %d", self.participant.round)
            raise RunStopped(1)
        self.closed = True
        self._model.batch_norms.release()
        try:
            if home := self.link.home:
                home.keep_results(self.participant)
                # A run that is trained further would otherwise reset a frozen copy, such as an EMA.
                if (departure and departure.unfinished) or self._model.moving_frozen():
                    saved_state.save(home.folder, self.participant, self._loop_state())
                else:
                    home.folder.worker_state.unlink(missing_ok=True)
        finally:
            self.link.close()

    def _stand_in(self) -> None:
        turn = self._guard.turn
        while not self.closed:
            time.sleep(min(1.0, self.link.greeting.job.cluster.grace / 8))
            if turn.acquire(blocking=False):
                try:
                    # Whatever goes wrong here, the caller meets it at its next step.
                    with contextlib.suppress(Exception, RunStopped):
                        if not self.closed:
                            self.link.mend()
                finally:
                    turn.release()
