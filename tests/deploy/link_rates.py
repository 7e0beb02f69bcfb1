"""The rates that a ledger implies."""

import numpy as np

WINDOW_SECONDS = 2.0
"""A row is dated when the master reads its socket, so a shorter window would time the master."""


def peak_megabits(ledger, worker, direction):
    """The highest rate between any row and the first that is a window later."""
    rows = [row for row in ledger if (row["worker"], row["direction"]) == (worker, direction)]
    times = np.array([float(row["time"]) for row in rows])
    totals = np.cumsum([int(row["socket_bytes"]) for row in rows])
    ends = np.searchsorted(times, times + WINDOW_SECONDS)
    (starts,) = np.nonzero(ends < len(times))
    ends = ends[starts]
    return max(8e-6 * (totals[ends] - totals[starts]) / (times[ends] - times[starts]))
