"""A participant's lasting link to its master: carrying its messages, and dialling again."""

import logging
import random
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ef21.common.errors import Error, RunStopped, TryAgain, Unreachable
from ef21.common.protocol import failures
from ef21.common.settings.job import Job
from ef21.v1.master_pb2 import Upstream
from ef21.worker.core.greeting import Greeting, Introduction
from ef21.worker.core.participant import Participant, Stage
from ef21.worker.storage.home import Home
from ef21.worker.transport.connection import Connection, Endpoint

log = logging.getLogger("ef21")

_FIRST_WAIT_SECONDS = 60.0
_GREETING_SECONDS = 20.0
_FLUSH_SECONDS = 10.0
_CALL_BACK_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 1.0


class Link:
    def __init__(
        self, endpoint: Endpoint, introduction: Introduction, home: Home | None = None
    ) -> None:
        self.endpoint, self.home = endpoint, home
        before = home.record if home else None
        self.greeting = Greeting(introduction, socket.gethostname(), before, random.SystemRandom())
        self.participant = Participant(self.greeting)
        self.stopping = self._waiting = self._greeted = False
        self.arrived = 0.0
        """When the last message that it has followed had arrived whole."""
        self._connection: Connection | None = None

    def join(self) -> Job:
        """Reach the master, and return the job."""
        if self._connection is None:
            self._dial()
        return self.greeting.job

    def exchange_profiles(self, profile: str) -> dict[str, str]:
        """Describe this site's data, and wait for the founders' descriptions."""
        self.send(self.participant.describe(profile))
        self.follow(lambda: self.participant.profiles is not None)
        return self.participant.profiles or {}

    def send(self, messages: Iterable[Upstream]) -> None:
        if self._connection is not None:
            self._connection.send(messages)

    def follow(self, done: Callable[[], bool]) -> None:
        """Answer the master until `done`, or until it says that the run is over."""
        participant = self.participant
        while participant.finish is None and not done():
            try:
                self._waiting = True
                connection = self._connection or self._dial()
                message, self._waiting = connection.receive(), False
                connection.send(participant.receive(message))
                connection.round, self.arrived = participant.round, connection.arrived
            except TryAgain as cause:
                self._drop(cause)

    def was_waiting(self) -> bool:
        """Whether the last exception struck in gRPC, and so left every vector whole."""
        waiting, self._waiting = self._waiting, False
        return waiting

    def mend(self) -> None:
        """Replace a broken connection as far as registering, which touches no tensor."""
        if self._connection is None or self._connection.broken:
            self._drop(TryAgain("the connection broke"))
            self.raise_if_stopping()
            self._greet(_GREETING_SECONDS)

    def hang_up(self, flush_seconds: float = 0.0) -> None:
        """End the stream but not the link. The next use dials again."""
        connection, self._connection = self._connection, None
        self.participant.disconnect()
        if connection is not None:
            connection.close(flush_seconds=flush_seconds)

    def stop(self) -> None:
        """Make the call that waits for the master raise `RunStopped`. Safe in a signal handler."""
        self.stopping = True
        if (connection := self._connection) is not None:
            connection.abort("stopped")

    def raise_if_stopping(self) -> None:
        if self.stopping:
            raise RunStopped(1)

    def close(self, error: BaseException | None = None, *, flush: bool = True) -> None:
        """Hang up, telling the master the kind of `error` so that it need not wait."""
        seconds = _FLUSH_SECONDS if flush else 0.0
        try:
            cut = self._connection is None or self._connection.broken
            if cut and not isinstance(error, Error | None) and self.participant.finish is None:
                # Ctrl-C has ended the stream, and the master would hold the seat for a while.
                self.hang_up()
                seconds = _CALL_BACK_SECONDS
                self._open(seconds)
            if error is not None:
                self.send([Upstream(failure=failures.encode_kind(error))])
            self.hang_up(seconds)
        finally:
            if self.home is not None:
                self.home.close()

    @contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            self.close(cause if isinstance(cause, Error) else None)
            raise

    def _drop(self, cause: TryAgain) -> None:
        if self._connection is not None:
            self.hang_up()
            self.raise_if_stopping()
            log.warning("lost the master at %s (%s); reconnecting", self.endpoint.address, cause)

    def _dial(self) -> Connection:
        address, wait = self.endpoint.address, self.endpoint.wait
        if wait is None:
            wait = self.greeting.job.cluster.patience if self._greeted else _FIRST_WAIT_SECONDS
        began, pause, explained = time.monotonic(), 0.02, self._greeted
        while True:
            self.raise_if_stopping()
            try:
                left = began + wait - time.monotonic()
                return self._greet(min(_GREETING_SECONDS, max(2.0, left)))
            except TryAgain as cause:
                waited = time.monotonic() - began
                if waited >= wait:
                    message = f"cannot reach the master at {address} after {wait:g} s: {cause}"
                    raise Unreachable(message) from None
                if waited >= 2 and not explained:
                    log.warning("waiting up to %g s for the master at %s: %s", wait, address, cause)
                    explained = True
            # Its own generator, since the user's random state must not depend on the network.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _open(self, silence: float) -> Connection:
        (hello,), ledger = self.participant.connect(), self.home.ledger if self.home else None
        connection = Connection(self.endpoint, silence, ledger, returning=hello.hello.returning)
        self._connection = connection
        connection.send([hello])
        return connection

    def _greet(self, seconds: float) -> Connection:
        try:
            connection = self._open(seconds)
            while self.participant.stage is Stage.GREETING:
                connection.send(self.participant.receive(connection.receive()))
            if self.home is not None:
                self.home.require_own(self.greeting.run)
        except BaseException:
            self.hang_up()
            raise
        self._greeted, grace = True, self.greeting.job.cluster.grace
        connection.book_as(self.greeting.name)
        connection.silence, connection.progress_seconds = 3 * grace, grace / 8
        return connection
