"""What the master writes into the run folder as the run proceeds, and at its end."""

import time

from ef21.common import tally
from ef21.common.errors import ProtocolError
from ef21.common.limits import MAX_METRICS, METRIC_ROUNDS
from ef21.common.names import POOLED, check_name, printable
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import as_toml
from ef21.common.storage import tensor_files
from ef21.common.storage.files import sync, write_text
from ef21.common.storage.ledger import Ledger, Totals
from ef21.common.storage.metrics_log import MetricsLog
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.server.core.actions import End, Notice
from ef21.server.core.coordinator import Coordinator
from ef21.server.core.status import summarize
from ef21.v1.master_pb2 import Report


class Logbook:
    def __init__(self, folder: RunFolder, coordinator: Coordinator) -> None:
        self._folder = folder
        self._coordinator = coordinator
        self.ledger = Ledger(folder.bandwidth)
        self._metrics = MetricsLog(folder.metrics)
        self._events = folder.events.open("a", encoding="utf-8", buffering=1)
        self._written_job: Job | None = None
        self._reported: dict[tuple[str, str], int] = {}

    def log(self, notice: Notice) -> None:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        level = "warning" if notice.warning else "info"
        self._events.write(f"{stamp} {level} {printable(notice.text)}\n")

    def take_report(self, worker: str, report: Report) -> None:
        names = self._metrics.latest[worker].keys() | {series.name for series in report.series}
        if len(names) > MAX_METRICS:
            raise ProtocolError(f"a worker may log at most {MAX_METRICS} different metrics")
        for series in report.series:
            check_name(series.name, "a metric's name")
            if not len(series.rounds) == len(series.values) == len(series.counts):
                raise ProtocolError("a metric's rounds, values and counts differ in number")
            if not all(series.counts):
                raise ProtocolError("a metric has a count of zero")
        for series in report.series:
            for number, value, count in zip(
                series.rounds, series.values, series.counts, strict=True
            ):
                # A worker repeats what a broken connection may have swallowed.
                if (
                    self._reported.get((worker, series.name), -1)
                    < number
                    <= self._coordinator.furthest_step
                ):
                    self._reported[worker, series.name] = number
                    self._metrics.add(number, worker, series.name, value, count)

    def flush(self) -> None:
        """Bring the logs up to date."""
        self._write_job()
        training = self._coordinator.training
        if training is not None and (workers := len(training.roster.members)):
            self._metrics.pool(workers=workers, before=self._coordinator.round - 2 * METRIC_ROUNDS)
        self.ledger.flush()

    def publish_status(self) -> Summary:
        """Write the state of the run as of the last flush, and return it."""
        summary = self._summarize()
        self._folder.write_status(_document(summary))
        return summary

    def close(self, end: End) -> Summary:
        self._write_job()
        self._metrics.close()
        self.ledger.close()
        self._events.close()
        summary = self._summarize()
        summary.status, summary.message = end.status, str(end.error or "")
        summary.waiting_for = []
        if self._still_finished:
            write_text(self._folder.status, self._folder.summary.read_text("utf-8"))
            return summary
        training = self._coordinator.training
        if training is not None and end.status != "diverged":
            state, agreement = training.run.state, training.run.charter.agreement
            summary.model_sha256 = state.sha256()
            tensor_files.write_model(self._folder.model, state, agreement)
        self._folder.write_status(_document(summary))
        if training is not None:
            # The summary vouches for all the rest, so it reaches the disk last.
            sync(self._folder.path)
            self._folder.write_summary(_document(summary))
        elif end.status == "failed":
            # They may be why it could not begin.
            self._folder.choices.unlink(missing_ok=True)
        return summary

    @property
    def _still_finished(self) -> bool:
        training = self._coordinator.training
        return training is not None and training.still_finished

    def _write_job(self) -> None:
        job = self._coordinator.lobby.job
        if job is not None and job is not self._written_job and not self._still_finished:
            self._folder.write_job(as_toml(job))
            self._written_job = job

    def _summarize(self) -> Summary:
        summary, pooled = summarize(self._coordinator), self._metrics.latest[POOLED]
        summary.time, summary.metrics = time.time(), dict(pooled)
        summary.loss, summary.test_accuracy = pooled.get("loss"), pooled.get("test_accuracy")
        for worker in summary.workers:
            up, down = (
                self.ledger.totals.get((worker.name, way), Totals()) for way in ("up", "down")
            )
            worker.payload_bytes_up, worker.payload_bytes_down = (
                up.payload_bytes,
                down.payload_bytes,
            )
            worker.message_bytes_up, worker.message_bytes_down = (
                up.message_bytes,
                down.message_bytes,
            )
            worker.socket_bytes_up, worker.socket_bytes_down = up.socket_bytes, down.socket_bytes
            steps = tally.steps_contributed(worker, summary), tally.steps_as_member(worker, summary)
            worker.dense_bytes = 4 * summary.parameters * sum(steps)
            worker.metrics = dict(self._metrics.latest[worker.name])
        return summary


def _document(summary: Summary) -> dict[str, object]:
    return summary.model_dump() | {"advice": tally.advice(summary)}
