"""The shell around the coordinator: it turns streams, time and the disk into events."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch

from ef21.common.errors import Diverged, Error
from ef21.common.net.address import Address
from ef21.common.settings.choices import Choices
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.common.warm_up import load_kernels
from ef21.server.core.actions import (
    Action,
    Close,
    Download,
    End,
    Notice,
    Refuse,
    Save,
    Send,
    SendEach,
)
from ef21.server.core.coordinator import Coordinator
from ef21.server.core.founding import Means
from ef21.server.storage import checkpoints
from ef21.server.storage.logbook import Logbook
from ef21.server.storage.spool import FileSpool
from ef21.server.transport.identity import Identity
from ef21.server.transport.streams import Streams
from ef21.v1.master_pb2 import Upstream

_REFRESH_SECONDS = 0.5
_LONGEST_STATUS_SECONDS = 2.0
"""A status takes time in proportion to the workers, so with many it is written less often."""
_LEAST_THREADED_ENTRIES = 2_000_000
"""Below it, threads that spin between rounds cost local workers more than they save."""


class Observer(Protocol):
    def notice(self, notice: Notice) -> None: ...

    def progress(self, summary: Summary) -> None: ...


class Master:
    """gRPC's thread brings frames, `run`'s keeps time, and a third writes checkpoints.

    Each of them touches the master's state only inside `alone`.
    """

    def __init__(
        self, choices: Choices, folder: RunFolder, observer: Observer, means: Means | None = None
    ) -> None:
        means = means or Means()
        self.folder = folder
        self._observer, self._threads = observer, means.threads
        resumed = checkpoints.resume(folder, choices, means.device)
        kept = {} if resumed else checkpoints.stored_choices(folder)
        inherited = [f"{key} = {kept[key]!r}" for key in kept if key not in choices]
        choices = kept | choices
        entropy, spool = random.SystemRandom(), FileSpool(folder.path)
        self.coordinator = Coordinator(choices, resumed, entropy, spool, time.monotonic(), means)
        if resumed is None:
            folder.write_choices(choices)
        self.identity = Identity.of(folder)
        self._cluster = self.coordinator.lobby.stated.cluster
        self.trained = resumed is not None and resumed.record.done
        """The last master died in its final write, which is all that is left to do."""
        self._logbook = Logbook(folder, self.coordinator)
        self._store = checkpoints.CheckpointStore(folder)
        self._streams = Streams(self, self._logbook.ledger, self._cluster.grace)
        self._disk = ThreadPoolExecutor(1, "ef21-disk")
        self._warm = False
        self._lock = threading.Lock()
        self._flushed = self._status_due = 0.0
        self.ended = threading.Event()
        self._end = End("failed")
        self._crash: Exception | None = None
        if inherited:
            self._perform([Notice(f"kept from this folder's last start: {', '.join(inherited)}")])
        if resumed and means.weights:
            self._perform([Notice(f"resuming from the checkpoint, not from {means.weights.name}")])

    @property
    def started(self) -> bool:
        """Whether workers have been seated since this master began."""
        training = self.coordinator.training
        return training is not None and training.started

    def listen(self, address: Address, *, insecure: bool = False) -> Address:
        return self._streams.listen(address, self.identity, self.folder, insecure=insecure)

    def run(self) -> tuple[Summary, Error | None]:
        """Serve until the run ends, and return its summary and why it failed, if it did."""
        cluster = self._cluster
        interval = min(_REFRESH_SECONDS / 2, cluster.grace / 8, (cluster.deadline or 1) / 4)
        while not self.ended.is_set():
            self.alone(self._keep_time)
            self.ended.wait(interval)
        self._streams.stop()
        self._disk.shutdown()
        if self._crash is not None:
            raise self._crash
        try:
            self._close_fallbacks()
            return self._logbook.close(self._end), self._end.error
        except OSError as error:
            raise self._end.error or self._disk_error(error) from None
        except Error as error:
            raise self._end.error or error from None

    def stop(self, error: Error | None = None) -> None:
        self.alone(self._report, partial(self.coordinator.stop, error=error))

    def alone(self, work: Callable[..., None], /, *arguments: Any) -> None:
        with self._lock:
            try:
                self._take_cores()
                work(*arguments)
            except Exception as error:
                self._fail(error)

    def _take_cores(self) -> None:
        """Workers wait while it computes. torch keeps this setting for each thread apart."""
        if self._threads is not None:
            training = self.coordinator.training
            small = training and training.run.state.manifest.layout.size < _LEAST_THREADED_ENTRIES
            if (wanted := 1 if small else self._threads) != torch.get_num_threads():
                torch.set_num_threads(wanted)

    def _fail(self, error: Exception) -> None:
        """The master's own failure ends it as a crash would, so workers wait for its return."""
        if self._crash is None:
            self._crash = self._disk_error(error) if isinstance(error, OSError) else error
        self.ended.set()

    def _report(self, event: Callable[..., list[Action]], *arguments: Any) -> None:
        """Tell the coordinator of an event, and do as it says."""
        if not self.ended.is_set():
            self._perform(event(*arguments, time.monotonic()))

    def _close_fallbacks(self) -> None:
        training = self.coordinator.training
        if self._end.status == "done":
            self._store.fallbacks.clear()
        elif self._end.status == "diverged" and training is not None:
            healthy = self.coordinator.round - training.rounds.skipped_rounds
            if (kept := self._store.fallbacks.fall_back(healthy)) is not None:
                advice = f"{self._end.error}; the checkpoint holds round {kept}"
                self._end = End("diverged", Diverged(advice))

    def current_round(self) -> int:
        return self.coordinator.round

    def message_limit(self, connection: int) -> int:
        return self.coordinator.message_limit(connection)

    def arrived(self, connection: int, message: Upstream) -> None:
        peers = self.coordinator.peers.by_connection
        if message.HasField("report") and connection in peers:
            self._logbook.take_report(peers[connection].name, message.report)
        actions = self.coordinator.receive(connection, message, time.monotonic())
        if peer := peers.get(connection):
            self._streams.book_as(connection, peer.name, returning=peer.hello.returning)
        if actions:
            self._perform(actions)

    def rejected(self, connection: int, error: Error) -> None:
        self._report(self.coordinator.reject, connection, error)

    def heard(self, connection: int, now: float) -> None:
        self.coordinator.heard(connection, now)

    def disconnected(self, connection: int) -> None:
        self._report(self.coordinator.disconnected, connection)

    def _keep_time(self) -> None:
        now = time.monotonic()
        self._streams.tick(now)
        self._report(self.coordinator.tick)
        if not self._warm and (job := self.coordinator.lobby.job) is not None:
            self._warm = True
            threading.Thread(target=load_kernels, args=(job,), name="ef21-warm-up").start()
        if now - self._flushed >= _REFRESH_SECONDS:
            self._flushed = now
            self._logbook.flush()
            if now >= self._status_due:
                self._status_due = now + min(len(self._streams) / 128, _LONGEST_STATUS_SECONDS)
                self._observer.progress(self._logbook.publish_status())

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Send(connections, message):
                    self._streams.send(connections, message)
                case SendEach(connection, messages):
                    self._streams.send_each(connection, messages)
                case Download(connection, spans):
                    self._streams.send_each(connection, self._store.slices(spans))
                case Close(connection, silent):
                    self._streams.close(connection, silent=silent)
                case Refuse(connection, message):
                    self._streams.refuse(connection, message)
                case Save():
                    self._save(action)
                case Notice():
                    self._observer.notice(action)
                    self._logbook.log(action)
                case End() if not self.ended.is_set():
                    self._end = action
                    self.ended.set()
        self._streams.after_sending(self.coordinator.finish_step)

    def _save(self, save: Save) -> None:
        writing = self._store.prepare(save)

        def see_through() -> None:
            try:
                with writing:
                    self.alone(self._report, self.coordinator.checkpoint_written)
                self.alone(self._report, self.coordinator.checkpoint_durable)
            except Exception as error:
                self.alone(self._fail, error)

        self._disk.submit(see_through)

    def _disk_error(self, error: OSError) -> Error:
        return Error(f"cannot write to {self.folder.path}: {error.strerror or error}")
