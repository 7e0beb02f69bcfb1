"""A round with no compute: ef21 on defaults, with TLS, checks and logs, against plain Flower.

Each worker is a process on this machine, and the model is one vector of 100 numbers.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks import processes, report
from benchmarks.report import Row

_SIZE = 100
_WARM_UP_ROUNDS = 20
_HEADINGS = {
    "system": "System",
    "round_ms": "ms a round",
    "ratio": "× ef21's",
    "master_cpu_ms": "CPU ms a round, master",
    "worker_cpu_ms": "worker",
}


def take_part(system: str, rounds: int) -> None:
    def passed(done: int) -> None:
        if done in (_WARM_UP_ROUNDS, _WARM_UP_ROUNDS + rounds):
            print(time.monotonic(), flush=True)
            sys.stdin.readline()

    if system == "flower":
        import numpy as np

        from benchmarks import flower

        flower.take_part(os.environ["FLOWER_SERVER"], [np.ones(_SIZE, np.float32)], passed)
        return
    import torch

    import ef21

    model = torch.nn.ParameterList([torch.zeros(_SIZE)])
    gradients = torch.randn(64, _SIZE).unbind()
    optimizer = ef21.Optimizer(model, lr=0.01)
    for done in range(_WARM_UP_ROUNDS + rounds + 1):
        passed(done)
        model[0].grad = gradients[done % len(gradients)]
        optimizer.step()


def measure(system: str, python: Path, workers: int, rounds: int) -> Row:
    with processes.crew() as crew:
        address = processes.free_address()
        if system == "flower":
            total = _WARM_UP_ROUNDS + rounds + 1
            environment = crew.start_flower_server(python, address, workers, total)
        else:
            joining = crew.start_ef21_master(address, {"workers": workers})
            environment = processes.ef21_environment(joining)
        command = [python, "-m", "benchmarks.empty_round", "--as", system, "--rounds", rounds]
        for index in range(workers):
            crew.start(f"worker{index}", command, None, environment)
        crew.release(workers)
        report.progress(f"{system}: {workers} workers have joined")
        start, before = time.monotonic(), list(map(crew.cpu_seconds, crew.processes))
        end = max(float(crew.hear()[0]) for _ in range(workers))
        after = map(crew.cpu_seconds, crew.processes)
        master, *others = (new - old for new, old in zip(after, before, strict=True))
    return {
        "system": system,
        "round_ms": 1e3 * (end - start) / rounds,
        "master_cpu_ms": 1e3 * master / rounds,
        "worker_cpu_ms": 1e3 * sum(others) / workers / rounds,
    }


def main() -> None:
    parser = report.parser("empty_round", __doc__)
    parser.add_argument("--workers", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--flower-python", type=Path, help="an interpreter with flwr")
    parser.add_argument("--as", dest="system", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.system:
        take_part(given.system, given.rounds)
        return
    rows = [measure("ef21", Path(sys.executable), given.workers, given.rounds)]
    if given.flower_python:
        rows.append(measure("flower", given.flower_python, given.workers, given.rounds))
    for row in rows:
        row["ratio"] = row["round_ms"] / rows[0]["round_ms"]
    report.publish(given.json, rows, _HEADINGS)


if __name__ == "__main__":
    main()
