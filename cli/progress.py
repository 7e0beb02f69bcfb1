"""A master's terminal: live progress, or plain lines in a log, and the closing table."""

import time

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ef21.cli.terminal import build_table, plain_console
from ef21.cli.units import (
    format_bytes,
    format_duration,
    format_number,
    format_rounds,
    format_saving,
)
from ef21.common import tally
from ef21.common.names import listing, printable
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary, WorkerSummary
from ef21.server.core.actions import Notice

_FIRST_LINE_SECONDS = 1.0
_LONGEST_LINE_SECONDS = 30.0
_PATIENT_SECONDS = 5.0
_HEADINGS = (
    *("worker", "samples", "loss"),
    *("payload\nup", "payload\ndown", "socket\nup", "socket\ndown", "replica"),
)


class Display:
    def __init__(self, *, live: bool = True) -> None:
        self._console = plain_console()
        self._interactive = live and self._console.is_terminal
        self._live: Live | None = None
        self._shown: Summary | None = None
        self._began = self._last_line = time.monotonic()
        self._pace = 0.0

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def notice(self, notice: Notice) -> None:
        prefix = "warning: " if notice.warning else ""
        self.say(prefix + printable(notice.text), "yellow" if notice.warning else "dim")

    def progress(self, summary: Summary) -> None:
        now = time.monotonic()
        if summary.status != "training":
            self._began = now
            return
        # Lines thin out as a run goes on, so that a log of days stays readable.
        interval = min(max(_FIRST_LINE_SECONDS, (now - self._began) / 10), _LONGEST_LINE_SECONDS)
        advanced = summary.rounds > (self._shown.rounds if self._shown else 0)
        if advanced and (self._interactive or now - self._last_line >= interval):
            self._pace = steps_per_second(summary, self._shown)
            self._shown, self._last_line = summary, now
            if not self._interactive:
                facts = [*describe_quality(summary), *describe_traffic(summary)]
                self.say("  ".join([*describe_round(summary, self._pace), *facts]))
        if self._interactive:
            self._draw(summary, now - max(self._last_line, self._began))

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def conclude(self, summary: Summary, folder: RunFolder) -> None:
        workers = summary.workers
        rows = [_closing_row(worker, summary) for worker in workers]
        self._console.print(build_table(self._console, _HEADINGS, rows))
        for worker in workers:
            if worker.missing_rounds:
                self.say(describe_absence(worker, summary), "yellow")
            if _differs(worker, summary):
                self.say(
                    f"{worker.name} ended with other weights than the master's, since something "
                    f"other than its optimizer wrote to them. Load {folder.model} there.",
                    "bold red",
                )
            if worker.skipped_batches:
                count = worker.skipped_batches
                self.say(f"{worker.name} skipped {count} batches that were not finite.", "yellow")
        length = f"{tally.rounds_played(summary):,} rounds in {format_duration(summary.seconds)}"
        if tally.takes_local_steps(summary):
            length = f"{summary.rounds:,} steps and {length}"
        self.say(", ".join([length, *describe_quality(summary)]), "bold")
        self.say(", ".join(describe_traffic(summary)), "bold")
        for line in describe_pace(summary):
            self.say(line)
        if advice := tally.advice(summary):
            self.say(advice, "yellow")
        self.say(f"Results are in {folder.path}")

    def _draw(self, summary: Summary, open_seconds: float) -> None:
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        facts = describe_round(summary, self._pace)
        if open_seconds > _PATIENT_SECONDS and summary.waiting_for:
            facts[1:] = [f"{open_seconds:.0f} s waiting for {listing(summary.waiting_for)}"]
        elif summary.planned_rounds and self._pace:
            left = (summary.planned_rounds - summary.rounds) / self._pace
            facts.append(f"{format_duration(max(1, round(left)))} left")
        head = Table.grid(padding=(0, 2))
        bar = ProgressBar(summary.planned_rounds, summary.rounds, width=24)
        head.add_row(bar, Text("  ".join(facts)))
        parts = describe_quality, describe_traffic, describe_pace
        lines = ("  ".join(describe(summary)) for describe in parts)
        self._live.update(Group(head, *(Text(line) for line in lines if line)), refresh=True)


def steps_per_second(summary: Summary, earlier: Summary | None) -> float:
    """Since `earlier` or, if no round has closed since, over the whole run."""
    if earlier is None or earlier.rounds >= summary.rounds:
        earlier = Summary()
    seconds = summary.seconds - earlier.seconds
    return (summary.rounds - earlier.rounds) / seconds if seconds > 0 else 0.0


def unit_of(summary: Summary) -> str:
    """What `summary.rounds` counts."""
    return "step" if tally.takes_local_steps(summary) else "round"


def describe_round(summary: Summary, pace: float) -> list[str]:
    planned = f"/{summary.planned_rounds}" if summary.planned_rounds else ""
    unit = unit_of(summary)
    facts = [f"{unit} {summary.rounds}{planned}"]
    if pace >= 1:
        facts.append(f"{format_number(pace)} {unit}s/s")
    elif pace:
        facts.append(f"{format_duration(1 / pace)} a {unit}")
    if tally.takes_local_steps(summary):
        facts.append(f"round {tally.rounds_played(summary)}")
    return facts


def describe_pace(summary: Summary) -> list[str]:
    """The length of a round, where local steps set it."""
    if not (summary.pace_reason or tally.takes_local_steps(summary)):
        return []
    steps = f"{summary.local_steps:,} local step{'s' * (summary.local_steps > 1)} a round"
    return [printable(f"{steps}: {summary.pace_reason}" if summary.pace_reason else steps)]


def describe_absence(worker: WorkerSummary, summary: Summary) -> str:
    stretches = format_rounds(worker.missing_rounds)
    return f"The data of {worker.name} was missing in {unit_of(summary)}s {stretches}."


def describe_quality(summary: Summary) -> list[str]:
    facts = [] if summary.loss is None else [f"loss {summary.loss:.4g}"]
    if summary.test_accuracy is not None:
        facts.append(f"test accuracy {summary.test_accuracy:.1%}")
    return facts


def describe_traffic(summary: Summary) -> list[str]:
    up, down = summary.wire_bytes
    facts = [f"up {format_bytes(up)}", f"down {format_bytes(down)}"]
    return facts if summary.saving is None else [*facts, format_saving(summary.saving)]


def _differs(worker: WorkerSummary, summary: Summary) -> bool:
    hashes = {worker.model_sha256, summary.model_sha256} - {None}
    return worker.round == summary.rounds and len(hashes) > 1


def _closing_row(worker: WorkerSummary, summary: Summary) -> list[str | Text]:
    replica: str | Text
    if worker.model_sha256 is None:
        replica = "unknown"
    elif worker.round != summary.rounds:
        replica = f"{unit_of(summary)} {worker.round}"
    else:
        replica = Text("differs", "bold red") if _differs(worker, summary) else "equal"
    loss = worker.metrics.get("loss")
    payload = (worker.payload_bytes_up, worker.payload_bytes_down)
    return [
        worker.name,
        f"{worker.samples:,}" if worker.samples else "",
        "" if loss is None else f"{loss:.4g}",
        *map(format_bytes, (*payload, worker.socket_bytes_up, worker.socket_bytes_down)),
        replica,
    ]
