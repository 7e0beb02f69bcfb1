"""What a step would take on a given link, from a run whose own links cost nothing."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ef21.cli.report.run import Run
from ef21.cli.report.tables import Table
from ef21.cli.status_table import pace_of
from ef21.cli.units import format_bytes, format_duration
from ef21.common import tally
from ef21.common.algorithm import pacing
from ef21.common.errors import InputError

_SEGMENT_BYTES = 1448
_HEADER_BYTES = 66
"""Ethernet's, IPv4's and TCP's with timestamps, around each segment."""
_PACED_SHARE = 0.45
"""Of a round trip. Over that, TCP spreads a message too short to show it the link's speed."""
_BURST_SEGMENTS = 4
_LEAST_ROUNDS = 5
_WARM_UP_SHARE = 0.2
"""Of the rounds. The first ones load kernels and write a checkpoint."""
_ALIKE, _UNLIKE = 1.0, 0.0


@dataclass(frozen=True)
class Line:
    """Each worker's own link to the master."""

    megabits: float
    """Per second, in each direction."""
    rtt_ms: float

    def __post_init__(self) -> None:
        if not 1e-3 <= self.megabits <= 1e6:
            raise InputError(f"--mbit takes 0.001 to 1,000,000 Mbit/s, not {self.megabits:g}")
        if not 0 <= self.rtt_ms <= 1e6:
            raise InputError(f"--rtt takes 0 to 1,000,000 ms, not {self.rtt_ms:g}")

    def __str__(self) -> str:
        return f"{self.megabits:,g} Mbit/s and a round trip of {self.rtt_ms:,g} ms"

    def exchange_seconds(self, up: float, down: float) -> float:
        """A broadcast needs all of each update, so the two directions take turns."""
        return self.rtt_ms / 1e3 + self._sending_seconds(up) + self._sending_seconds(down)

    def _sending_seconds(self, size: float) -> float:
        segments = max(1, math.ceil(size / _SEGMENT_BYTES))
        on_the_wire = 8 * (size + _HEADER_BYTES * segments) / (1e6 * self.megabits)
        paced = _PACED_SHARE * (1 - _BURST_SEGMENTS / segments) * self.rtt_ms / 1e3
        return max(on_the_wire, paced)


class Outlook(NamedTuple):
    mode: str
    seconds: float
    """Of one step."""
    steps: int
    """In one round."""
    round_bytes: float
    """A worker's, both ways."""


class Forecast(NamedTuple):
    line: Line
    compute: float
    outlooks: list[Outlook]
    advice: list[str]

    @property
    def table(self) -> Table:
        headings = ["training", "a step", "computing", "steps a round", "bytes a step"]
        rows = [
            [
                *(mode, format_duration(seconds), f"{self.compute / seconds:.0%}"),
                *(f"{steps:,}", format_bytes(round_bytes / steps)),
            ]
            for mode, seconds, steps, round_bytes in self.outlooks
        ]
        return Table(headings, rows)


def forecast(run: Run, line: Line) -> Forecast:
    here, own = _measure(run)
    assert run.summary is not None
    size = run.summary.parameters
    sparse = own if run.takes_local_steps else [size * bits / 8 for bits in pacing.LOCAL_BITS]
    usual, timing = (
        here._replace(exchange=here.exchange + line.exchange_seconds(*sizes))
        for sizes in (own, sparse)
    )
    pace = pacing.fastest(timing, _ALIKE)
    # Dense training is spared compression, but neither side's pass over the model.
    dense = here.step + 2 * here.exchange + line.exchange_seconds(4 * size, 4 * size)
    outlooks = [
        Outlook("dense", dense, 1, 8 * size),
        Outlook("a round every step", pacing.seconds_per_step(usual, pacing.Pace()), 1, sum(own)),
        Outlook("local steps", pacing.seconds_per_step(timing, pace), pace.steps, sum(sparse)),
    ]
    return Forecast(line, here.step, outlooks, _advise(timing, dense, outlooks[1].seconds))


def _advise(timing: pacing.Timing, dense: float, every: float) -> list[str]:
    alike, unlike = (pacing.fastest(timing, likeness) for likeness in (_ALIKE, _UNLIKE))
    best = pacing.cost(timing, alike, _ALIKE)
    if dense < min(every, best):
        return ["Recommended: dense, with method.uplink = dense and method.value_bits = 32."]
    if alike.steps == 1 or every <= best:
        return ["Recommended: a round every step, which is the default, method.local_steps = 1."]
    seconds = format_duration(pacing.seconds_per_step(timing, unlike))
    return [
        f"Recommended: method.local_steps = auto. It needs roughly "
        f"{pacing.extra_steps(alike, _ALIKE):.1f}x the steps, and so reaches a loss about "
        f"{every / best:.1f}x sooner than a round every step.",
        f"That is for sites with like data. On unlike data a round would be {unlike.steps} "
        f"step{'s' * (unlike.steps > 1)}, of {seconds} each.",
    ]


def _measure(run: Run) -> tuple[pacing.Timing, tuple[float, float]]:
    """The times of the worker that is slowest, and a round's bytes on the link that is busiest."""
    summary, traffic = run.summary, run.traffic
    if summary is None or not run.timed:
        kind = "a worker's folder" if summary is None else "a simulation"
        raise InputError(f"a forecast needs the times of a master's run, and {run.label} is {kind}")
    paces = [pace for worker in summary.workers if (pace := pace_of(worker, summary))]
    # The ledger's last entry runs on to the workers' farewells.
    rounds, seconds = (
        along[traffic.rounds > 0][:-1] for along in (traffic.rounds, traffic.seconds)
    )
    if len(rounds) + 1 < _LEAST_ROUNDS or not paces:
        raise InputError(
            f"{run.label} is too short for a forecast; train for {_LEAST_ROUNDS} rounds at the "
            "least, and better for 100"
        )
    first = int(_WARM_UP_SHARE * len(rounds))
    period, steps = (float(np.diff(along[first:]).mean()) for along in (seconds, rounds))
    compute, compress, _ = max((pace.seconds for pace in paces), key=lambda times: sum(times[:2]))
    # The ledger's clock starts at the first update, and so leaves out what the first step imports.
    lead_in = max(0.0, summary.seconds - float(seconds[-1]) - period)
    step = min(max(compute - lead_in / summary.rounds, 0.0), period / steps)
    compress = min(compress * summary.rounds / tally.rounds_played(summary), period - steps * step)
    # The master's pass, and the worker's own over the broadcast, are of about one size.
    rest = period - steps * step - compress
    up, down = np.max([worker.round_bytes for worker in traffic.workers], axis=0).tolist()
    return pacing.Timing(step, compress + rest / 2, rest / 2), (up, down)
