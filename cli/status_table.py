"""What `ef21 status` shows: each worker's bytes, rates and times, between two summaries."""

from typing import NamedTuple

from rich.console import Console, Group
from rich.text import Text

from ef21.cli import progress
from ef21.cli.runs import StoredSummary
from ef21.cli.terminal import build_table
from ef21.cli.units import format_bytes, format_duration, format_number, prefix_for
from ef21.common import tally
from ef21.common.names import listing, natural_order, printable
from ef21.common.summary import Summary, WorkerSummary

_STYLES = {"joining": "cyan", "away": "yellow", "gone": "red", "left": "dim"}
_LINES_AROUND_ROWS = 14


class Reading(NamedTuple):
    summary: StoredSummary
    alarm: str = ""
    """Why the summary is not of the present."""


class Pace(NamedTuple):
    """A worker's means over some of its rounds."""

    seconds: tuple[float, float, float]
    """In compute, compression and waiting, for one step."""
    held_up: float
    """The share of the run's rounds in which its update came last."""


class _Activity(NamedTuple):
    worker: WorkerSummary
    bits_per_second: tuple[float, float] | None
    pace: Pace | None


def pace_of(
    worker: WorkerSummary,
    summary: Summary,
    before: WorkerSummary | None = None,
    earlier: Summary | None = None,
) -> Pace | None:
    """Since `before`, or over the whole run. None if it took part in no round that was timed."""
    before, earlier = before or WorkerSummary(name=worker.name), earlier or Summary()
    own = tally.steps_contributed(worker, summary) - tally.steps_contributed(before, earlier)
    rounds = tally.rounds_played(summary) - tally.rounds_played(earlier)
    compute = worker.compute_seconds - before.compute_seconds
    compress = worker.compress_seconds - before.compress_seconds
    waiting = worker.waiting_seconds - before.waiting_seconds
    if own <= 0 or rounds <= 0 or min(compute, compress, waiting) < 0:
        return None
    held_up = (worker.rounds_held_up - before.rounds_held_up) / rounds
    seconds = (compute / own, compress / own, waiting / own)
    return Pace(seconds, held_up) if any(seconds) else None


def draw(
    console: Console,
    title: str,
    reading: Reading,
    earlier: Summary | None,
    *,
    height: int | None = None,
) -> Group:
    """With a `height`, show the workers that fit: those absent, then those most waited on."""
    summary = reading.summary
    current = not (summary.ended or reading.alarm)
    if not current or earlier is None or earlier.time >= summary.time:
        earlier = None
    activities = _measure(summary, earlier, with_means=not current)
    activities.sort(key=_need_of_attention, reverse=True)
    shown = activities[: max(1, height - _LINES_AROUND_ROWS)] if height else activities[:]
    shown.sort(key=lambda activity: natural_order(activity.worker.name))

    fastest = max((max(a.bits_per_second or (0,)) for a in shown), default=0)
    scale, prefix = prefix_for(fastest)
    headings = (
        *("worker", "state", "up", f"up\n{prefix}bit/s", "down", f"down\n{prefix}bit/s"),
        *("compute\nms", "compress\nms", "wait\nms", "last"),
    )
    rows = [_row(activity, scale, with_state=not summary.ended) for activity in shown]
    notes = _notes(reading, activities, earlier)
    if len(shown) < len(activities):
        notes.insert(0, Text(f"{len(activities) - len(shown)} more workers; --once lists all."))
    table = Group(Text(), build_table(console, headings, rows), Text()) if rows else Group()
    return Group(*_heading(title, summary, earlier), table, *notes)


def _need_of_attention(activity: _Activity) -> tuple[bool, float]:
    return activity.worker.status != "training", activity.pace.held_up if activity.pace else 0


def _measure(summary: StoredSummary, earlier: Summary | None, with_means: bool) -> list[_Activity]:
    known = {worker.name: worker for worker in earlier.workers} if earlier else {}
    activities = []
    for worker in summary.workers:
        rates, pace = None, None
        if earlier and (before := known.get(worker.name)):
            per_byte = 8 / (summary.time - earlier.time)
            (up, down), (was_up, was_down) = worker.wire_bytes, before.wire_bytes
            rates = (max(0, up - was_up) * per_byte, max(0, down - was_down) * per_byte)
            pace = pace_of(worker, summary, before, earlier)
        elif with_means and summary.seconds and not summary.simulated:
            # The set-up's bytes crossed before these seconds, so they would inflate the rate.
            per_byte = 8 / summary.seconds
            rates = (worker.payload_bytes_up * per_byte, worker.payload_bytes_down * per_byte)
        if earlier is None or earlier.rounds == summary.rounds:
            pace = pace_of(worker, summary)
        activities.append(_Activity(worker, rates, pace))
    return activities


def _row(activity: _Activity, scale: int, *, with_state: bool) -> list[str | Text]:
    worker, rates, pace = activity
    up, down = map(format_bytes, worker.wire_bytes)
    up_rate, down_rate = (format_number(rate / scale) for rate in rates) if rates else ("", "")
    times = [format_number(1000 * seconds) for seconds in pace.seconds] if pace else [""] * 3
    unusual = with_state and worker.status in _STYLES
    state = Text(worker.status, _STYLES[worker.status]) if unusual else ""
    last = f"{pace.held_up:.0%}" if pace else ""
    return [worker.name, state, up, up_rate, down, down_rate, *times, last]


def _heading(title: str, summary: StoredSummary, earlier: Summary | None) -> list[Text]:
    facts = [summary.status + (" (simulated)" if summary.simulated else "")]
    if summary.status == "waiting" and summary.planned_workers:
        here = sum(worker.status in ("joining", "training") for worker in summary.workers)
        facts.append(f"{here} of {summary.planned_workers} workers are here")
    if summary.rounds or summary.status != "waiting":
        stalled = earlier is not None and earlier.rounds == summary.rounds
        pace = 0.0 if stalled else progress.steps_per_second(summary, earlier)
        facts += progress.describe_round(summary, pace)
        facts.append(f"{format_duration(summary.seconds)} in all")
    lines = [Text.assemble((printable(title), "bold"), "  ", "  ".join(facts))]
    if summary.rounds:
        described = (progress.describe_quality(summary), progress.describe_traffic(summary))
        lines += [Text("  ".join(line)) for line in described if line]
        lines += map(Text, progress.describe_pace(summary))
    return lines


def _notes(reading: Reading, activities: list[_Activity], earlier: Summary | None) -> list[Text]:
    summary, notes = reading.summary, []
    paced = [(pace.held_up, worker.name) for worker, _, pace in activities if pace]
    if earlier and earlier.rounds == summary.rounds and summary.waiting_for:
        names = listing(summary.waiting_for)
        number = tally.rounds_played(summary) + 1
        notes.append(Text(f"Round {number} is waiting for {names}.", "yellow"))
    elif len(paced) > 1:
        share, name = max(paced)
        # By chance alone, each of n equal workers is last in one round of n.
        if share >= min(0.75, 2 / len(paced)):
            verb = "held" if summary.ended else "holds"
            sentence = f"{printable(name)} {verb} the rounds up: it was last in {share:.0%}."
            notes.append(Text(sentence, "yellow"))
        else:
            notes.append(Text("No one worker sets the pace."))
    if advice := tally.advice(summary):
        notes.append(Text(advice, "yellow"))
    if earlier is None and any(activity.bits_per_second for activity in activities):
        notes.append(Text("Rates are means of the payload over the whole run.", "dim"))
    if paced:
        unit = progress.unit_of(summary)
        legend = f"Times are per {unit}. Last: the share of rounds in which its update came last."
        notes.append(Text(legend, "dim"))
    alarms = (summary.message, reading.alarm)
    return notes + [Text(printable(alarm), "bold red") for alarm in alarms if alarm]
