"""What the simulator minimizes. The two synthetic problems also run on the real cluster."""

from collections.abc import Callable
from pathlib import Path

from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.lab.problems.base import Problem
from ef21.lab.problems.counterexample import Counterexample
from ef21.lab.problems.quadratic import Quadratic
from ef21.lab.problems.synthetic import Synthetic, SyntheticTask

__all__ = ["SYNTHETIC", "Problem", "build", "synthetic_task"]

SYNTHETIC: dict[str, Callable[[Job], Synthetic]] = {
    "quadratic": Quadratic,
    "counterexample": Counterexample,
}
"""The values of `task.model` that need no data."""


def synthetic_task(job: Job, index: int) -> SyntheticTask:
    """Worker `index`'s function, in the shape of a `Task`."""
    if not 0 <= index < job.workers:
        raise InputError(
            f"task.model = {job.task.model} has functions for the indices 0 to {job.workers - 1}, "
            f"not for {index}"
        )
    return SyntheticTask(SYNTHETIC[job.task.model](job), index)


def build(
    job: Job,
    data: str | Path | None = None,
    test_data: Path | None = None,
    *,
    bit_exact: bool = False,
) -> Problem:
    """The job's problem. With `bit_exact`, its gradients have the bits of a real worker's."""
    if job.task.model in SYNTHETIC:
        if data is not None or test_data is not None:
            raise InputError(f"task.model = {job.task.model} makes its own data, so give it none")
        return SYNTHETIC[job.task.model](job)
    # A worker that trains a synthetic problem need not load the readers and the kernels.
    from ef21.lab.problems.logistic import LogisticRegression
    from ef21.lab.problems.network import Network

    closed_form = job.task.model == "logistic" and not bit_exact
    return (LogisticRegression if closed_form else Network)(job, data, test_data)
