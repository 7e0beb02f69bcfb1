"""What follows from a summary: its rounds beside its steps, and how idle its workers are."""

from ef21.common.summary import Summary, WorkerSummary

_MOSTLY = 0.5
_LEAST_ROUNDS = 10
"""The first rounds load kernels, so they say little of the rest."""


def rounds_played(summary: Summary) -> int:
    return summary.exchanges or summary.rounds


def takes_local_steps(summary: Summary) -> bool:
    return summary.local_steps > 1 or rounds_played(summary) < summary.rounds


def steps_as_member(worker: WorkerSummary, summary: Summary) -> int:
    return summary.rounds - sum(last - first + 1 for first, last in worker.missing_rounds)


def steps_contributed(worker: WorkerSummary, summary: Summary) -> int:
    """A round that closed without it counts as one of the mean length."""
    sat_out = worker.rounds_sat_out * summary.rounds // max(1, rounds_played(summary))
    return max(0, steps_as_member(worker, summary) - sat_out)


def advice(summary: Summary) -> str:
    """Empty, unless the workers are mostly idle and local steps have not been tried."""
    waiting = sum(worker.waiting_seconds for worker in summary.workers)
    total = waiting + sum(w.compute_seconds + w.compress_seconds for w in summary.workers)
    tried = summary.pace_reason or takes_local_steps(summary)
    if tried or summary.rounds < _LEAST_ROUNDS or waiting <= _MOSTLY * total:
        return ""
    return (
        f"Workers are idle {waiting / total:.0%} of the time, since every step waits for a round. "
        "method.local_steps = auto lets them compute meanwhile."
    )
