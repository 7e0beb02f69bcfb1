"""Loading kernels while a process waits for the others, so that no round has to wait for it."""

from dataclasses import replace

import numpy as np
import torch

from ef21.common import compressors, kernels
from ef21.common.algorithm.aggregator import Aggregator
from ef21.common.algorithm.replica import Change, Replica
from ef21.common.compressors.base import Residual
from ef21.common.layout import Layout
from ef21.common.methods.channel import Outbox
from ef21.common.payload import Payload
from ef21.common.protocol import vectors
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import choose_downlink, choose_uplink
from ef21.v1.vector_pb2 import Vector


def load_kernels(job: Job) -> None:
    """Play one round on a toy model, which compiles its CPU kernels or reads them from cache."""
    *slots, table = Layout.of_shapes([(96, 96), (96,), (96, 96), (192, 96)]).slots
    layout = Layout((*slots, replace(table, embedding=True)))
    x = torch.from_numpy(np.random.default_rng(0).random(layout.size, np.float32))
    gradient = layout.split(x.clone())
    kernels.all_finite(gradient)
    kernels.norms(gradient)
    # A user's own compressor may rely on its model, and a master does not have it.
    uplink = choose_uplink(job) if compressors.is_built_in(job.method.uplink) else "dense"
    bits, adaptive = job.method.value_bits, job.step.adaptive
    outbox = Outbox(compressors.create(uplink, layout, value_bits=bits, adaptive_step=adaptive))
    outbox.measure = True
    outbox.send(Residual(torch.zeros_like(x), torch.zeros_like(x), gradient, 0.1))
    replica = Replica(layout, job.shared_step, x)
    downlink = choose_downlink(job, [job.method.uplink])
    downlink = downlink if compressors.is_built_in(downlink) else "exact"
    updates = [(0.5, _as_received(outbox.take(), layout))] * 2
    aggregator = Aggregator(job, layout, replica.estimate, downlink)
    ((weight, answer),) = aggregator.answer(updates, replica.estimate).terms
    change = Change(((weight, _as_received(answer, layout)),))
    replica.advance(change, replica.plan(change, 1, [0.1], [0.0], 0.1))


def _as_received(payload: Payload, layout: Layout) -> Payload:
    vector = Vector()
    vectors.encode(payload, vector)
    return vectors.decode(vector, layout.size)
