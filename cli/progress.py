"""A master's terminal: live progress, or plain lines in a log, and the closing table."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ef21.cli.units import format_bytes, format_rounds
from ef21.common.names import printable
from ef21.common.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.server.actions import Notice

_FIRST_LINE_SECONDS = 1.0
_LONGEST_LINE_SECONDS = 30.0


class Display:
    def __init__(self, *, live: bool = True) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._interactive = live and self._console.is_terminal
        self._live: Live | None = None
        self._shown: Summary | None = None
        self._began = self._last_line = time.monotonic()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def notice(self, notice: Notice) -> None:
        prefix = "warning: " if notice.warning else ""
        self.say(prefix + printable(notice.text), "yellow" if notice.warning else "dim")

    def progress(self, summary: Summary) -> None:
        if summary.status != "training":
            self._began = time.monotonic()
            return
        now = time.monotonic()
        if self._interactive:
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
            bar = ProgressBar(summary.planned_rounds, summary.rounds, width=60)
            self._live.update(Group(Text(self._line(summary)), bar), refresh=True)
            return
        # Lines thin out as a run goes on, so that a log of days stays readable.
        interval = min(max(_FIRST_LINE_SECONDS, (now - self._began) / 10), _LONGEST_LINE_SECONDS)
        advanced = summary.rounds > (self._shown.rounds if self._shown else 0)
        if advanced and now - self._last_line >= interval:
            self._last_line = now
            self.say(self._line(summary))

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def conclude(self, summary: Summary, folder: RunFolder) -> None:
        table = _closing_table(summary)
        needed = self._console.measure(table, options=self._console.options.update(width=500))
        if not self._console.is_terminal:
            self._console.width = max(self._console.width, needed.maximum)
        self._console.print(table)
        for worker in summary.workers:
            if worker.missing_rounds:
                rounds = format_rounds(worker.missing_rounds)
                self.say(f"The data of {worker.name} was missing in rounds {rounds}.", "yellow")
            if worker.skipped_batches:
                count = worker.skipped_batches
                self.say(f"{worker.name} skipped {count} batches that were not finite.", "yellow")
        facts = [f"{summary.rounds:,} rounds in {summary.seconds:.1f} s", *_measures(summary)]
        self.say(", ".join(facts), "bold")
        self.say(f"Results are in {folder.path}")

    def _line(self, summary: Summary) -> str:
        before, self._shown = self._shown or summary.model_copy(), summary
        rounds, seconds = summary.rounds - before.rounds, summary.seconds - before.seconds
        if not rounds:
            rounds, seconds = summary.rounds, summary.seconds
        planned = f"/{summary.planned_rounds}" if summary.planned_rounds else ""
        rate = f"{rounds / max(seconds, 1e-9):.3g} rounds/s"
        return "  ".join([f"round {summary.rounds}{planned}", rate, *_measures(summary)])


def _measures(summary: Summary) -> list[str]:
    up, down = summary.wire_bytes
    measures = [] if summary.loss is None else [f"loss {summary.loss:.4g}"]
    if summary.test_accuracy is not None:
        measures.append(f"test accuracy {summary.test_accuracy:.1%}")
    measures += [f"up {format_bytes(up)}", f"down {format_bytes(down)}"]
    if summary.saving is not None:
        measures.append(f"{summary.saving:.1f}x fewer bytes than dense")
    return measures


def _closing_table(summary: Summary) -> Table:
    table = Table("worker", box=None, pad_edge=False)
    for heading in ("samples", "loss", "payload up", "payload down", "socket up", "socket down"):
        table.add_column(heading, justify="right")
    table.add_column("replica")
    for worker in summary.workers:
        loss = worker.metrics.get("loss")
        if worker.model_sha256 is None:
            replica = "unknown"
        elif worker.round != summary.rounds:
            replica = f"round {worker.round}"
        else:
            replica = "equal" if worker.model_sha256 == summary.model_sha256 else "DIFFERS"
        counts = (worker.payload_bytes_up, worker.payload_bytes_down)
        table.add_row(
            Text(worker.name),
            f"{worker.samples:,}" if worker.samples else "",
            "" if loss is None else f"{loss:.4g}",
            *map(format_bytes, (*counts, worker.socket_bytes_up, worker.socket_bytes_down)),
            replica,
        )
    return table
