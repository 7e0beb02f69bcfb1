"""A run's summary as Prometheus metrics, over plain HTTP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ef21.common.errors import InputError
from ef21.common.net.address import Address
from ef21.common.summary import Status, Summary, WorkerSummary

_WORKER_COUNTERS = {
    "dense_bytes": "What float32 vectors would have cost, both ways together.",
    "rounds_held_up": "Rounds in which its update was the last to arrive.",
    "rounds_sat_out": "Rounds that closed without it while it was a member.",
    "skipped_batches": "Batches whose gradient was not finite.",
    "resyncs": "Times that its replica was replaced.",
}
_LAYERS = {
    "payload": "Bytes of values and indices.",
    "message": "Bytes of whole messages.",
    "socket": "Bytes that the kernel counted, with HTTP/2 and TLS.",
}


@contextmanager
def exporting(address: Address, latest: Callable[[], Summary | None]) -> Iterator[Address]:
    """Serve from a thread, which calls `latest` for each scrape."""
    registry = CollectorRegistry()
    registry.register(_SummaryCollector(latest))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    try:
        yield Address(address.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()


class _SummaryCollector(Collector):
    def __init__(self, latest: Callable[[], Summary | None]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        if summary := self._latest():
            yield from _of_run(summary)
            yield from _worker_counters(summary.workers)
            yield from _worker_gauges(summary)


def _of_run(summary: Summary) -> Iterator[Metric]:
    status = GaugeMetricFamily("ef21_status", "1 for the run's present status.", labels=["status"])
    for name in get_args(Status):
        status.add_metric([name], name == summary.status)
    yield status
    yield GaugeMetricFamily("ef21_updated_timestamp_seconds", "The last update.", summary.time)
    yield CounterMetricFamily("ef21_rounds", "Rounds completed.", summary.rounds)
    yield CounterMetricFamily("ef21_training_seconds", "Time spent in rounds.", summary.seconds)
    yield GaugeMetricFamily("ef21_parameters", "Weights that are trained.", summary.parameters)
    if summary.planned_rounds is not None:
        yield GaugeMetricFamily("ef21_planned_rounds", "The job's rounds.", summary.planned_rounds)
    pooled = GaugeMetricFamily("ef21_metric", "The last pooled value.", labels=["name"])
    for name, value in summary.metrics.items():
        if value is not None:
            pooled.add_metric([name], value)
    yield pooled


def _worker_counters(workers: list[WorkerSummary]) -> Iterator[Metric]:
    def family(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"ef21_worker_{name}", meaning, labels=["worker", *labels])

    for layer, meaning in _LAYERS.items():
        counter = family(f"{layer}_bytes", meaning, "direction")
        for worker in workers:
            for direction in ("up", "down"):
                if (count := getattr(worker, f"{layer}_bytes_{direction}")) is not None:
                    counter.add_metric([worker.name, direction], count)
        yield counter
    counter = family("seconds", "Time in each part of a round.", "phase")
    for worker in workers:
        for phase in ("compute", "compress", "waiting"):
            counter.add_metric([worker.name, phase], getattr(worker, f"{phase}_seconds"))
    yield counter
    for name, meaning in _WORKER_COUNTERS.items():
        counter = family(name, meaning)
        for worker in workers:
            counter.add_metric([worker.name], getattr(worker, name))
        yield counter


def _worker_gauges(summary: Summary) -> Iterator[Metric]:
    def family(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ef21_worker_{name}", meaning, labels=["worker"])

    training = family("training", "1 while it takes part in rounds.")
    awaited = family("awaited", "1 while the open round waits for it.")
    error = family("compression_error", "The share that its compressor last left out.")
    waiting_for = set(summary.waiting_for)
    for worker in summary.workers:
        training.add_metric([worker.name], worker.status == "training")
        awaited.add_metric([worker.name], worker.name in waiting_for)
        if worker.compression_error is not None:
            error.add_metric([worker.name], worker.compression_error)
    yield from (training, awaited, error)
