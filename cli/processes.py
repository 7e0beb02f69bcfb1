"""The worker processes of `ef21 run`, which never outlive it."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from ef21.common.errors import Error, InputError

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 10.0

# A fork shares the launcher's imports, data and compiled kernels. Only Linux forks torch safely.
FORKS = sys.platform == "linux"


class Workers:
    """Each process waits until `release` tells it where the master is.

    They are started before the launcher uses gRPC, which does not survive a fork.
    """

    def __init__(self, calls: Sequence[Callable[[str, str], None]]) -> None:
        context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        self._processes: list[multiprocessing.Process] = []
        self._pipes = []
        sys.stdout.flush()
        for call in calls:
            ours, theirs = context.Pipe()
            process = context.Process(target=_child, args=(call, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        self.exits: dict[int, Error | None] = {}
        """By index, in order of ending: why each process failed, if it did."""

    def release(self, server: str, token: str) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(f"{server} {token}".encode())

    @property
    def any_exited(self) -> bool:
        return bool(self.exits)

    @property
    def all_exited(self) -> bool:
        return len(self.exits) == len(self._processes)

    @property
    def failure(self) -> Error | None:
        return next(filter(None, self.exits.values()), None)

    def poll(self) -> None:
        """Note each process that has ended, and end whatever it left running."""
        for index, process in enumerate(self._processes):
            if index not in self.exits and (status := process.exitcode) is not None:
                _signal_group(process, signal.SIGKILL)
                self.exits[index] = self._explain(index, status) if status else None

    def wait(self, seconds: float = math.inf) -> None:
        # `join` cannot time out once a process has replaced itself with a command.
        deadline = time.monotonic() + seconds
        self.poll()
        while not self.all_exited and time.monotonic() < deadline:
            time.sleep(0.01)
            self.poll()

    def end(self, *, patiently: bool) -> None:
        """End every process, first letting them save their state."""
        self.wait(_EXIT_SECONDS if patiently else 0)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for index, process in enumerate(self._processes):
                if index not in self.exits:
                    _signal_group(process, number)
            self.wait(_EXIT_SECONDS)

    def _explain(self, index: int, status: int) -> Error:
        pipe, message = self._pipes[index], ""
        with contextlib.suppress(EOFError, OSError):
            message = pipe.recv_bytes().decode() if pipe.poll() else ""
        kind = InputError if message and status == InputError.exit_status else Error
        return kind(message or f"worker {index} exited with status {status}")


def _signal_group(process: multiprocessing.Process, number: int) -> None:
    assert process.pid is not None
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _child(call: Callable[[str, str], None], pipe: Any) -> None:
    # In a session of its own it misses the terminal's Ctrl-C, so that the master stops it in order.
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        call(*pipe.recv_bytes().decode().split())
    except EOFError:
        sys.exit(1)
    except (Error, OSError) as error:
        pipe.send_bytes(str(error)[:4000].encode())
        sys.exit(error.exit_status if isinstance(error, Error) else 1)
