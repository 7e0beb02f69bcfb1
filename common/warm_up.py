"""Loading kernels while a process waits for the others, so that no round has to wait for it."""

import numpy as np
import torch

from ef21.common import compressors, kernels
from ef21.common.compressors.base import Residual
from ef21.common.downlink import ExactDownlink
from ef21.common.layout import Layout
from ef21.common.methods.channel import Outbox
from ef21.common.replica import Replica
from ef21.common.settings.job import Job
from ef21.common.wire import vectors
from ef21.v1.vector_pb2 import Vector


def load_kernels(job: Job) -> None:
    """Play one round on a toy model, which compiles its CPU kernels or reads them from cache."""
    layout = Layout.of_shapes([(96, 96), (96,), (96, 96)])
    x = torch.from_numpy(np.random.default_rng(0).random(layout.size, np.float32))
    gradient = layout.split(x.clone())
    kernels.all_finite(gradient)
    # A user's own compressor may rely on its model, and a master does not have it.
    uplink = job.method.uplink if compressors.is_built_in(job.method.uplink) else "dense"
    outbox = Outbox(compressors.create(uplink, layout, value_bits=job.method.value_bits))
    outbox.measure = True
    outbox.send(Residual(torch.zeros_like(x), torch.zeros_like(x), gradient, 0.1))
    vector = Vector()
    vectors.encode(outbox.take(), vector)
    terms = [(0.5, vectors.decode(vector, layout.size))] * 2
    replica = Replica(layout, job.step, x)
    replica.absorb(ExactDownlink(cumulative=True).combine(terms, replica.estimate))
    replica.descend(replica.plan(1, [0.1], [0.0]))
