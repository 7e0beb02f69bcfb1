"""The course of local steps, to and from protobuf."""

import math

from ef21.common.algorithm.outer import Course
from ef21.common.algorithm.pacing import Pace
from ef21.common.errors import ProtocolError
from ef21.common.limits import MAX_LOCAL_STEPS
from ef21.v1 import round_pb2


def encode(course: Course) -> round_pb2.Course:
    steps, lag = course.pace
    return round_pb2.Course(
        steps=steps,
        lag=lag,
        trust=course.trust,
        sgd_share=course.sgd_share,
        eta=course.eta,
        likeness=course.likeness,
    )


def decode(wire: round_pb2.Course) -> Course:
    paced = wire.lag <= wire.steps and 0 < wire.steps <= MAX_LOCAL_STEPS
    shares = all(0 <= share <= 1 for share in (wire.trust, wire.sgd_share, wire.eta))
    if not (paced and shares and 0 <= wire.likeness < math.inf):
        raise ProtocolError("the course of local steps is out of bounds")
    likeness = wire.likeness if wire.HasField("likeness") else None
    return Course(Pace(wire.steps, wire.lag), likeness, wire.eta)
