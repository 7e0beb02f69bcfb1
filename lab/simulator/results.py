"""Plays a simulation to its end, and writes the same run folder as the cluster."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ef21.common.algorithm import batch_norm as normalization
from ef21.common.errors import Diverged, InputError
from ef21.common.limits import MAX_WORKERS
from ef21.common.names import POOLED
from ef21.common.protocol.history import History, Position
from ef21.common.protocol.manifest import BUFFER, TRAINED, Manifest
from ef21.common.protocol.shared_state import SharedState
from ef21.common.settings.resolve import as_toml
from ef21.common.storage import tensor_files
from ef21.common.storage.ledger import Entry, Ledger
from ef21.common.storage.metrics_log import MetricsLog
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Status, Summary, WorkerSummary
from ef21.lab.simulator.simulation import Point, Simulation, Watch, unwatched
from ef21.v1.model_pb2 import TensorSpec

log = logging.getLogger("ef21")

_STATUS_SECONDS = 2.0
_MOST_LEDGER_ROWS = 100_000
"""Beyond this, one row of bandwidth.csv sums several rounds."""


class SimulatedSummary(Summary):
    """`workers` lists the first `MAX_WORKERS`. The costs here are means over all of them."""

    simulated: bool = True
    objective: float | None = None
    grad_norm_sq: float | None = None
    paper_bits_up: float = 0.0
    payload_bytes_up: float = 0.0
    payload_bytes_down: float = 0.0


@dataclass(frozen=True)
class Result:
    summary: SimulatedSummary
    curve: list[Point]
    """The start, and each evaluation."""
    weights: dict[str, Tensor]
    """The model's `state_dict`."""


def record(simulation: Simulation, folder: RunFolder | None, watch: Watch = unwatched) -> Result:
    """Run to the end, then release the folder. A run that ends early still leaves its summary."""
    with ExitStack() as stack:
        recorder = _Recorder(simulation, folder, stack)
        try:
            recorder.play(watch)
        except Diverged as error:
            recorder.finish("diverged", str(error))
            raise
        except KeyboardInterrupt:
            recorder.finish("stopped")
            raise
        return recorder.finish("done")


class _Recorder:
    def __init__(self, simulation: Simulation, folder: RunFolder | None, stack: ExitStack) -> None:
        self._simulation = simulation
        self._folder = folder
        self._curve: list[Point] = []
        self._names = [f"worker-{i}" for i in range(min(simulation.job.workers, MAX_WORKERS))]
        self._status_due = time.monotonic()
        self._started = self._last_round = 0.0
        self._logs = None
        if folder is not None:
            stack.callback(folder.release)
            folder.require_unused()
            if folder.metrics.exists() or folder.bandwidth.exists():
                raise InputError(f"{folder.path} holds another run's logs; choose a new --out")
            folder.write_job(as_toml(simulation.job))
            self._write_status()
            self._logs = _Logs(simulation, folder, self._names)
            stack.callback(self._logs.close)

    def play(self, watch: Watch) -> None:
        simulation, rounds = self._simulation, self._simulation.rounds
        every = simulation.job.task.evaluate_every or max(1, rounds // 10)
        buffers = simulation.problem.buffers

        def after_round(simulation: Simulation) -> None:
            self._last_round = time.monotonic()
            if self._logs is not None:
                self._logs.after_round()
            self._write_status()
            if buffers and buffers.fixed_round == simulation.done:
                log.warning(normalization.NOTICE)
            watch(simulation)

        for mark in range(0, rounds + every, every):
            if not simulation.done:
                self._started = self._last_round = time.monotonic()
            simulation.advance(min(mark, rounds), after_round)
            self._curve.append(simulation.evaluate(scored=mark > 0))
            if self._logs is not None:
                self._logs.write_point(self._curve[-1])

    def finish(self, status: Status, message: str = "") -> Result:
        state = _shared_state(self._simulation)
        summary = self._summarize(None if status == "diverged" else state.sha256())
        summary.status, summary.message = status, message
        if self._folder is not None:
            if status != "diverged":
                agreement = self._simulation.problem.agreement
                tensor_files.write_model(self._folder.model, state, agreement)
            self._folder.write_summary(summary.model_dump())
            self._folder.write_status(summary.model_dump())
        layout = state.replica.layout
        pieces = zip(layout.slots, layout.split(state.replica.x), strict=True)
        weights = {slot.name: piece.view(slot.shape) for slot, piece in pieces}
        return Result(summary, self._curve, weights | state.extras)

    def _write_status(self) -> None:
        if self._folder is not None and time.monotonic() >= self._status_due:
            summary = self._summarize(None)
            summary.status = "training"
            for worker in summary.workers:
                worker.status = "training"
            self._folder.write_status(summary.model_dump())
            self._status_due = time.monotonic() + _STATUS_SECONDS

    def _summarize(self, sha256: str | None) -> SimulatedSummary:
        simulation, job = self._simulation, self._simulation.job
        traffic, size = simulation.links.traffic, simulation.problem.layout.size
        cost, down = simulation.cost(), int(traffic.down.sum())
        workers = [
            WorkerSummary(
                name=name,
                model_sha256=sha256,
                round=simulation.done,
                payload_bytes_up=up,
                payload_bytes_down=down,
                message_bytes_up=up,
                message_bytes_down=down,
                dense_bytes=8 * size * simulation.done,
                samples=samples,
                uplink=job.method.uplink,
            )
            for name, up, samples in zip(
                self._names, traffic.up.sum(0).tolist(), simulation.problem.samples, strict=False
            )
        ]
        last = self._curve[-1] if self._curve else None
        for worker, name, mean, _ in last.scores if last else ():
            if worker < len(workers):
                workers[worker].metrics[name] = mean
        metrics = last.metrics if last else {}
        return SimulatedSummary(
            time=time.time(),
            rounds=simulation.done,
            exchanges=simulation.exchanges,
            local_steps=int(job.method.local_steps),
            planned_rounds=job.rounds,
            planned_workers=job.workers,
            seconds=self._last_round - self._started,
            loss=metrics.get("loss"),
            test_accuracy=metrics.get("test_accuracy"),
            objective=metrics.get("objective"),
            grad_norm_sq=metrics.get("grad_norm_sq"),
            metrics=dict(metrics),
            model_sha256=sha256,
            parameters=size,
            method=job.method.name,
            downlink=simulation.links.downlink_name,
            paper_bits_up=cost.paper_bits,
            payload_bytes_up=cost.bytes_up,
            payload_bytes_down=down,
            workers=workers,
        )


class _Logs:
    """metrics.csv and bandwidth.csv. Nothing is framed, so a message's bytes are its payload's."""

    def __init__(self, simulation: Simulation, folder: RunFolder, names: list[str]) -> None:
        self._simulation = simulation
        self._names = names
        self._metrics = MetricsLog(folder.metrics)
        self._ledger = Ledger(folder.bandwidth)
        self._stride = math.ceil(2 * len(names) * simulation.rounds / _MOST_LEDGER_ROWS)
        self._booked_exchanges = 0
        self._booked = np.zeros((2, len(names) + 1), np.int64)

    def after_round(self) -> None:
        if self._simulation.exchanges >= self._booked_exchanges + self._stride:
            self._book()

    def write_point(self, point: Point) -> None:
        counts: dict[str, int] = {}
        for worker, name, mean, count in point.scores:
            counts[name] = counts.get(name, 0) + count
            if worker < len(self._names):
                self._metrics.write(point.round, self._names[worker], name, mean, count)
        samples = sum(self._simulation.problem.samples)
        for name, value in point.metrics.items():
            self._metrics.write(point.round, POOLED, name, value, counts.get(name, samples))

    def close(self) -> None:
        if self._simulation.exchanges > self._booked_exchanges:
            self._book()
        self._metrics.close()
        self._ledger.close()

    def _book(self) -> None:
        traffic, number = self._simulation.links.traffic, self._simulation.done
        totals = np.column_stack([traffic.up[:, : len(self._names)], traffic.down])
        *ups, down = (
            Entry("round", number, sum(s), *s) for s in (totals - self._booked).T.tolist()
        )
        for name, up in zip(self._names, ups, strict=True):
            self._ledger.write(name, "up", up, None)
            self._ledger.write(name, "down", down, None)
        self._booked, self._booked_exchanges = totals, self._simulation.exchanges


def _shared_state(simulation: Simulation) -> SharedState:
    """What a master would hold now, as far as the model file and its hash depend on it."""
    buffers = simulation.problem.buffers.shared if simulation.problem.buffers else {}
    specs = [
        TensorSpec(name=slot.name, shape=slot.shape, dtype="float32", role=TRAINED)
        for slot in simulation.problem.layout.slots
    ]
    for name, buffer in buffers.items():
        dtype = str(buffer.dtype).removeprefix("torch.")
        specs.append(TensorSpec(name=name, shape=buffer.shape, dtype=dtype, role=BUFFER))
    state = SharedState(Manifest(specs), simulation.replica)
    state.extras = buffers
    state.history = History(Position(simulation.done, 0))
    return state
