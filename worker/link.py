"""A worker's lasting link to its master: dialling, greeting, and dialling again."""

import json
import logging
import random
import secrets
import time
from pathlib import Path

from ef21.common.errors import Error, InputError, ProtocolError, RunStopped, TryAgain, Unreachable
from ef21.common.ledger import Ledger
from ef21.common.limits import PROTOCOL_VERSION
from ef21.common.names import check_name
from ef21.common.run_folder import RunFolder
from ef21.common.settings.choices import Choices, split_local
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import amend, check_uplink, validate
from ef21.common.wire import failures
from ef21.v1.master_pb2 import Downstream, Hello, Profile, Upstream, Welcome
from ef21.worker import saved_state
from ef21.worker.connection import Connection, Endpoint

log = logging.getLogger("ef21")

FIRST_WAIT_SECONDS = 60.0
_GREETING_SECONDS = 20.0
_FLUSH_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 1.0


class Link:
    """Who a worker is, where its master is, and the connection between them."""

    def __init__(
        self,
        endpoint: Endpoint,
        choices: Choices,
        *,
        name: str | None = None,
        suggested_name: str = "",
        index: int | None = None,
        wants_index: bool = False,
        built_in: bool = False,
        wait: float | None = None,
        out: Path | None = None,
        state_folder: Path | None = None,
    ) -> None:
        """`out` keeps a ledger, the state and the model. `state_folder` keeps the state alone."""
        check_uplink(validate(choices))
        if name is not None:
            check_name(name, "a worker's name")
        if index is not None and not 0 <= index < 1 << 31:
            raise InputError(f"a worker's index counts from 0, so it cannot be {index}")
        self._endpoint = endpoint
        self._wait = wait
        self._local, shared = split_local(choices)
        self.hello = Hello(
            protocol=PROTOCOL_VERSION,
            id=1 + secrets.randbelow((1 << 32) - 1),
            name=name or suggested_name,
            name_is_free=name is None,
            index=index,
            wants_index=wants_index,
            built_in=built_in,
            settings=json.dumps(shared),
        )
        self.run: int | None = None
        self.stopping = False
        self.job = Job()
        """Once greeted, the run's job with this worker's own local keys."""
        self._greeted = False
        self._profile: str | None = None
        self._connection: Connection | None = None
        kept = out or state_folder
        self.folder = RunFolder.claim(kept) if kept else None
        self.keeps_results = out is not None
        self._ledger: Ledger | None = None
        if self.folder is not None:
            try:
                self._open(self.folder)
            except Error:
                self.folder.release()
                raise

    @property
    def index(self) -> int | None:
        return self.hello.index if self.hello.HasField("index") else None

    @property
    def connection(self) -> Connection:
        """The open connection, or a new one once the master has welcomed this worker."""
        return self._connection or self._dial()

    def join(self) -> Job:
        """Reach the master, and return the job."""
        if self._connection is None:
            self._dial()
        return self.job

    def exchange_profiles(self, profile: str) -> dict[str, str]:
        """Describe this site's data, and wait for the founders' descriptions."""
        self.connection.send([Upstream(profile=Profile(text=profile))])
        self._profile = profile
        while True:
            try:
                return dict(_expect(self.connection, "profiles").profiles.texts)
            except TryAgain as cause:
                self.drop(cause)

    def drop(self, cause: TryAgain) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        self.raise_if_stopping()
        log.warning("lost the master at %s (%s); reconnecting", self._endpoint.address, cause)

    def stop(self) -> None:
        """Make the call that waits for the master raise `RunStopped`. Safe in a signal handler."""
        self.stopping = True
        if self._connection is not None:
            self._connection.abort("stopped")

    def close(self, error: Error | None = None, *, flush: bool = True) -> None:
        """Hang up, telling the master of an `error` so that it need not wait for this worker."""
        connection, self._connection = self._connection, None
        if connection is not None:
            if error is not None:
                connection.send([Upstream(failure=failures.encode(error))])
            connection.close(flush_seconds=_FLUSH_SECONDS if flush else 0.0)
        if self._ledger is not None:
            self._ledger.close()
            self._ledger = None
        if self.folder is not None:
            self.folder.release()

    def flush_ledger(self) -> None:
        if self._ledger is not None:
            self._ledger.flush()

    def _open(self, folder: RunFolder) -> None:
        if record := saved_state.read_record(folder):
            self.run, self.hello.id, self.hello.returning = record.run, record.id, True
            if self.hello.name_is_free:
                self.hello.name = record.name
            if self.hello.wants_index and record.index is not None:
                self.hello.index = record.index
        elif self.keeps_results:
            folder.require_unused()
        if self.keeps_results:
            self._ledger = Ledger(folder.bandwidth)

    def _dial(self) -> Connection:
        default = self.job.cluster.patience if self._greeted else FIRST_WAIT_SECONDS
        wait = default if self._wait is None else self._wait
        deadline, pause, address = time.monotonic() + wait, 0.02, self._endpoint.address
        patient_until = None if self._greeted else time.monotonic() + 2
        while True:
            self.raise_if_stopping()
            silence = min(_GREETING_SECONDS, max(2.0, deadline - time.monotonic()))
            connection = Connection(self._endpoint, silence, returning=self.hello.returning)
            self._connection = connection
            try:
                self._greet(connection)
                return connection
            except BaseException as cause:
                self._connection = None
                connection.close()
                if not isinstance(cause, TryAgain):
                    raise
                if time.monotonic() >= deadline:
                    raise Unreachable(
                        f"cannot reach the master at {address} after {wait:g} s: {cause}"
                    ) from None
                if patient_until is not None and time.monotonic() >= patient_until:
                    log.warning("waiting up to %g s for the master at %s: %s", wait, address, cause)
                    patient_until = None
            # Its own generator, since the user's random state must not depend on the network.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _greet(self, connection: Connection) -> None:
        connection.send([Upstream(hello=self.hello)])
        self._accept(_expect(connection, "welcome").welcome)
        connection.book_as(self.hello.name, self._ledger)
        grace = self.job.cluster.grace
        connection.silence, connection.progress_seconds = 3 * grace, grace / 8
        if self._profile is not None:
            connection.send([Upstream(profile=Profile(text=self._profile))])

    def _accept(self, welcome: Welcome) -> None:
        if self.hello.returning and welcome.run != self.run:
            where = f"the state in {self.folder.path}" if self.folder else "this worker's state"
            raise InputError(f"{where} is from another run than the master's")
        try:
            self.job = amend(validate(dict(json.loads(welcome.job))), self._local)
        except (json.JSONDecodeError, TypeError):
            raise ProtocolError("the master's job is not a JSON object") from None
        check_name(welcome.name, "a worker's name")
        self.run, self.hello.name, self._greeted = welcome.run, welcome.name, True
        if welcome.HasField("index"):
            self.hello.index = welcome.index

    def raise_if_stopping(self) -> None:
        if self.stopping:
            raise RunStopped(1)


def _expect(connection: Connection, kind: str) -> Downstream:
    while (message := connection.receive()).HasField("heartbeat"):
        pass
    if message.HasField("failure"):
        raise failures.decode(message.failure)
    if message.HasField("finish"):
        raise RunStopped(1)
    if message.WhichOneof("kind") != kind:
        raise ProtocolError(f"the master sent {message.WhichOneof('kind')} in place of {kind}")
    return message
