"""Runs a job in one process, with the cluster's own methods, compressors and step rules."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ef21.common import plugins as plugin_files
from ef21.common.settings.choices import flatten, read_file
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import resolve
from ef21.common.storage.run_folder import RunFolder
from ef21.lab import problems
from ef21.lab.problems.base import Problem
from ef21.lab.simulator.local import LocalSimulation
from ef21.lab.simulator.results import Result, record
from ef21.lab.simulator.simulation import Simulation, check_job

__all__ = ["Result", "prepare", "simulate", "simulation_of"]

_SHORT_JOB = 2000
"""Up to this many messages, batching would save less than a second."""


def simulate(
    job: str | Path | Mapping[str, Any] | None = None,
    *,
    data: str | Path | None = None,
    test_data: str | Path | None = None,
    out: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    bit_exact: bool | None = None,
) -> Result:
    """Run a job file, or settings by dotted key or in nested tables. Only `out` is written to.

    `bit_exact` gives up the closed-form gradients and the batched compressors, for the very bits
    that the cluster computes. By default, short jobs do.
    """
    plugin_files.load(plugins)
    choices = read_file(Path(job)) if isinstance(job, str | Path) else flatten(job or {})
    test_path = None if test_data is None else Path(test_data)
    simulation = prepare(resolve(choices, built_in=True), data, test_path, bit_exact=bit_exact)
    return record(simulation, None if out is None else RunFolder.claim(Path(out)))


def prepare(
    job: Job, data: str | Path | None, test_data: Path | None, *, bit_exact: bool | None
) -> Simulation:
    check_job(job)
    if bit_exact is None:
        bit_exact = job.workers * (job.rounds or 0) <= _SHORT_JOB
    problem = problems.build(job, data, test_data, bit_exact=bit_exact)
    return simulation_of(job, problem, bit_exact=bit_exact)


def simulation_of(job: Job, problem: Problem, *, bit_exact: bool = False) -> Simulation:
    return (LocalSimulation if job.local else Simulation)(job, problem, bit_exact=bit_exact)
