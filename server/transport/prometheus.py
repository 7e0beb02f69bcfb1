"""A run's summary as Prometheus metrics, over plain HTTP."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socketserver import ThreadingMixIn
from typing import Any, get_args
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ef21.common import tally
from ef21.common.errors import InputError
from ef21.common.net.address import Address
from ef21.common.summary import Status, Summary, WorkerSummary

_MOST_CONNECTIONS = 32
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
        server = _Server(address)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    server.set_app(make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, name="ef21-prometheus", daemon=True).start()
    try:
        yield Address(address.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()


class _Handler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """prometheus_client's own gives any number of idle peers a thread and a descriptor for ever."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)
        self._latest: deque[socket.socket] = deque()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._latest.append(request)
        if len(self._latest) > _MOST_CONNECTIONS:
            with suppress(OSError):
                self._latest.popleft().shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scrape that times out or breaks off is no news to the run's owner."""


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
    yield CounterMetricFamily("ef21_rounds", "Rounds completed.", tally.rounds_played(summary))
    yield CounterMetricFamily("ef21_steps", "Steps completed.", summary.rounds)
    yield GaugeMetricFamily("ef21_local_steps", "The steps in a round.", summary.local_steps)
    yield CounterMetricFamily("ef21_training_seconds", "Time spent in rounds.", summary.seconds)
    yield GaugeMetricFamily("ef21_parameters", "Weights that are trained.", summary.parameters)
    if summary.planned_rounds is not None:
        yield GaugeMetricFamily("ef21_planned_rounds", "The job's steps.", summary.planned_rounds)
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
