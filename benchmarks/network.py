"""Hosts in network namespaces, joined to one switch by shaped links. Needs root on Linux.

    with Network() as network:
        master = network.add_host()
        worker = network.add_host(Link(megabits=10, delay_ms=5))
        worker.start(["ping", "-c1", master.address]).wait()

No namespace has a name or a route out. Each lasts only while a process is in it, and the kernel
ends those with the thread that started them, so even a killed benchmark leaves nothing behind.
"""

import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

INTERFACE = "eth0"
"""Every host's end of its link."""

Command: TypeAlias = Sequence[str | Path]
Process: TypeAlias = subprocess.Popen[Any]

_PACKET_BYTES = 1600
_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "setpriv": "util-linux"}
_DELAY_PACKAGES = {"vde_switch": "vde-switch", "wirefilter": "vde-wirefilter"}


class NetworkError(Exception):
    """This machine cannot build the network."""


@dataclass(frozen=True)
class Link:
    """Both figures hold in each direction."""

    megabits: float | None = None
    """Per second. None leaves the link unshaped."""
    delay_ms: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Link":
        """Take `unshaped`, MBIT or MBIT+MS, as in `20+10`."""
        rate, _, delay = text.partition("+")
        link = cls(None if rate == "unshaped" else float(rate), float(delay or 0))
        if not (0 <= link.delay_ms <= 1e4 and (link.megabits is None or 0 < link.megabits <= 1e5)):
            raise ValueError(f"{text} is out of range")
        return link

    @property
    def bytes_a_second(self) -> float:
        return math.inf if self.megabits is None else self.megabits * 1e6 / 8

    def one_of_two(self) -> "Link":
        """For both ends of a path, which then has this link's round trip and not twice that."""
        return Link(self.megabits, self.delay_ms / 2)

    def __str__(self) -> str:
        rate = "unshaped" if self.megabits is None else f"{self.megabits:,g} Mbit/s"
        return f"{rate}, {self.delay_ms:g} ms each way" if self.delay_ms else rate


UNSHAPED = Link()


class Namespace:
    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        pipe = subprocess.PIPE
        holder = self._spawn(
            ["unshare", "--net", "cat"], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0
        )
        # Until cat echoes, the process may still be in our own namespace.
        with suppress(BrokenPipeError):
            holder.stdin.write(b"\n")
        if not holder.stdout.readline():
            raise NetworkError(f"network namespaces need root: {holder.stderr.read().decode()}")
        self.pid = holder.pid
        self.run("ip link set lo up")

    def command(self, command: Command) -> list[str]:
        """The command line that runs `command` in here."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)]

    def start(self, command: Command, **options: Any) -> Process:
        """`subprocess.Popen` in here. The process and its children end with the network."""
        return self._spawn(self.command(command), **options)

    def run(self, line: str) -> str:
        """Run a short command, split at spaces, and return its output."""
        done = subprocess.run(self.command(line.split()), capture_output=True, text=True)
        if done.returncode:
            raise NetworkError(f"`{line}` failed: {done.stderr.strip()}")
        return done.stdout

    def shape(self, device: str, megabits: float) -> None:
        # A burst passes at once, which flatters small messages. So it is one packet, until the
        # kernel's timers would have to fire more often than every 128 µs.
        burst = max(_PACKET_BYTES, round(16 * megabits))
        shaper = f"tbf rate {round(1e6 * megabits)}bit burst {burst} latency 400ms"
        self.run(f"tc qdisc add dev {device} root {shaper}")

    def _spawn(self, command: Command, **options: Any) -> Process:
        process = self.cleanup.enter_context(start_tied(command, process_group=0, **options))
        self.cleanup.callback(_kill_group, process)
        return process


class Host(Namespace):
    def __init__(self, cleanup: ExitStack, switch: Namespace, number: int) -> None:
        super().__init__(cleanup)
        self.address = f"198.18.{number // 250}.{number % 250 + 1}"
        """In the range that RFC 2544 sets aside for benchmarks."""
        self.port = f"port{number}"
        """The switch's end of the link."""
        switch.run(f"ip link add {self.port} up type veth peer name {INTERFACE} netns {self.pid}")
        self.run(f"ip address add {self.address}/16 dev {INTERFACE}")
        self.run(f"ip link set {INTERFACE} up")

    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received so far, with all headers."""
        table = Path(f"/proc/{self.pid}/net/dev").read_text()
        counters = table.partition(f"{INTERFACE}:")[2].split()
        return int(counters[8]), int(counters[0])


class Network:
    """A context manager. Leaving it ends every process that was started on its hosts."""

    def __enter__(self) -> Self:
        _require(_PACKAGES)
        with ExitStack() as cleanup:
            self._switch = Namespace(cleanup)
            self._switch.run("ip link add switch up type bridge")
            self._cleanup = self._switch.cleanup = cleanup.pop_all()
        self._plugs: dict[Host, str] = {}
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add_host(self, link: Link = UNSHAPED) -> Host:
        host = Host(self._cleanup, self._switch, len(self._plugs))
        if link.megabits is not None:
            host.shape(INTERFACE, link.megabits)
            self._switch.shape(host.port, link.megabits)
        self._plugs[host] = self._delay(host.port, link.delay_ms) if link.delay_ms else host.port
        self.reconnect(host)
        return host

    def disconnect(self, host: Host) -> None:
        """Drop the host's packets without a word. Its interface stays up."""
        self._switch.run(f"ip link set {self._plugs[host]} nomaster")

    def reconnect(self, host: Host) -> None:
        self._switch.run(f"ip link set {self._plugs[host]} master switch")

    def _delay(self, port: str, delay_ms: float) -> str:
        """Lead `port` through wirefilter, which needs no netem, and return the far end."""
        _require(_DELAY_PACKAGES)
        switch, near, far = self._switch, f"{port}near", f"{port}far"
        switch.run(f"ip link add {port}bridge up type bridge")
        for tap in (near, far):
            switch.run(f"ip tuntap add {tap} mode tap")
            switch.run(f"ip link set {tap} up")
        for device in (port, near):
            switch.run(f"ip link set {device} master {port}bridge")
        hub = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "hub")
        # Both programs quit when their standard input ends.
        silent = subprocess.DEVNULL
        held = {"stdin": subprocess.PIPE, "stdout": silent, "stderr": silent}
        switch.start(["vde_switch", "--hub", "--tap", near, "--sock", hub], **held)
        self._await_carrier(near, hub / "ctl")
        switch.start(["wirefilter", "-v", f"{hub}:tap://{far}", "-d", f"{delay_ms:g}"], **held)
        self._await_carrier(far, hub / "ctl")
        return far

    def _await_carrier(self, tap: str, socket: Path) -> None:
        deadline = time.monotonic() + 20
        while not (socket.exists() and "state UP" in self._switch.run(f"ip link show {tap}")):
            if time.monotonic() > deadline:
                raise NetworkError(f"the delay line on {tap} did not come up")
            time.sleep(0.02)


def start_tied(command: Command, **options: Any) -> Process:
    """Start a process that the kernel kills when the calling thread ends."""
    return subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], **options)


def _require(packages: dict[str, str]) -> None:
    if missing := {package for program, package in packages.items() if not shutil.which(program)}:
        raise NetworkError(f"install Debian's {' and '.join(sorted(missing))}")


def _kill_group(process: Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
