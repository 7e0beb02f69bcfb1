"""A worker's replica of the shared state, and the model that it is kept in."""

from collections.abc import Iterable
from enum import Enum, auto

from torch import Tensor

from ef21.common.algorithm.replica import Replica
from ef21.common.errors import TryAgain
from ef21.common.machine import Machine, Transitions
from ef21.common.protocol import buffers, spans
from ef21.common.protocol.history import History, Position
from ef21.common.protocol.manifest import FROZEN, allocate, digest, tensor_key
from ef21.common.protocol.shared_state import SharedState
from ef21.common.settings.job import Job
from ef21.v1.master_pb2 import Finish, Register, Snapshot
from ef21.v1.model_pb2 import Spans
from ef21.v1.round_pb2 import Broadcast
from ef21.worker.core.model import Model


class Weights(Enum):
    OWN = auto()
    """Those that the model came with, which its digests describe."""
    SOUND = auto()
    """The master's, as of `state.position`."""
    LOST = auto()
    """Half downloaded, or half updated."""
    DRIFTED = auto()
    """They have failed a checksum."""


_W = Weights
TRANSITIONS: Transitions[Weights] = {
    _W.OWN: {"fill in": _W.OWN, "lose": _W.LOST, "complete": _W.SOUND},
    _W.SOUND: {"fill in": _W.LOST, "lose": _W.LOST, "drift": _W.DRIFTED},
    _W.LOST: {"fill in": _W.LOST, "lose": _W.LOST, "complete": _W.SOUND},
    _W.DRIFTED: {"fill in": _W.DRIFTED, "lose": _W.DRIFTED, "complete": _W.SOUND},
}
"""To "fill in" is to download, before the first step, only the tensors whose digests differ."""


class Follower(Machine[Weights]):
    def __init__(self, job: Job, model: Model) -> None:
        super().__init__(TRANSITIONS, Weights.OWN)
        self.model = model
        # Under local steps the model goes its own way between rounds.
        x = model.x.clone() if job.local else model.x
        self.state = SharedState(model.manifest, Replica(model.manifest.layout, job.shared_step, x))
        self.state.extras = model.buffers()
        self.snapshot = Snapshot()
        """The last that it has begun to download."""
        self._incoming: dict[str, Tensor] = {}
        self._writer = spans.SpanWriter((), {})

    def describe(self, into: Register) -> None:
        into.tensors.extend(self.state.manifest.specs)
        into.drifted = self.stage is Weights.DRIFTED
        for spec in into.tensors:
            if self.stage is not Weights.OWN and spec.role != FROZEN:
                spec.ClearField("digest")
        if self.stage is Weights.SOUND:
            into.position.CopyFrom(self.state.position.encode())

    def upload(self, request: Spans) -> Iterable[bytes]:
        frozen = {tensor_key(s.name): self.model.tensor(s.name) for s in self.state.manifest.frozen}
        return spans.slices(request.spans, self.state.tensors() | frozen)

    def begin_download(self, snapshot: Snapshot) -> None:
        state, self.snapshot = self.state, snapshot
        self.move("lose" if snapshot.position.round else "fill in")
        for key, vector in state.replica.vectors().items():
            if key != "x":
                vector.zero_()
        keys = {span.key for span in snapshot.spans.spans}
        extras = (spec for spec in state.manifest.specs if tensor_key(spec.name) in keys)
        self._incoming = {spec.name: allocate(spec) for spec in extras}
        incoming = {tensor_key(name): tensor for name, tensor in self._incoming.items()}
        self._writer = spans.SpanWriter(snapshot.spans.spans, state.replica.vectors() | incoming)

    def download(self, data: bytes | None) -> bool:
        """Take the next slice, if there is one, and return whether the replica is whole."""
        if data is not None:
            self._writer.write(data)
        if not self._writer.done:
            return False
        state, incoming, self._incoming = self.state, self._incoming, {}
        state.extras |= {name: tensor for name, tensor in incoming.items() if name in state.extras}
        self.model.load(incoming | state.extras)
        self.adopt({name: digest(incoming[name]) for name in incoming.keys() - state.extras.keys()})
        state.carried.CopyFrom(self.snapshot.carried)
        state.history = History(Position.decode(self.snapshot.position))
        return True

    def adopt(self, frozen_digests: dict[str, bytes]) -> None:
        """The state is whole. These frozen tensors stand for the run's, whatever the loop does."""
        for spec in self.state.manifest.frozen:
            spec.digest = frozen_digests.get(spec.name, spec.digest)
        self.move("complete")

    def apply(self, broadcast: Broadcast) -> None:
        state = self.state
        state.apply(broadcast)
        if broadcast.HasField("checksum") and broadcast.checksum != state.checksum():
            self.move("drift")
            raise TryAgain("the weights differ from the master's")
        if broadcast.buffers:
            names = (state.manifest.buffers[buffer.index].name for buffer in broadcast.buffers)
            self.model.load({name: state.extras[name] for name in names})
        if broadcast.HasField("checkpoint"):
            state.history.forget_before(Position.decode(broadcast.checkpoint))
        self.follow_batch_norms()

    def follow_batch_norms(self, step: int | None = None) -> None:
        """Prepare for the step after this one, which by default is the replica's."""
        if self.state.manifest.buffers:
            done, fixed = self.state.round, self.state.carried.statistics_round > 0
            self.model.batch_norms.follow(done, done if step is None else step, fixed=fixed)

    def finish(self, finish: Finish) -> None:
        self.state.set_buffers(buffers.decode(finish.buffers, self.state.manifest))
        if not finish.stopped:
            self.model.load(self.state.extras)
