"""The processes of one measurement: their logs, the lines they print, and what they use."""

import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.network import INTERFACE, Command, Host, Process, start_tied

EF21 = Path(sys.executable).with_name("ef21")

_ROOT = Path(__file__).parents[1]
_PATIENCE_SECONDS = 240
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(_ROOT), "no_proxy": "*"}


class Failed(Exception):
    """A process died or went silent."""


class Crew:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[str, Process] = {}
        self._lines: queue.Queue[str] = queue.Queue()

    def start(
        self,
        name: str,
        command: Command,
        host: Host | None = None,
        environment: Mapping[str, object] | None = None,
        *,
        speaks: bool = True,
    ) -> None:
        """Start a process on a host, or else on this machine's loopback."""
        stated = {key: str(value) for key, value in (environment or {}).items()}
        stated["GLOO_SOCKET_IFNAME"] = INTERFACE if host else "lo"
        with (self.folder / f"{name}.log").open("w") as log:
            process = (host.start if host else start_tied)(
                list(map(str, command)),
                env=os.environ | _ENVIRONMENT | stated,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if speaks else log,
                stderr=log,
                text=True,
                bufsize=1,
            )
        self.processes[name] = process
        if speaks:
            threading.Thread(target=self._listen, args=(process,), daemon=True).start()

    def start_ef21_master(
        self,
        address: str,
        settings: Mapping[str, object],
        host: Host | None = None,
        options: Command = (),
    ) -> dict[str, object]:
        """Run `ef21 server`, and return the keywords with which an `ef21.Optimizer` joins it."""
        out = self.folder / "run"
        command = [EF21, "server", "--listen", address, "--out", out, *assignments(settings)]
        cores = {"OMP_NUM_THREADS": len(os.sched_getaffinity(0))}
        self.start("master", [*command, *options], host, cores, speaks=False)
        self.wait_until((out / "join.token").exists)
        return {"server": address, "token": out / "join.token"}

    def start_flower_server(
        self, python: Path, address: str, workers: int, rounds: int, host: Host | None = None
    ) -> dict[str, object]:
        command = [python, "-m", "benchmarks.flower", address, str(workers), str(rounds)]
        self.start("master", command, host, speaks=False)
        sockets = Path(f"/proc/{self.processes['master'].pid}/net")
        port = int(address.rpartition(":")[2])
        tables = (sockets / "tcp", sockets / "tcp6")
        listening = re.compile(rf":{port:04X} 0+:0000 0A")
        self.wait_until(lambda: any(listening.search(t.read_text()) for t in tables if t.exists()))
        return {"FLOWER_SERVER": address}

    def gather(self, speakers: int) -> list[list[str]]:
        """Wait until that many processes say that they are ready."""
        return [self.hear() for _ in range(speakers)]

    def release(self) -> None:
        for process in self.processes.values():
            if process.stdout:
                print(file=process.stdin)

    def hear(self) -> list[str]:
        """The words of the next line that any process prints."""
        for _ in self._patience():
            with suppress(queue.Empty):
                return self._lines.get(timeout=1).split()
        raise AssertionError

    def wait_until(self, condition: Callable[[], bool]) -> None:
        for _ in self._patience():
            if condition():
                return
            time.sleep(0.01)

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll():
                ending = (self.folder / f"{name}.log").read_text()[-2000:]
                raise Failed(f"{name} exited with status {process.returncode}:\n{ending}")

    def cpu_seconds(self, name: str) -> float:
        """Of all its threads. Linux gives every process a clock that others may read."""
        return time.clock_gettime((~self.processes[name].pid << 3) | 2)

    def peak_megabytes(self, name: str) -> float:
        """The most memory that it has held, or zero once it has ended."""
        status = Path(f"/proc/{self.processes[name].pid}/status").read_text()
        return int((status.partition("VmHWM:")[2].split() or [0])[0]) * 1024 / 1e6

    def _listen(self, process: Process) -> None:
        with suppress(ValueError):  # The pipe is closed when the measurement ends.
            for line in process.stdout:
                self._lines.put(line)

    def _patience(self) -> Iterator[None]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            yield
            self.check()
        raise Failed(f"nothing happened for {_PATIENCE_SECONDS} s")


@contextmanager
def crew() -> Iterator[Crew]:
    with tempfile.TemporaryDirectory(prefix="ef21-benchmark-") as folder:
        members = Crew(Path(folder))
        try:
            yield members
        finally:
            for process in members.processes.values():
                process.kill()
            for process in members.processes.values():
                process.wait()


def assignments(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def ef21_environment(keywords: Mapping[str, object]) -> dict[str, object]:
    return {f"EF21_{key.upper()}": value for key, value in keywords.items()}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
