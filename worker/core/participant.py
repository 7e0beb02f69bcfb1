"""A worker's side of the conversation, from its greeting to its farewell.

Each method is an event, and returns the messages to send.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

from ef21.common.errors import RunStopped
from ef21.common.machine import Machine, Transitions
from ef21.common.methods.base import Observation
from ef21.common.protocol import buffers, failures
from ef21.common.protocol.history import Position
from ef21.v1.master_pb2 import (
    Admission,
    Downstream,
    Farewell,
    Finish,
    Leave,
    Profile,
    Ready,
    Register,
    ReplayEnd,
    Upstream,
)
from ef21.v1.round_pb2 import Broadcast
from ef21.worker.core.contributor import Contributor
from ef21.worker.core.follower import Follower, Weights
from ef21.worker.core.greeting import Greeting
from ef21.worker.core.local_rounds import LocalRounds
from ef21.worker.core.model import Model
from ef21.worker.core.reporting import Reporter


class Stage(Enum):
    OFFLINE = auto()
    GREETING = auto()
    WELCOMED = auto()
    """It knows the job, and has no model yet."""
    REGISTERED = auto()
    DOWNLOADING = auto()
    CATCHING_UP = auto()
    """It lacks broadcasts that were made before its admission."""
    UNSEATED = auto()
    SEATED = auto()
    RESTING = auto()
    """Seated, but not drawn for this round."""
    FINISHED = auto()


UP_TO_DATE = (Stage.UNSEATED, Stage.SEATED, Stage.RESTING)

_S = Stage
_CUT = {"disconnect": _S.OFFLINE}
_ENDS = {"finish": _S.FINISHED, **_CUT}
_PLACES = {"unseat": _S.UNSEATED, "seat": _S.SEATED, "rest": _S.RESTING, **_ENDS}
_ADMIT = {"admission": _S.CATCHING_UP}
TRANSITIONS: Transitions[Stage] = {
    _S.OFFLINE: {"connect": _S.GREETING, **_CUT},
    _S.GREETING: {"welcome": _S.WELCOMED, **_CUT},
    _S.WELCOMED: {"register": _S.REGISTERED, **_CUT},
    _S.REGISTERED: {"upload": _S.REGISTERED, "replay": _S.REGISTERED, **_ADMIT, **_ENDS},
    _S.DOWNLOADING: {"slice": _S.DOWNLOADING, **_PLACES},
    _S.CATCHING_UP: {"broadcast": _S.CATCHING_UP, "download": _S.DOWNLOADING, **_PLACES},
    **{stage: {"broadcast": stage, **_ADMIT, **_PLACES} for stage in UP_TO_DATE},
    _S.FINISHED: {"disconnect": _S.FINISHED},
}
"""The events are the kinds of `Downstream`, and the worker's own decisions."""


@dataclass(frozen=True)
class Holdings:
    """What a worker tells the master of its data."""

    samples: int = 0
    digest: str = ""
    agreement: str = ""


class Participant(Machine[Stage]):
    follower: Follower
    contributor: Contributor
    """Both come with the model, which may depend on the job and on the founders' profiles."""

    def __init__(self, greeting: Greeting) -> None:
        super().__init__(TRANSITIONS, Stage.OFFLINE)
        self.greeting, self.reporter = greeting, Reporter()
        self.local: LocalRounds | None = None
        self.profiles: dict[str, str] | None = None
        self.departure: Leave | None = None
        self.finish: Finish | None = None
        self._profile: Profile | None = None
        self._holdings: Holdings | None = None
        self._admission = Admission()
        """The last one. Its `missed` counts down, and its `seated` follows the rosters."""

    @property
    def round(self) -> int:
        return self.follower.state.round if self._holdings else 0

    @property
    def step(self) -> int:
        """The steps that the loop has come, which only local steps take past the round."""
        return self.local.step if self.local else self.round

    @property
    def agreement(self) -> str:
        return self._holdings.agreement if self._holdings else ""

    @property
    def may_contribute(self) -> bool:
        return self.stage is Stage.SEATED and self.contributor.pending is None

    def connect(self) -> Iterable[Upstream]:
        self.move("connect")
        return [Upstream(hello=self.greeting.hello(admitted=self._admitted))]

    def disconnect(self) -> None:
        """Whatever was in flight is forgotten, and made good after the next admission."""
        self.move("disconnect")

    def describe(self, profile: str) -> Iterable[Upstream]:
        self._profile = Profile(text=profile)
        return [Upstream(profile=self._profile)] if self.stage is Stage.WELCOMED else ()

    def attach(self, model: Model, holdings: Holdings) -> None:
        """Take a model, once welcomed. Restore any saved state, and then `register`."""
        greeting, self._holdings = self.greeting, holdings
        place = zlib.crc32((holdings.digest or greeting.name).encode())
        seed = greeting.job.seed + 1 + (place if greeting.index is None else greeting.index)
        self.follower = Follower(greeting.job, model)
        self.contributor = Contributor(greeting.id, greeting.job, self.follower, seed)
        if greeting.job.local:
            self.local = LocalRounds(self.follower, self.contributor)

    def register(self) -> Iterable[Upstream]:
        if self.stage is not Stage.WELCOMED or (data := self._holdings) is None:
            return ()
        self.move("register")
        method, sound = self.contributor.job.method, self.follower.stage is Weights.SOUND
        register = Register(samples=data.samples, shard=data.digest, agreement=data.agreement)
        register.uplink, register.value_bits = method.uplink, method.value_bits or 0
        if sound and self.contributor.sequence is not None:
            register.sequence = self.contributor.sequence
        self.follower.describe(register)
        return [Upstream(register=register)]

    def submit(
        self, observation: Observation, message: Upstream, now: float, *, last: bool
    ) -> Iterable[Upstream]:
        """Complete the update in `message`. Once it is on its way, call `outbox.deliver`."""
        if online := self.stage in UP_TO_DATE:
            self.reporter.confirm()
        self.contributor.contribute(observation, message.update, last=last)
        return [*self.reporter.due(self.step, now), message] if online else ()

    def leave(self, *, unfinished: bool) -> Iterable[Upstream]:
        """Say that the loop has ended, now or as soon as the master can be told."""
        self.departure, reports = Leave(unfinished=unfinished), self.reporter.take()
        return [*reports, self._leaving()] if self.stage in UP_TO_DATE else ()

    def distrust(self) -> None:
        """A call was cut short, perhaps halfway through a vector, so it must download anew."""
        self.follower.move("lose")
        self.contributor.outbox.discard()
        self.contributor.resume(None, None)
        if self.local:
            self.local.start_over()

    def receive(self, message: Downstream) -> Iterable[Upstream]:
        """Raises `TryAgain` to ask for a new connection."""
        kind = message.WhichOneof("kind")
        if kind == "failure":
            raise failures.decode(message.failure)
        if kind == "finish" and self.stage in (Stage.GREETING, Stage.WELCOMED):
            raise RunStopped(1)
        if kind == "profiles":
            self.profiles = dict(message.profiles.texts)
        elif kind != "heartbeat":
            self.accept(kind)
            return self._answer(kind, message)
        return ()

    @property
    def _admitted(self) -> bool:
        return self._holdings is not None and self.follower.stage is not Weights.OWN

    def _answer(self, kind: str | None, message: Downstream) -> Iterable[Upstream]:
        match kind:
            case "broadcast":
                return self._take_broadcast(message.broadcast)
            case "welcome":
                self.greeting.accept(message.welcome, admitted=self._admitted)
                profile = () if self._profile is None else self.describe(self._profile.text)
                return [*profile, *self.register()]
            case "upload":
                return (Upstream(slice=data) for data in self.follower.upload(message.upload))
            case "replay":
                later = self.follower.state.history.since(Position.decode(message.replay)) or []
                replayed = (Upstream(replayed=Broadcast.FromString(data)) for data in later)
                return chain(replayed, [Upstream(replay_end=ReplayEnd())])
            case "admission":
                return self._take_admission(message.admission)
            case "slice":
                return self._caught_up(()) if self.follower.download(message.slice) else ()
        self.finish = message.finish
        self.follower.finish(message.finish)
        farewell = Farewell(round=self.round, model_sha256=self.follower.state.sha256())
        return [*self.reporter.take(), Upstream(farewell=farewell)]

    def _take_admission(self, admission: Admission) -> Iterable[Upstream]:
        self._admission = admission
        if admission.HasField("snapshot"):
            self.move("download")
            self.contributor.resume(None, None)
            self.follower.begin_download(admission.snapshot)
            return self._caught_up(()) if self.follower.download(None) else ()
        return () if admission.missed else self._caught_up(())

    def _take_broadcast(self, broadcast: Broadcast) -> Iterable[Upstream]:
        self.follower.apply(broadcast)
        self.contributor.follow(broadcast)
        admission = self._admission
        if admission.missed:
            admission.missed -= 1
            return () if admission.missed else self._caught_up(broadcast.resting)
        if broadcast.HasField("roster"):
            admission.seated = self.greeting.id in broadcast.roster.members
        self._take_place(broadcast.resting)
        return () if self.departure is not None else self._next()

    def _caught_up(self, resting: Iterable[int]) -> Iterable[Upstream]:
        """The replica has reached the point at which the master admitted this worker."""
        self._take_place(resting)
        self.follower.follow_batch_norms()
        replies, pending = list(self.reporter.unconfirmed), self.contributor.pending
        if self._admission.seated and pending and pending.sequence > self._admission.received:
            replies.append(Upstream(update=pending))
        return [*replies, *self._next(), *([] if self.departure is None else [self._leaving()])]

    def _take_place(self, resting: Iterable[int]) -> None:
        seat = "rest" if self.greeting.id in resting else "seat"
        self.move(seat if self._admission.seated else "unseat")

    def _next(self) -> Iterable[Upstream]:
        """Ask for a seat, or send again what a new epoch has discarded."""
        if self.stage is Stage.UNSEATED:
            return [Upstream(ready=Ready(round=self.round))]
        wanted = self.departure is None and not self.greeting.job.ends_by(self.round)
        if self.stage is Stage.SEATED and self.contributor.owes_again and wanted:
            return [self.contributor.again()]
        return ()

    def _leaving(self) -> Upstream:
        state, message = self.follower.state, Upstream(leave=self.departure)
        changed = self.follower.model.changed_buffers(state.extras)
        message.leave.buffers.extend(buffers.encode(changed))
        message.leave.round, message.leave.checksum = state.round, state.checksum()
        return message
