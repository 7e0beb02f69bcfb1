"""A round with no compute: ef21 on defaults, with TLS, checks and logs, against plain Flower.

Each worker is a process on this machine, and the model is one vector of 100 numbers. The
systems take short turns, so that a change in the machine's speed falls on both.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import processes, report
from benchmarks.processes import Crew
from benchmarks.report import Row

_SIZE = 100
_TURN_ROUNDS = 100
_HEADINGS = {
    "system": "System",
    "round_ms": "ms a round",
    "ratio": "× ef21's",
    "master_cpu_ms": "CPU ms a round, master",
    "worker_cpu_ms": "worker",
}


def take_part(system: str, rounds: int) -> None:
    def passed(done: int) -> None:
        if done and done % _TURN_ROUNDS == 0:
            print(time.monotonic(), flush=True)
            sys.stdin.readline()

    if system == "flower":
        from benchmarks import flower

        flower.take_part(os.environ["FLOWER_SERVER"], [np.ones(_SIZE, np.float32)], passed)
        return
    import torch

    import ef21

    weights = torch.nn.Parameter(torch.zeros(_SIZE))
    gradients = torch.randn(64, _SIZE).unbind()
    optimizer = ef21.Optimizer(torch.nn.ParameterList([weights]), lr=0.01)
    for done in range(rounds):
        passed(done)
        weights.grad = gradients[done % len(gradients)]
        optimizer.step()


def assemble(crew: Crew, system: str, python: Path, workers: int, turns: int) -> None:
    """Start a master and its workers, and wait for the end of their first turn, a warm-up."""
    address = processes.free_address()
    if system == "flower":
        environment = crew.start_flower_server(python, address, workers, _rounds(turns))
    else:
        joining = crew.start_ef21_master(address, {"workers": workers})
        environment = processes.ef21_environment(joining)
    command = [python, "-m", "benchmarks.empty_round", "--as", system, "--turns", turns]
    for index in range(workers):
        crew.start(f"worker{index}", command, None, environment)
    crew.gather(workers)
    report.progress(f"{system}: {workers} workers have joined")


def take_turn(crew: Crew, workers: int) -> NDArray[np.float64]:
    """A round's milliseconds: on the clock, of the master's CPU, and of a worker's."""
    start, before = time.monotonic(), list(map(crew.cpu_seconds, crew.processes))
    crew.release()
    end = max(float(words[0]) for words in crew.gather(workers))
    master, *others = np.subtract(list(map(crew.cpu_seconds, crew.processes)), before)
    return np.array([end - start, master, np.mean(others)]) * 1e3 / _TURN_ROUNDS


def measure(pythons: dict[str, Path], workers: int, turns: int) -> list[Row]:
    with ExitStack() as stack:
        crews = {system: stack.enter_context(processes.crew()) for system in pythons}
        for system, crew in crews.items():
            assemble(crew, system, pythons[system], workers, turns)
        times = [[take_turn(crew, workers) for crew in crews.values()] for _ in range(turns)]
    means = np.mean(times, axis=0).tolist()
    return [
        {
            "system": system,
            "round_ms": clock,
            "ratio": clock / means[0][0],
            "master_cpu_ms": master,
            "worker_cpu_ms": worker,
        }
        for system, (clock, master, worker) in zip(crews, means, strict=True)
    ]


def _rounds(turns: int) -> int:
    """Flower's clients see the end of a round only when the next one starts."""
    return (1 + turns) * _TURN_ROUNDS + 1


def main() -> None:
    parser = report.parser("empty_round", __doc__)
    parser.add_argument("--workers", type=int, default=10)
    parser.add_argument("--turns", type=int, default=20, help=f"of {_TURN_ROUNDS} rounds each")
    parser.add_argument("--flower-python", type=Path, help="an interpreter with flwr")
    parser.add_argument("--as", dest="system", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.system:
        take_part(given.system, _rounds(given.turns))
        return
    pythons = {"ef21": Path(sys.executable)}
    if given.flower_python:
        pythons["flower"] = given.flower_python
    report.publish(given.json, measure(pythons, given.workers, given.turns), _HEADINGS)


if __name__ == "__main__":
    main()
