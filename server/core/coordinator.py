"""The master's decisions. Events and the time go in, actions come out.

Any fault is thus a plain sequence of calls. A peer's mistake raises before the run's state has
changed, and costs that peer its connection and nobody else anything.
"""

import random

from ef21.common.errors import Diverged, Error, InputError, ProtocolError, TryAgain
from ef21.common.limits import MAX_CONTROL_BYTES, MAX_MESSAGE_BYTES
from ef21.common.protocol import failures
from ef21.common.settings.choices import Choices
from ef21.server.core.actions import Action, End
from ef21.server.core.admission import Lobby, require_frozen_available
from ef21.server.core.founding import Founding, Means
from ef21.server.core.peers import Peer, Peers, Stage
from ef21.server.core.run import Start
from ef21.server.core.training import Training
from ef21.server.core.updates import Spool
from ef21.v1.master_pb2 import Hello, Upstream


class Coordinator:
    def __init__(
        self,
        choices: Choices,
        resumed: Start | None,
        entropy: random.Random,
        spool: Spool,
        now: float,
        means: Means | None = None,
    ) -> None:
        self._entropy, self._spool, self._means = entropy, spool, means or Means()
        self.peers = Peers()
        charter = resumed.record if resumed else None
        run_id = charter.id if charter else entropy.getrandbits(63)
        self.lobby = Lobby(choices, run_id, self.peers, charter)
        self.training: Training | None = None
        self._founding: Founding | None = None
        self._stopped = False
        self._update_limit = MAX_CONTROL_BYTES
        if resumed is not None:
            self._begin(resumed, now)

    @property
    def round(self) -> int:
        return self.training.run.state.round if self.training else 0

    @property
    def furthest_step(self) -> int:
        """The last that a worker may have taken. Only under local steps is it past the round."""
        training = self.training
        return training.rounds.furthest if training and training.run.job.local else self.round

    def receive(self, connection: int, message: Upstream, now: float) -> list[Action]:
        peer, kind = self.peers.by_connection.get(connection), message.WhichOneof("kind")
        try:
            if peer is not None:
                peer.hear(now)
                self._dispatch(peer, kind, message, now)
            elif kind == "hello":
                self._greet(connection, message.hello, now)
            else:
                raise ProtocolError("a stream must start with Hello")
        except Error as error:
            return self.reject(connection, error, now)
        routine = kind in ("update", "report", "progress")
        if routine and not (self.training and self.training.rounds.can_close(now)):
            return []
        return self._advance(now)

    def reject(self, connection: int, error: Error, now: float) -> list[Action]:
        """A peer sent something that cannot be accepted."""
        if peer := self.peers.by_connection.get(connection):
            self._expel(peer, error)
        else:
            self.peers.refuse(connection, error)
            if not isinstance(error, TryAgain):
                self.peers.warn(f"refused a worker: {error}")
        return self._advance(now)

    def heard(self, connection: int, now: float) -> None:
        """Bytes have arrived from a peer, though perhaps no whole message."""
        if peer := self.peers.by_connection.get(connection):
            peer.hear(now)

    def disconnected(self, connection: int, now: float) -> list[Action]:
        if peer := self.peers.by_connection.get(connection):
            if peer.stage is not Stage.FINISHED:
                self.peers.warn(f"{peer.name} lost its connection")
            self._drop(peer)
        return self._advance(now)

    def tick(self, now: float) -> list[Action]:
        for peer in self.peers:
            if now - peer.heard >= self.lobby.stated.cluster.grace:
                self.peers.warn(f"{peer.name} has fallen silent")
                self.peers.close(peer, silent=True)
                self._drop(peer)
        if self.training:
            self.training.tick(now)
        return self._advance(now)

    def stop(self, now: float, error: Error | None = None) -> list[Action]:
        """End at the last round that closed, so that the run can be resumed."""
        end = End("failed" if error else "stopped", error)
        if self.training:
            self.training.end(end)
        elif not self._stopped:
            for peer in self.peers:
                self.peers.refuse(peer.connection, Error("the master stopped before the run began"))
                self._drop(peer)
            self.peers.order(end)
        self._stopped = True
        return self._advance(now)

    def checkpoint_written(self, now: float) -> list[Action]:
        assert self.training is not None
        self.training.checkpoints.move("written")
        return self._advance(now)

    def checkpoint_durable(self, now: float) -> list[Action]:
        assert self.training is not None
        self.training.checkpoints.durable()
        return self._advance(now)

    def finish_step(self) -> None:
        """Do the arithmetic that no action had to wait for. Calling it only moves that earlier."""
        if self.training is not None:
            self.training.run.replica.finish_step()

    def message_limit(self, connection: int) -> int:
        """The most bytes that a peer's next message may have."""
        peer = self.peers.by_connection.get(connection)
        return self._update_limit if peer and peer.manifest else MAX_CONTROL_BYTES

    def _advance(self, now: float) -> list[Action]:
        if self.lobby.awaiting_profiles:
            self.lobby.share_profiles(founded=self.training is not None)
        if self.training is None and self._founding is None:
            self._found(now)
        if self.training is not None:
            self.training.advance(now)
        return self.peers.take_actions()

    def _greet(self, connection: int, hello: Hello, now: float) -> None:
        if self._stopped and self.training is None:
            raise Error("the master has stopped")
        for old in self.peers:
            if old.hello.id == hello.id:
                if old.hello.instance != hello.instance:
                    raise self.lobby.contest(old, now)
                # The worker has given up on a connection that still looks open from here.
                self.peers.close(old, silent=True)
                self._drop(old)
        peer = self.lobby.welcome(connection, hello, now)
        count = f" ({len(self.peers)} of {self.lobby.stated.workers})"
        started = self.training is not None and self.training.started
        verb = "is back" if hello.returning else "joined"
        self.peers.note(f"{peer.name} {verb}{'' if started else count}")

    def _dispatch(self, peer: Peer, kind: str | None, message: Upstream, now: float) -> None:
        if kind in ("progress", "report") or (peer.stage is Stage.FINISHED and kind != "farewell"):
            return
        if kind == "failure":
            self._take_failure(peer, failures.decode(message.failure))
        elif kind == "profile":
            peer.accept(kind)
            self.lobby.take_profile(peer, message.profile.text)
        elif kind == "register":
            peer.accept(kind)
            training = self.training
            self.lobby.register(peer, message.register, training.run.state if training else None)
            if training is not None:
                training.recovery.arrived(now)
        elif kind == "slice" and self._founding and peer is self._founding.source:
            self._founding.take_slice(message.slice)
            if self._founding.complete:
                self._begin(self._founding.start, now)
        elif self.training is None or kind == "slice":
            raise ProtocolError(f"{kind} is out of order")
        elif kind == "farewell":
            peer.accept(kind)
            self.training.roster.book_farewell(peer.name, message.farewell)
            self.peers.close(peer)
            self._drop(peer)
        else:
            self.training.receive(peer, kind, message, now)

    def _found(self, now: float) -> None:
        founders = self.peers.at(Stage.REGISTERED)
        if len(founders) < self.lobby.stated.workers:
            return
        try:
            founding = Founding(self.lobby, founders, self._means)
        except InputError as error:
            for peer in founders:
                self._expel(peer, error)
            return
        for notice in founding.notices:
            self.peers.order(notice)
        if founding.complete:
            self._begin(founding.start, now)
        else:
            self._founding = founding
            self.peers.send(founding.source, founding.request)

    def _begin(self, start: Start, now: float) -> None:
        state = start.run.state
        self._founding = None
        self.training = Training(start, self.peers, self._entropy, self._spool, now)
        # Room for any update: NEOLITHIC with Top-1 frames each entry as a part of its own.
        room = 40 * state.manifest.layout.size + sum(t.nbytes for t in state.extras.values())
        self._update_limit = min(MAX_MESSAGE_BYTES, MAX_CONTROL_BYTES + room)
        # A worker may have registered during the upload.
        for peer in self.peers.at(Stage.REGISTERED):
            try:
                require_frozen_available(state, peer.register)
            except InputError as error:
                self._expel(peer, error)

    def _take_failure(self, peer: Peer, error: Error) -> None:
        seated = peer.stage is Stage.SEATED
        self.peers.close(peer)
        self._drop(peer, error)
        if isinstance(error, Diverged) and self.training is not None and seated:
            self.training.diverge(Diverged(f"{peer.name} computed a number that is not finite"))
        elif isinstance(error, InputError):
            self.peers.warn(f"{peer.name} failed: bad input, which only its own output describes")
        else:
            self.peers.warn(f"{peer.name} failed: {error}")

    def _expel(self, peer: Peer, error: Error) -> None:
        self.peers.expel(peer, error)
        self._drop(peer, error)

    def _drop(self, peer: Peer, error: Error | None = None) -> None:
        if self.training is not None:
            self.training.drop(peer, error)
            return
        self.peers.remove(peer)
        if self._founding is not None and peer is self._founding.source:
            self._founding = None
        if not self.peers:
            self.lobby.start_over()
