"""Running a container's ef21 processes, and ending the whole cluster when one site has bad input.

Compose lets the other containers go on, and a master would wait for the missing worker for ever.
"""

import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from ef21.common.errors import InputError

_COMPLAINTS = Path("/run/ef21/complaints")
"""Holds an empty file for each site that has given up."""
_DIED = ".died"


def clear_complaints() -> None:
    _COMPLAINTS.mkdir(exist_ok=True)
    _COMPLAINTS.chmod(0o777)
    for complaint in _COMPLAINTS.iterdir():
        complaint.unlink()


def complain(*, died: bool = False) -> None:
    (_COMPLAINTS / f"{socket.gethostname()}{_DIED if died else ''}").touch()


def supervise(commands: list[list[str]], started: Callable[[], bool] = lambda: True) -> int:
    """Run `ef21` with each list of arguments, and return the worst exit status.

    Once the run has `started`, it goes on without a site that dies.
    """
    processes = [subprocess.Popen(["ef21", *command]) for command in commands]

    def stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    culprits: list[str] = []
    while None in (statuses := [process.poll() for process in processes]):
        _report(statuses)
        fatal = (path for path in _COMPLAINTS.iterdir() if path.suffix != _DIED or not started())
        if not culprits and (culprits := [path.name.removesuffix(_DIED) for path in fatal]):
            print(f"Stopping, since {culprits[0]} cannot train. Its log says why.")
            stop()
        time.sleep(0.25)
    _report(statuses)
    return InputError.exit_status if InputError.exit_status in statuses else int(any(statuses))


def _report(statuses: list[int | None]) -> None:
    if any(statuses):
        complain(died=InputError.exit_status not in statuses)
