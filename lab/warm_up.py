"""Compiling kernels ahead of the first round, and only once if `ef21 run` then forks."""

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


def compile_kernels(job: Job) -> None:
    """Play one round on a toy model, which compiles the job's kernels or loads them from cache."""
    layout = Layout.of_shapes([(96, 96), (96,), (96, 96)])
    x = torch.randn(layout.size, generator=torch.Generator().manual_seed(0))
    gradient = layout.split(x.clone())
    kernels.all_finite(gradient)
    outbox = Outbox(compressors.create(job.method.uplink, layout, value_bits=job.method.value_bits))
    outbox.measure = True
    outbox.send(Residual(torch.zeros_like(x), torch.zeros_like(x), gradient, job.method.eta))
    vector = Vector()
    vectors.encode(outbox.take(), vector)
    terms = [(0.5, vectors.decode(vector, layout.size))] * 2
    replica = Replica(layout, job.step, x)
    replica.absorb(ExactDownlink(cumulative=True).combine(terms, replica.estimate))
    replica.descend(replica.plan(1, [job.step.size], [0.0]))
