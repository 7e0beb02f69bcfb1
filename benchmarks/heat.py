"""One contestant on one kind of link."""

import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors.torch import load_file

from benchmarks import processes
from benchmarks.contestants import Contestant
from benchmarks.courses.base import Course
from benchmarks.network import UNSHAPED, Host, Link, Network
from benchmarks.runner import ENTRY, SNAPSHOTS
from ef21.common.summary import Summary

_PORT = 7021
_SETTLING_STEPS = 3
"""PowerSGD's first two steps are dense, and everyone's first is slow."""
_SAMPLE_SECONDS = 3.0
_SLICE_SECONDS = 8.0


class Mark(NamedTuple):
    """Totals since the start. Bytes and `worker_cpu` are means over the workers."""

    steps: float
    seconds: float
    bytes_up: float
    bytes_down: float
    worker_cpu: float = 0.0
    master_cpu: float = 0.0


@dataclass
class Heat:
    marks: list[Mark]
    """The first is taken when the workers have connected."""
    worker_megabytes: float = 0.0
    master_megabytes: float = 0.0
    scores: dict[int, float] | None = None
    """Of the shared model, by step. None if the heat was cut off."""
    summary: Summary | None = None
    """The master's, after a run through `ef21.wrap`."""

    @property
    def settled(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.steps >= _SETTLING_STEPS]

    @property
    def pace(self) -> Mark:
        """What one step adds."""
        marks = self.settled if len(self.settled) > 1 else self.marks
        span = np.subtract(marks[-1], marks[0])
        return Mark(*map(float, span / span[0]))

    def at(self, steps: int) -> Mark:
        """The totals after `steps`: measured, or else projected from the last mark before."""
        last = max(mark for mark in self.marks if mark.steps <= steps)
        return Mark(*map(float, np.add(last, np.multiply(self.pace, steps - last.steps))))


@dataclass(frozen=True)
class Track:
    """What all heats of one seed have in common."""

    course: Course
    flower_python: Path
    slow_master: bool

    def run(self, contestant: Contestant, link: Link, limit: float) -> Heat:
        """Train to the schedule's end, unless the pace shows that to take over `limit` seconds."""
        with Network() as network, processes.crew() as crew:
            (crew.folder / ENTRY).write_bytes(pickle.dumps((self.course, contestant)))
            if contestant.kind in ("ef21", "fedavg"):
                hosts, environment = self._around_a_master(contestant, link, network, crew)
            else:
                hosts, environment = self._as_equals(link, network)
            python = self.flower_python if contestant.kind == "fedavg" else sys.executable
            for index, host in enumerate(hosts):
                command = [python, "-m", "benchmarks.runner", crew.folder, index]
                own = {"RANK": index, "EF21_INDEX": index}
                crew.start(f"worker{index}", command, host, environment | own)
            crew.gather(len(hosts))
            heat, finished = _follow(crew, hosts, contestant.steps, limit)
            if not finished:
                return heat
            snapshots = load_file(crew.folder / SNAPSHOTS)
            if contestant.wraps:
                crew.wait_until(lambda: crew.processes["master"].poll() == 0)
                written = crew.folder / "run" / "summary.json"
                heat.summary = Summary.model_validate_json(written.read_text())
        steps = sorted(map(int, snapshots))
        return replace(heat, scores={n: self.course.score(snapshots[str(n)]) for n in steps})

    def time_exchange(self, link: Link, size: int) -> tuple[float, Mark]:
        """The seconds to connect, and what a mean of `size` bytes adds, scaled up from a slice."""
        entries = round(link.bytes_a_second * _SLICE_SECONDS / 2)
        with Network() as network, processes.crew() as crew:
            hosts, environment = self._as_equals(link, network)
            command = [sys.executable, "-m", "benchmarks.exchange", entries]
            for index, host in enumerate(hosts):
                crew.start(f"worker{index}", command, host, environment | {"RANK": index})
            crew.gather(len(hosts))
            crew.release()
            connected, warm, done = ([float(*crew.hear()), *_traffic(hosts)] for _ in range(3))
        # The whole would pay its round trip only once.
        latency = np.array([2e-3 * link.delay_ms, 0, 0])
        whole = latency + (np.subtract(done, warm) - latency) * size / (2 * entries)
        return connected[0], Mark(1, *map(float, whole))

    def _as_equals(self, link: Link, network: Network) -> tuple[list[Host], dict[str, object]]:
        """The workers' hosts and environment."""
        hosts = [network.add_host(link.one_of_two()) for _ in range(self.course.workers)]
        meeting = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": _PORT}
        return hosts, {**meeting, "WORLD_SIZE": len(hosts)}

    def _around_a_master(
        self, contestant: Contestant, link: Link, network: Network, crew: processes.Crew
    ) -> tuple[list[Host], dict[str, object]]:
        """Start the master, and return the workers' hosts and environment."""
        course, link = self.course, link.one_of_two() if self.slow_master else link
        hosts = [network.add_host(link) for _ in range(course.workers)]
        host = network.add_host(link if self.slow_master else UNSHAPED)
        address = f"{host.address}:{_PORT}"
        if contestant.kind == "fedavg":
            # A client sees a round's average only when the next round starts.
            python, rounds = self.flower_python, contestant.steps + 1
            return hosts, crew.start_flower_server(python, address, len(hosts), rounds, host)
        settings: dict[str, object] = {"workers": len(hosts)}
        if not contestant.wraps:
            settings |= {
                "rounds": contestant.steps,
                "step.schedule": course.schedule.schedule,
                "step.warmup": course.schedule.warmup,
            }
        weights = course.starting_weights()
        options = ["--weights", weights] if weights else []
        keywords = crew.start_ef21_master(address, settings, host, options)
        return hosts, processes.ef21_environment(keywords)


def _follow(crew: processes.Crew, hosts: list[Host], steps: int, limit: float) -> tuple[Heat, bool]:
    """Start the clock, and take marks until the end or the cut."""
    workers = [name for name in crew.processes if name != "master"]
    master, heat = crew.processes.get("master"), Heat([])
    master_cpu = 0.0

    def totals() -> list[float]:
        nonlocal master_cpu
        # The master may leave before the last worker's `close()` returns.
        if master and master.poll() is None:
            master_cpu = crew.cpu_seconds("master")
            heat.master_megabytes = max(heat.master_megabytes, crew.peak_megabytes("master"))
        return [*_traffic(hosts), fmean(map(crew.cpu_seconds, workers)), master_cpu]

    start = totals()
    crew.release()
    while (words := crew.hear())[0] == "mark":
        heat.marks.append(Mark(int(words[1]), float(words[2]), *np.subtract(totals(), start)))
        # Worker 0 also holds the snapshots.
        heat.worker_megabytes = max(map(crew.peak_megabytes, workers[1:]))
        sample = heat.settled
        sampled = len(sample) > 2 and sample[-1].seconds - sample[0].seconds > _SAMPLE_SECONDS
        if sampled and sample[-1].steps < steps / 2 and heat.at(steps).seconds > limit:
            return heat, False
    return heat, True


def _traffic(hosts: list[Host]) -> np.ndarray:
    return np.mean([host.traffic() for host in hosts], axis=0)
