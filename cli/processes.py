"""The worker processes of `ef21 run`, which never outlive it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ef21.common.errors import Error

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 10.0

# A fork shares the launcher's imports, data and compiled kernels. Only Linux forks torch safely.
FORKS = sys.platform == "linux"


class Workers:
    """Each process waits until `release` tells it where the master is.

    They are started before the launcher uses gRPC, which does not survive a fork.
    """

    def __init__(self, calls: list[Callable[[str, str], None]]) -> None:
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
        self._reported: set[int] = set()

    def release(self, server: str, token: str) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(f"{server} {token}".encode())

    @property
    def any_exited(self) -> bool:
        return bool(self._reported)

    @property
    def all_exited(self) -> bool:
        return len(self._reported) == len(self._processes)

    def newly_exited(self) -> Iterator[tuple[int, int, str]]:
        """The index, the exit status and the error message, if any, of each that has ended."""
        for index, (process, pipe) in enumerate(zip(self._processes, self._pipes, strict=True)):
            if index not in self._reported and process.exitcode is not None:
                self._reported.add(index)
                message = ""
                with contextlib.suppress(EOFError, OSError):
                    message = pipe.recv_bytes().decode() if pipe.poll() else ""
                yield index, process.exitcode, message

    def wait(self) -> None:
        for process in self._processes:
            process.join()

    def end(self, *, patiently: bool) -> None:
        """End every process and its children, first letting them save their state."""
        for number in (0, signal.SIGTERM, signal.SIGKILL)[0 if patiently else 1 :]:
            deadline = time.monotonic() + _EXIT_SECONDS
            for process in self._processes:
                assert process.pid is not None
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)
                if number == signal.SIGKILL:
                    process.kill()
            for process in self._processes:
                process.join(max(0.0, deadline - time.monotonic()))


def _child(call: Callable[[str, str], None], pipe: Any) -> None:
    # In a session of its own it misses the terminal's Ctrl-C, so that the master stops it in order.
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        call(*pipe.recv_bytes().decode().split())
    except EOFError:
        sys.exit(1)
    except Error as error:
        pipe.send_bytes(str(error)[:4000].encode())
        sys.exit(error.exit_status)
