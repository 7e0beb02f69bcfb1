"""Starting a run: x is the master's own file where it has one, and else the first founder's."""

from typing import NamedTuple

import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.errors import InputError
from ef21.common.names import MANY, listing
from ef21.common.protocol.manifest import Manifest, allocate, digest, tensor_key
from ef21.common.protocol.spans import SpanWriter, whole
from ef21.common.settings.resolve import choose_downlink
from ef21.server.core.actions import Notice
from ef21.server.core.admission import Lobby
from ef21.server.core.peers import Peer
from ef21.server.core.run import HOST, Run, RunRecord, Start
from ef21.server.core.starting_weights import Match, StartingWeights
from ef21.v1.master_pb2 import Downstream, Register
from ef21.v1.model_pb2 import Span, Spans, TensorSpec

_TYPICAL_MBIT = 20
_LARGE_UPLOAD_BYTES = 10_000_000


class Means(NamedTuple):
    """What a master is given beside its settings."""

    weights: StartingWeights | None = None
    device: torch.device = HOST
    threads: int | None = None
    """The most that it may compute on. None leaves torch's setting alone."""


class Founding:
    """One attempt to gather the starting weights. `source` uploads those that no file has."""

    def __init__(self, lobby: Lobby, founders: list[Peer], means: Means) -> None:
        self.source = min(founders, key=lambda peer: peer.rank)
        self._founders, self._weights = founders, means.weights
        # A copy, since the run's digests may come to differ from the source's own.
        manifest = Manifest(Register(tensors=self.source.register.tensors).tensors)
        match = Match(means.weights, manifest) if means.weights else None
        filed = [spec for spec in manifest.specs if match and spec in match]
        self._filed = {spec.name for spec in filed}
        for spec in (*manifest.frozen, *manifest.buffers.values()):
            if match and spec in match:
                spec.digest = match.digest(spec)
        record = self._record(lobby, uploads=len(filed) < len(manifest.specs))
        try:
            run = Run(record, manifest, means.device)
            differing = {name for peer in founders for name in _differing(manifest, peer)}
            travelling = [s for s in manifest.frozen if s.name in differing]
            extras = {s.name: allocate(s) for s in (*manifest.buffers.values(), *travelling)}
        except (MemoryError, RuntimeError) as error:
            raise InputError(f"the master has no memory for this model: {error}") from None
        self.start = Start(run, record)
        run.state.extras.update(extras)
        pieces = manifest.layout.split(run.replica.x)
        self._pieces = {s.name: piece for s, piece in zip(manifest.trained, pieces, strict=True)}
        for spec in filed:
            if match and (target := self._pieces.get(spec.name, extras.get(spec.name))) is not None:
                match.fill(spec, target)
                self._seal(spec)
        spans = self._wanted(manifest, extras)
        self.request = Downstream(upload=Spans(spans=spans))
        self._writer = SpanWriter(spans, run.state.tensors())
        self.notices = match.notices(self.source.name) if match else []
        self.notices += self._of_the_file(manifest) + self._of_the_upload(spans)

    @property
    def complete(self) -> bool:
        return self._writer.done

    def take_slice(self, data: bytes) -> None:
        self._writer.write(data)
        if self.complete:
            specs = self.start.run.state.manifest.specs
            for ours, theirs in zip(specs, self.source.register.tensors, strict=True):
                if ours.name not in self._filed:
                    self._seal(ours)
                    theirs.digest = ours.digest

    def _record(self, lobby: Lobby, *, uploads: bool) -> RunRecord:
        job = lobby.job
        assert job is not None
        uplinks = [peer.register.uplink for peer in self._founders]
        bits = [peer.register.value_bits for peer in self._founders if peer.register.value_bits]
        origins = [f"the master's {self._weights.name}"] if self._weights else []
        return RunRecord(
            id=lobby.run_id,
            founder=" and ".join(origins + [self.source.name] * uploads),
            job=job,
            profiles=lobby.profiles,
            agreement=self.source.register.agreement,
            downlink=choose_downlink(job, uplinks, min(bits, default=None)),
            downlink_bits=job.method.value_bits or max(bits, default=None),
        )

    def _seal(self, spec: TensorSpec) -> None:
        """A trained tensor is whole. Founders download only what differs from its digest."""
        if (piece := self._pieces.get(spec.name)) is None:
            return
        if not kernels.all_finite([piece]):
            where = (
                f" in {self._weights.name}" if self._weights and spec.name in self._filed else ""
            )
            raise InputError(f"{spec.name} starts with NaN or infinity{where}")
        spec.digest = digest(piece)

    def _wanted(self, manifest: Manifest, extras: dict[str, Tensor]) -> list[Span]:
        spans: list[Span] = []
        for slot in manifest.layout.slots:
            if slot.size and slot.name not in self._filed:
                adjoins = spans and spans[-1].end == 4 * slot.offset
                start = spans.pop().start if adjoins else 4 * slot.offset
                spans.append(Span(key="x", start=start, end=4 * slot.end))
        return spans + [whole(tensor_key(n), t) for n, t in extras.items() if n not in self._filed]

    def _of_the_file(self, manifest: Manifest) -> list[Notice]:
        if self._weights is None:
            return []
        name, texts = self._weights.name, []
        unlike = [p.name for p in self._founders if self._filed & _differing(manifest, p)]
        if unlike:
            texts.append(
                f"the weights of {listing(unlike, MANY)} differ from {name}, so they "
                "download its own; a worker that loads the same file downloads nothing"
            )
        agreements = self._weights.agreement, self.source.register.agreement
        if all(agreements) and len(set(agreements)) > 1:
            texts.append(f"{name} was trained with other columns, classes or scaling of the data")
        return [Notice(text, warning=True) for text in texts]

    def _of_the_upload(self, spans: list[Span]) -> list[Notice]:
        size = sum(span.end - span.start for span in spans)
        if size < _LARGE_UPLOAD_BYTES:
            return []
        seconds = 8 * size / (_TYPICAL_MBIT * 1e6)
        text = (
            f"{self.source.name} uploads {size / 1e6:,.0f} MB of starting weights, which takes "
            f"{seconds:,.0f} s at {_TYPICAL_MBIT} Mbit/s; to spare that, start the master with "
            "--weights and a safetensors file that has them"
        )
        return [Notice(text)]


def _differing(manifest: Manifest, peer: Peer) -> set[str]:
    pairs = zip(manifest.specs, peer.register.tensors, strict=True)
    return {ours.name for ours, theirs in pairs if ours.digest != theirs.digest}
