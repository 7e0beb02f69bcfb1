"""The master's CPU time for a round, as workers are added.

The master is `ef21 server` on defaults, so its downlink is compressed. The workers are threads of
this process, each an `ef21.Optimizer` with its own connection and a fixed random gradient.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import ef21
from benchmarks import models, processes, report
from benchmarks.report import Row

_WARM_UP_ROUNDS = 3
_HEADINGS = {
    "workers": "Workers",
    "round_ms": "CPU ms a round",
    "worker_microseconds": "µs a worker",
    "megabytes": "Peak MB",
}


def measure(workload: models.Workload, workers: int, rounds: int) -> Row:
    readings: list[float] = []
    with ThreadPoolExecutor(workers) as pool, processes.crew() as crew:
        joining = crew.start_ef21_master(processes.free_address(), {"workers": workers})
        # Every worker is between two rounds here, so the master is idle.
        reading = threading.Barrier(
            workers, lambda: readings.append(crew.cpu_seconds("master")), timeout=600
        )

        def work(index: int, model: torch.nn.Module) -> float:
            with ef21.Optimizer(model, 1e-3, index=index, **joining) as optimizer:
                for count in (_WARM_UP_ROUNDS, rounds):
                    for _ in range(count):
                        optimizer.step()
                    reading.wait()
                return crew.peak_megabytes("master")

        replicas = [workload.build() for _ in range(workers)]
        for replica in replicas:
            workload.loss(replica, 2).backward()
        megabytes = max(pool.map(work, range(workers), replicas))
    seconds = (readings[1] - readings[0]) / rounds
    return {
        "workers": workers,
        "round_ms": 1e3 * seconds,
        "worker_microseconds": 1e6 * seconds / workers,
        "megabytes": megabytes,
    }


def main() -> None:
    parser = report.parser("master", __doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 16, 64, 256])
    parser.add_argument("--updates", type=int, default=30_000, help="for each number of workers")
    parser.add_argument("--model", default="mlp", choices=models.WORKLOADS)
    given = parser.parse_args()
    torch.set_num_threads(1)
    workload = models.WORKLOADS[given.model]
    rows = [measure(workload, count, max(1, given.updates // count)) for count in given.workers]
    report.publish(given.json, rows, _HEADINGS)


if __name__ == "__main__":
    main()
