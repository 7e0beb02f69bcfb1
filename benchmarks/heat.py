"""One contestant on one kind of link."""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors.torch import load_file

from benchmarks import course, processes
from benchmarks.contestants import Contestant
from benchmarks.network import UNSHAPED, Host, Link, Network
from benchmarks.runner import AGREEMENT, SNAPSHOTS
from ef21.lab.task import Task

_PORT = 7021
_SETTLING_STEPS = 3
"""PowerSGD's first two steps are dense, and everyone's first is slow."""
_SAMPLE_SECONDS = 3.0


class Mark(NamedTuple):
    """Totals since the start. Bytes and `worker_cpu` are means over the workers."""

    steps: float
    seconds: float
    bytes_up: float
    bytes_down: float
    worker_cpu: float
    master_cpu: float


@dataclass
class Heat:
    marks: list[Mark]
    worker_megabytes: float = 0.0
    master_megabytes: float = 0.0
    accuracies: dict[int, float] | None = None
    """On the test set, by step. None if the heat was cut off."""

    @property
    def settled(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.steps >= _SETTLING_STEPS]

    @property
    def pace(self) -> Mark:
        """What one step adds."""
        span = np.subtract(self.settled[-1], self.settled[0])
        return Mark(*map(float, span / span[0]))

    def at(self, steps: int) -> Mark:
        """The totals after `steps`: measured, or else projected from the last mark before."""
        last = max(mark for mark in self.marks if mark.steps <= steps)
        return Mark(*map(float, np.add(last, np.multiply(self.pace, steps - last.steps))))


@dataclass(frozen=True)
class Track:
    """What all heats of a race have in common."""

    data: Path
    seed: int
    flower_python: Path
    slow_master: bool

    @cached_property
    def loaded(self) -> tuple[list[Task], str]:
        return course.load(self.data, self.seed)

    def run(self, contestant: Contestant, link: Link, limit: float) -> Heat:
        """Train to the schedule's end, unless the pace shows that to take over `limit` seconds."""
        with Network() as network, processes.crew() as crew:
            (crew.folder / AGREEMENT).write_text(self.loaded[1])
            hosts = [network.add_host(link) for _ in range(course.WORKERS)]
            python, environment = self._start_master(contestant, link, network, crew, hosts)
            settings = [contestant.name, contestant.step_size, contestant.steps]
            for index, host in enumerate(hosts):
                place = [index, self.seed, self.data, crew.folder]
                command = [python, "-m", "benchmarks.runner", *settings, *place]
                own = {"RANK": index, "EF21_INDEX": index}
                crew.start(f"worker{index}", command, host, environment | own)
            crew.gather(len(hosts))
            crew.release()
            heat, finished = _follow(crew, hosts, contestant.steps, limit)
            snapshots = load_file(crew.folder / SNAPSHOTS) if finished else {}
        if finished:
            heat.accuracies = self._score(snapshots)
        return heat

    def _start_master(
        self,
        contestant: Contestant,
        link: Link,
        network: Network,
        crew: processes.Crew,
        workers: list[Host],
    ) -> tuple[Path, dict[str, object]]:
        """Return the workers' interpreter and environment."""
        python = Path(sys.executable)
        if contestant.kind not in ("ef21", "fedavg"):
            meeting = {"MASTER_ADDR": workers[0].address, "MASTER_PORT": _PORT}
            return python, {**meeting, "WORLD_SIZE": len(workers)}
        host = network.add_host(link if self.slow_master else UNSHAPED)
        address = f"{host.address}:{_PORT}"
        if contestant.kind == "fedavg":
            # A client sees a round's average only when the next round starts.
            python, rounds = self.flower_python, contestant.steps + 1
            return python, crew.start_flower_server(python, address, len(workers), rounds, host)
        settings = {
            "workers": len(workers),
            "rounds": contestant.steps,
            "step.schedule": course.SCHEDULE.schedule,
            "step.warmup": course.SCHEDULE.warmup,
        }
        return python, processes.ef21_environment(crew.start_ef21_master(address, settings, host))

    def _score(self, snapshots: dict) -> dict[int, float]:
        models: dict[int, dict] = {}
        for key, tensor in snapshots.items():
            steps, _, name = key.partition("/")
            models.setdefault(int(steps), {})[name] = tensor
        return {steps: course.accuracy(self.loaded[0], models[steps]) for steps in sorted(models)}


def _follow(crew: processes.Crew, hosts: list[Host], steps: int, limit: float) -> tuple[Heat, bool]:
    workers = [name for name in crew.processes if name != "master"]
    has_master = "master" in crew.processes

    def totals() -> list[float]:
        traffic = np.mean([host.traffic() for host in hosts], axis=0)
        master = crew.cpu_seconds("master") if has_master else 0.0
        return [*traffic, fmean(map(crew.cpu_seconds, workers)), master]

    start, heat = totals(), Heat([Mark(0, 0, 0, 0, 0, 0)])
    while (words := crew.hear())[0] == "mark":
        heat.marks.append(Mark(int(words[1]), float(words[2]), *np.subtract(totals(), start)))
        # Worker 0 also holds the snapshots.
        heat.worker_megabytes = max(map(crew.peak_megabytes, workers[1:]))
        if has_master:
            heat.master_megabytes = max(heat.master_megabytes, crew.peak_megabytes("master"))
        sample = heat.settled
        sampled = len(sample) > 2 and sample[-1].seconds - sample[0].seconds > _SAMPLE_SECONDS
        if sampled and sample[-1].steps < steps / 2 and heat.at(steps).seconds > limit:
            return heat, False
    return heat, True
