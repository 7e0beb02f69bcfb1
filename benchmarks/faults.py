"""Two long trials of fault tolerance, with real processes: `python -m benchmarks.faults TRIAL`.

kills   trains the MLP on DATA twice, once with 20 random kills of workers and of the master
soak    cuts connections 500 times over 50,000 rounds, and samples what the master holds
"""

import argparse
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.relay import Relay

EF21 = [sys.executable, "-m", "ef21"]


class Cluster:
    def __init__(self, folder: Path, settings: list[str], worker_options: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder = folder
        self.dialled = f"127.0.0.1:{self.port}"
        self._settings = [f"--set={setting}" for setting in settings]
        self._worker_options = worker_options
        self.processes: dict[int | None, subprocess.Popen[bytes]] = {}
        """By worker index. None is the master."""

    def start(self, index: int | None) -> None:
        command = ["server", f"--listen=127.0.0.1:{self.port}", f"--out={self.folder}"]
        command += self._settings
        if index is not None:
            token = self.folder / "join.token"
            while not token.exists():
                time.sleep(0.1)
            command = ["worker", f"--server={self.dialled}", f"--token={token}", f"--index={index}"]
            command += self._worker_options
        quiet = subprocess.DEVNULL
        self.processes[index] = subprocess.Popen([*EF21, *command], stdout=quiet, stderr=quiet)

    def status(self) -> dict:
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "status.json").read_text())
        return {"rounds": 0, "workers": []}

    def wait_for_round(self, number: int) -> None:
        while self.status()["rounds"] < number:
            if (status := self.processes[None].poll()) is not None:
                raise SystemExit(f"the master exited with {status}; see {self.folder}")
            time.sleep(0.02)

    def finish(self) -> dict:
        statuses = [process.wait() for process in self.processes.values()]
        summary = self.status()
        hashes = {worker["model_sha256"] for worker in summary["workers"]}
        print(f"exit statuses {statuses}, replicas equal: {hashes == {summary['model_sha256']}}")
        return summary


@contextlib.contextmanager
def cluster_of(settings: list[str], worker_options: list[str]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), settings, worker_options)
        try:
            yield cluster
        finally:
            for process in cluster.processes.values():
                process.kill()
                process.wait()


def kills(data: str, rounds: int, seed: int, local_steps: str) -> None:
    """Each victim is started again at once, a worker without its state."""
    settings = [f"rounds={rounds}", f"seed={seed}", "method.uplink=auto", "step.schedule=linear"]
    settings.append(f"method.local_steps={local_steps}")
    draw = random.Random(seed)
    for count in (0, 20):
        with cluster_of([*settings, "step.warmup=50"], [f"--data={data}"]) as cluster:
            for index in (None, 0, 1, 2, 3):
                cluster.start(index)
            victims = []
            for number in sorted(draw.sample(range(1, rounds * 9 // 10), count)):
                cluster.wait_for_round(number)
                victims.append(victim := draw.choice([None, None, 0, 1, 2, 3]))
                cluster.processes[victim].kill()
                cluster.processes[victim].wait()
                cluster.start(victim)
            summary = cluster.finish()
        missing = sum(b - a + 1 for w in summary["workers"] for a, b in w["missing_rounds"])
        print(
            f"{count} kills ({victims.count(None)} of the master): test accuracy "
            f"{summary['test_accuracy']:.2%}, {missing} worker-rounds missing"
        )


def soak(rounds: int, reconnects: int) -> None:
    settings = [f"rounds={rounds}", "workers=2", "task.model=logistic", "method.uplink=topk:10"]
    with cluster_of(settings, []) as cluster, Relay(cluster.port) as relay:
        cluster.dialled = relay.address
        for index in (None, 0, 1):
            cluster.start(index)
        master, cuts = psutil.Process(cluster.processes[None].pid), reconnects // 2
        print("| Round | Reconnects | Memory, MB | Threads | Descriptors |\n|---|---|---|---|---|")
        for cut in range(1, cuts + 1):
            cluster.wait_for_round(cut * (rounds - 2000) // cuts)
            if cut % (cuts // 10) == 0:
                memory = master.memory_info().rss / 1e6
                row = (cluster.status()["rounds"], relay.connections - 2, f"{memory:.1f}")
                print("", *row, master.num_threads(), master.num_fds(), "", sep=" | ", flush=True)
            before = relay.connections
            relay.cut()
            while relay.connections < before + 2:
                time.sleep(0.005)
            time.sleep(0.05)
        summary = cluster.finish()
        returns = len(re.findall("is back", (cluster.folder / "events.log").read_text()))
        print(f"{summary['rounds']} rounds, {returns} reconnects, {summary['resyncs']} resyncs")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trial", choices=["kills", "soak"])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--local-steps", default="1", help="for kills")
    arguments = parser.parse_args()
    if arguments.trial == "kills":
        kills(arguments.data, arguments.rounds or 4000, arguments.seed, arguments.local_steps)
    else:
        soak(arguments.rounds or 50_000, 520)


if __name__ == "__main__":
    main()
