"""The shell around the coordinator: it turns streams, time and the disk into events."""

import asyncio
import itertools
import random
import time
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol

from ef21.common import tensor_files
from ef21.common.errors import Diverged, Error
from ef21.common.net.address import Address
from ef21.common.net.channels import SERVICE
from ef21.common.net.runtime import grpc
from ef21.common.run_folder import RunFolder
from ef21.common.settings.choices import Choices
from ef21.common.summary import Summary
from ef21.common.wire import accounting, chunks
from ef21.server import checkpoints, health, listener
from ef21.server.actions import Action, Close, Download, End, Notice, Refuse, Save, Send, SendEach
from ef21.server.coordinator import Coordinator
from ef21.server.identity import Identity
from ef21.server.inspection import Inspection
from ef21.server.results import Results
from ef21.server.stream import Outgoing, Stream
from ef21.v1.master_pb2 import Downstream, Heartbeat, Upstream

_REFRESH_SECONDS = 0.5


class Observer(Protocol):
    def notice(self, notice: Notice) -> None: ...

    def progress(self, summary: Summary) -> None: ...


class Master:
    """Everything runs on one event loop, apart from the writing of checkpoints."""

    def __init__(self, choices: Choices, folder: RunFolder, observer: Observer) -> None:
        self.folder = folder
        self._observer = observer
        resumed = checkpoints.resume(folder, choices)
        entropy = random.SystemRandom()
        self.coordinator = Coordinator(choices, resumed, entropy, time.monotonic(), folder.path)
        self.identity = Identity.of(folder)
        self._cluster = self.coordinator.lobby.stated.cluster
        self._results = Results(folder, self.coordinator)
        self._store = checkpoints.CheckpointStore(folder)
        self._streams: dict[int, Stream] = {}
        self._connections = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended = asyncio.Event()
        self._end = End("failed")
        self._crash: BaseException | None = None

    @property
    def started(self) -> bool:
        """Whether workers have been seated since this master began."""
        training = self.coordinator.training
        return training is not None and training.started

    async def listen(self, address: Address, *, insecure: bool = False) -> Address:
        self._server, bound = listener.bind(
            address, self.identity, self._cluster.grace, insecure=insecure
        )
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        handlers = {"Train": grpc.stream_stream_rpc_method_handler(self._serve)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )
        health.add_to(self._server)
        Inspection(self.folder, self.identity).add_to(self._server)
        await self._server.start()
        return bound

    async def run(self) -> tuple[Summary, Error | None]:
        """Serve until the run ends, and return its summary and why it failed, if it did."""
        clock = self._spawn(self._keep_time())
        await self._ended.wait()
        clock.cancel()
        for stream in self._streams.values():
            stream.close(silent=False)
        await self._server.stop(grace=1.0)
        while self._tasks:
            await asyncio.wait(self._tasks)
        if self._crash is not None:
            raise self._crash
        try:
            self._settle_fallbacks()
            return self._results.close(self._end), self._end.error
        except OSError as error:
            raise self._end.error or self._disk_error(error) from None
        except Error as error:
            raise self._end.error or error from None

    def stop(self, error: Error | None = None) -> None:
        self._perform(self.coordinator.stop(time.monotonic(), error))

    def _settle_fallbacks(self) -> None:
        training = self.coordinator.training
        if self._end.status == "done":
            self._store.fallbacks.clear()
        elif self._end.status == "diverged" and training is not None:
            healthy = training.run.round - training.rounds.skipped_rounds
            if (kept := self._store.fallbacks.fall_back(healthy)) is not None:
                advice = f"{self._end.error}; the checkpoint holds round {kept}"
                self._end = End("diverged", Diverged(advice))

    async def _serve(self, _: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        if not self.identity.admits(context.invocation_metadata()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        connection = next(self._connections)
        stream = self._streams[connection] = Stream(context)
        reader = self._spawn(self._read(connection, stream))
        try:
            await stream.write_until_closed()
        finally:
            reader.cancel()
            del self._streams[connection]
            self._spawn(self._part(connection, stream))

    async def _part(self, connection: int, stream: Stream) -> None:
        if not self._ended.is_set():
            self._perform(self.coordinator.disconnected(connection, time.monotonic()))
        await stream.settle()

    async def _read(self, connection: int, stream: Stream) -> None:
        assembler = chunks.Assembler(Upstream)
        try:
            while isinstance(frame := await stream.context.read(), bytes) and not stream.closing:
                try:
                    limit = self.coordinator.message_limit(connection)
                    if assembled := assembler.feed(frame, limit):
                        self._take(connection, stream, *assembled)
                        # Or each stream would hold its last update until its next frame.
                        del assembled
                except Error as error:
                    self._perform(self.coordinator.reject(connection, error, time.monotonic()))
        except grpc.aio.BaseError:
            pass
        finally:
            assembler.close()
            stream.close(silent=False)

    def _take(self, connection: int, stream: Stream, message: Upstream, size: int) -> None:
        peers, number = self.coordinator.peers.by_connection, self._results.round
        if message.HasField("report") and connection in peers:
            self._results.take_report(peers[connection].name, message.report)
        actions = self.coordinator.receive(connection, message, time.monotonic())
        if stream.meter is None and (peer := peers.get(connection)):
            stream.book_as(peer.name, self._results.ledger, returning=peer.hello.returning)
        self._perform(actions)
        if stream.meter is not None:
            entry = accounting.classify(message, size, number, returning=stream.returning)
            stream.meter.received(entry)

    async def _keep_time(self) -> None:
        cluster = self._cluster
        interval = min(_REFRESH_SECONDS / 2, cluster.grace / 8, (cluster.deadline or 1) / 4)
        refreshed = 0.0
        while True:
            now = time.monotonic()
            for connection, stream in self._streams.items():
                if stream.shows_life():
                    self.coordinator.heard(connection, now)
                if now - stream.last_sent >= cluster.grace / 2:
                    self._send_each(connection, [Downstream(heartbeat=Heartbeat())])
            self._perform(self.coordinator.tick(now))
            if now - refreshed >= _REFRESH_SECONDS:
                refreshed = now
                self._observer.progress(self._results.refresh())
            await asyncio.sleep(interval)

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Send(connections, message) if len(connections) == 1:
                    self._send_each(connections[0], [message])
                case Send(connections, message):
                    encoded = [Outgoing.encode(message, self._results.round)]
                    for connection in self._streams.keys() & connections:
                        self._streams[connection].send(encoded)
                case SendEach(connection, messages):
                    self._send_each(connection, messages)
                case Download(connection, spans):
                    self._send_each(connection, self._store.slices(spans))
                case Close(connection, silent) if connection in self._streams:
                    self._streams[connection].close(silent=silent)
                case Refuse(connection, message) if connection in self._streams:
                    self._streams[connection].end_with(
                        Outgoing.encode(message, self._results.round)
                    )
                case Save():
                    self._save(action)
                case Notice():
                    self._observer.notice(action)
                    self._results.log(action)
                case End() if not self._ended.is_set():
                    self._end = action
                    self._ended.set()

    def _send_each(self, connection: int, messages: Iterable[Downstream]) -> None:
        if stream := self._streams.get(connection):
            number, returning = self._results.round, stream.returning
            stream.send(Outgoing.encode(m, number, returning=returning) for m in messages)

    def _save(self, save: Save) -> None:
        assert self.coordinator.training is not None
        run = self.coordinator.training.run
        writing = self._store.write(run)

        async def see_through() -> None:
            await writing
            if save.all_sites_model:
                path, agreement = self.folder.all_sites_model, run.record.agreement
                await asyncio.to_thread(tensor_files.write_model, path, run.state, agreement)
            self._perform(self.coordinator.checkpoint_written(time.monotonic()))
            await self._store.commit()
            self._perform(self.coordinator.checkpoint_durable(time.monotonic()))

        self._spawn(see_through())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[None]") -> None:
        """The master's own failure ends it as a crash would, so workers wait for its return."""
        self._tasks.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if self._crash is None:
            self._crash = self._disk_error(error) if isinstance(error, OSError) else error
        self._ended.set()

    def _disk_error(self, error: OSError) -> Error:
        return Error(f"cannot write to {self.folder.path}: {error.strerror or error}")
