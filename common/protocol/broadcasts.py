"""A broadcast's change in ĝ and its step, to and from protobuf."""

from collections.abc import Sequence

import numpy as np

from ef21.common.algorithm.replica import Change, Step
from ef21.common.errors import Diverged, ProtocolError
from ef21.common.protocol import vectors
from ef21.common.protocol.manifest import Manifest
from ef21.v1 import round_pb2
from ef21.v1.round_pb2 import Broadcast

FLOAT32_MAX = float(np.finfo(np.float32).max)


def encode_change(change: Change, into: Broadcast) -> None:
    into.from_zero = change.from_zero
    for weight, payload in change.terms:
        vectors.encode(payload, into.terms.add(weight=weight).vector)


def decode_change(broadcast: Broadcast, size: int) -> Change:
    terms = []
    for term in broadcast.terms[:]:
        if not -1 <= (weight := term.weight) <= 1:
            raise ProtocolError("a broadcast has a weight outside [-1, 1]")
        terms.append((weight, vectors.decode(term.vector, size)))
    return Change(tuple(terms), broadcast.from_zero)


def encode_step(step: Step, into: Broadcast) -> None:
    if not _finite(step):
        raise Diverged("the step is no longer finite")
    into.step.rates.extend(step.rates)
    if step.keeps != (1,) * len(step.keeps):
        into.step.keeps.extend(step.keeps)
    into.step.correction, into.step.eta = step.correction, step.eta
    if step.fade is not None:
        into.step.fade = step.fade
    into.step.idle.extend(step.idle)


def decode_step(wire: round_pb2.Step, manifest: Manifest) -> Step:
    groups, idle = manifest.groups, decode_idle(wire.idle, manifest)
    rates, keeps = tuple(wire.rates[:]), tuple(wire.keeps[:]) or (1.0,) * groups
    step = Step(rates, keeps, wire.correction, wire.eta, idle)
    if wire.HasField("fade"):
        step.fade = wire.fade
        if wire.fade != wire.eta:
            raise ProtocolError("a step's own fade must be its η")
    if not (len(step.rates) == len(step.keeps) == groups and _finite(step)):
        raise ProtocolError("a step needs one finite rate for each parameter group")
    return step


def decode_idle(indices: Sequence[int], manifest: Manifest) -> Sequence[int]:
    count = len(manifest.trained)
    if indices and (len(indices) > count or max(indices) >= count):
        raise ProtocolError("an idle tensor is not in the table")
    return indices[:]


def _finite(step: Step) -> bool:
    return all(abs(scalar) <= FLOAT32_MAX for scalar in (*step.rates, *step.keeps, step.correction))
