"""Drives a participant over a link: each call returns once the master has answered it."""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ef21.common import tensor_files
from ef21.common.errors import Error, RunEnded, RunStopped, TryAgain, Unreachable
from ef21.common.methods.base import Observation
from ef21.common.settings.resolve import as_toml
from ef21.v1.master_pb2 import Upstream
from ef21.v1.round_pb2 import Update
from ef21.worker import saved_state
from ef21.worker.binding import Binding
from ef21.worker.connection import Connection
from ef21.worker.link import Link
from ef21.worker.loop_position import LoopPosition
from ef21.worker.participant import Participant
from ef21.worker.reporting import Reporter

log = logging.getLogger("ef21")


@dataclass(frozen=True)
class Site:
    """What a worker tells the master of its data."""

    samples: int = 0
    digest: str = ""
    agreement: str = ""


class Session:
    def __init__(self, link: Link, binding: Binding, site: Site, loop: LoopPosition) -> None:
        self._link = link
        self._site = site
        self._loop = loop
        self.job = link.job
        place = zlib.crc32((site.digest or link.hello.name).encode())
        seed = self.job.seed + 1 + (place if link.index is None else link.index)
        self.participant = Participant(link.hello.id, self.job, binding, seed)
        self.reporter = Reporter()
        self.last_round = self.job.rounds
        """Where the loop means to end, if that is known."""
        self.closed = False
        self._registered_on: Connection | None = None
        self._resumed = self._flushed = time.perf_counter()

    @property
    def at_end(self) -> bool:
        return self.last_round is not None and self.participant.round >= self.last_round

    def start(self) -> None:
        """Wait for a seat, first completing the round in which this worker was stopped."""
        with self._guard():
            if self._link.hello.returning and self._link.folder is not None:
                self._loop.load_state(saved_state.restore(self._link.folder, self.participant))
            self._await_turn()

    def await_turn(self) -> None:
        """A loop that met its `last_round` while resting is not due as soon as it goes on."""
        if not self.closed:
            with self._guard():
                self._await_turn()

    def step(self, observation: Observation, proposal: Update) -> None:
        """Play one round: contribute, then follow the broadcasts until this worker is due again."""
        participant, number = self.participant, self.participant.round
        began = time.perf_counter()
        if self.closed or participant.round == self.job.rounds:
            self.close()
            raise RunEnded(f"the run has ended, after {participant.round} rounds")
        proposal.compute_microseconds = round(1e6 * (began - self._resumed))
        with self._guard():
            # A roster without a step discards the update, so what it held is sent again.
            while participant.round == number:
                message = Upstream(update=proposal)
                participant.contribute(
                    observation, message.update, last=number + 1 == self.last_round
                )
                now = time.perf_counter()
                message.update.compress_microseconds = round(1e6 * (now - began))
                self._link.raise_if_stopping()
                self._send([*self.reporter.due(number, now), message])
                self._await_turn()
                observation = replace(observation, gradient=None)
        if began - self._flushed > 1:
            self._flushed = began
            self._link.flush_ledger()

    def close(self) -> None:
        """Leave the run, and keep the results if there is a folder for them."""
        if self.closed:
            return
        participant = self.participant
        with self._guard():
            self._send(self.reporter.take())
            self._send(participant.leave())
            self._follow(lambda: False)

    def abandon(self, cause: BaseException) -> None:
        """Hang up without leaving. After a stop or the loss of the master, the state is saved."""
        if self.closed:
            return
        self.closed = True
        if isinstance(cause, RunStopped | Unreachable):
            self._save_state()
            self._link.close(flush=self.participant.finish is not None)
        else:
            # The text of a user's exception may quote the site's data.
            error = cause if isinstance(cause, Error) else Error(type(cause).__name__)
            self._link.close(error)

    def export(self, path: Path) -> None:
        binding = self.participant.binding
        frozen = {spec.name: binding.tensor(spec.name) for spec in binding.manifest.frozen}
        tensor_files.write_model(path, self.participant.state, self._site.agreement, frozen)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            self.abandon(cause)
            raise

    def _await_turn(self) -> None:
        participant = self.participant

        def due() -> bool:
            return participant.may_contribute or (self.at_end and participant.up_to_date)

        self._follow(due)
        participant.binding.publish()
        if self.closed and not self.at_end:
            raise RunEnded(f"the other workers ended the run, after {participant.round} rounds")
        self._resumed = time.perf_counter()

    def _follow(self, done: Callable[[], bool]) -> None:
        """Answer the master until `done`, or until it says that the run is over."""
        participant = self.participant
        while participant.finish is None and not done():
            try:
                connection = self._connect()
                connection.send(participant.receive(connection.receive()))
                connection.round = participant.round
            except TryAgain as cause:
                self._registered_on = None
                self._link.hello.returning = participant.admitted
                self._link.drop(cause)
        if participant.finish is not None:
            self._conclude(stopped=participant.finish.stopped)

    def _connect(self) -> Connection:
        connection = self._link.connection
        if connection is not self._registered_on:
            register = self.participant.register()
            site = self._site
            register.samples, register.shard = site.samples, site.digest
            register.agreement = site.agreement
            connection.send([Upstream(register=register)])
            self._registered_on = connection
        return connection

    def _send(self, messages: Iterable[Upstream]) -> None:
        if self._registered_on is not None:
            self._registered_on.send(messages)

    def _conclude(self, *, stopped: bool) -> None:
        self.participant.binding.publish()
        if stopped and not self.participant.leaving:
            log.warning("the master was stopped after round %d", self.participant.round)
            raise RunStopped(1)
        self.closed = True
        try:
            if (folder := self._link.folder) is not None:
                if self._link.keeps_results:
                    folder.write_job(as_toml(self.job))
                    self.export(folder.model)
                folder.worker_state.unlink(missing_ok=True)
        finally:
            self._link.close()

    def _save_state(self) -> None:
        link, participant = self._link, self.participant
        if link.folder is None or link.run is None or not participant.sound:
            return
        record = saved_state.WorkerRecord(
            run=link.run,
            id=participant.id,
            name=link.hello.name,
            index=link.index,
            sequence=participant.sequence,
            uplink=self.job.method.uplink,
        )
        saved_state.save(link.folder, record, participant, self._loop.state())
